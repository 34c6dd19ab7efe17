"""The calls of a model give the same results and errors in a store and through a client."""

import inspect
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from support import assert_same
from support.servers import RECOMMENDER, InProcess

from varhouse import loader
from varhouse.client import Client
from varhouse.client._remote import RemoteRevision
from varhouse.runtime import Label, Model
from varhouse.storage import Store
from varhouse.tensor import (
    ConflictError,
    DeadlineExceededError,
    DType,
    FailedPreconditionError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    OutOfRangeError,
    UnavailableError,
    diff,
)

NAMES = (f"m{n}" for n in itertools.count())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with InProcess.serving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(scope="module", params=["store", "client"])
def house(request, server, tmp_path_factory):
    embedded = request.param == "store"
    with Store.open(tmp_path_factory.mktemp("store")) if embedded else server.client() as house:
        yield house


@pytest.fixture
def model(house):
    model = house.model(next(NAMES))
    model.add_version({"w": np.zeros((4, 2), np.float32), "b": np.zeros(2, np.float32)})
    return model


def test_the_signatures_are_the_same(model):
    for name, method in inspect.getmembers(Model, inspect.isfunction):
        if not name.startswith("_"):
            found = inspect.signature(getattr(type(model), name))
            assert found.parameters == inspect.signature(method).parameters


@pytest.mark.parametrize("dtype", [d for d in DType.all() if d.kind != "opaque"], ids=str)
def test_every_dtype_and_odd_shape_comes_back_bit_for_bit(model, dtype):
    values = [b"", b"\xff\0"] if dtype.kind == "string" else [0, 1]
    for shape in [(), (0, 3), (3, 2)]:
        name, value = f"v{shape}", np.resize(np.array(values[::-1], dtype.numpy), shape)
        model.create(name, dtype=dtype, shape=shape)
        model.assign(name, value)
        assert_same(model.read(name), value)
        assert_same(model.read_many([name, "b"])[0], value)
        assert model.snapshot().variables[name].dtype is dtype
    model.assign(
        name,
        value[0, ::-1].tolist() if dtype.kind in ("string", "bool") else value[0, ::-1],
        slice=2,
    )
    assert_same(model.read(name, indices=2), value[0, ::-1])


@pytest.mark.parametrize("name", ["..", "a/../b", "a//b/", "line\n", "%41 +?#", "é" * 900])
def test_any_name_is_reachable(model, name):
    model.create(name, np.int8([1]))
    assert model.read(name) == model.snapshot()[name] == 1


def test_large_and_strided_values(model):
    value = np.random.default_rng(0).random((1500, 1500))
    model.create("big", value.T)
    assert_same(model.read("big", slice=np.s_[::-1, 1::2]), value.T[::-1, 1::2])
    assert_same(np.concatenate(list(model.snapshot().pieces("big"))), value.T.reshape(-1))
    assert not model.read("big").flags.writeable


def test_history_and_labels(house, model):
    with model.transaction(if_revision=1, message="step", set_label="pinned") as t:
        t.add("w", [[1, 2], [3, 4]], indices=[1, 1])
        t.create("n", np.int64(5))
    model.set_label("live", version=1)
    assert (t.revision, model.sub("b", 1), model.revert(1)) == (2, 3, 4)

    assert diff(model.snapshot(1), model.snapshot()).unchanged == ["b", "w"]
    assert sorted(model.snapshot()) == ["b", "w"]
    assert [(r.revision, r.message) for r in model.revisions(before=3)] == [
        (2, "step"),
        (1, "import"),
    ]
    pinned = house.model(model.name, label="pinned")
    assert pinned.read("w", indices=1).tolist() == [4, 6]
    (listed,) = (m for m in house.models() if m.name == model.name)
    assert listed.labels == {"live": Label(1), "pinned": Label(1, 2)}
    with pytest.raises(FailedPreconditionError, match="read-only"):
        pinned.add("b", 1)
    with pytest.raises(FailedPreconditionError, match="live, pinned"):
        house.model(model.name, version=1).delete()

    assert model.add_version(RECOMMENDER) == 2
    assert model.read("b", revision=3).tolist() == [-1, -1]
    assert house.model(model.name, label="live").snapshot().revision == 4
    model.remove_label("live")
    model.delete()
    assert (model.add_version(), model.snapshot().revision) == (1, 6)


def test_errors_keep_their_class(house, model):
    for kind, reason, attempt in [
        (MismatchError, "found float64", lambda: model.assign("b", np.zeros(2))),
        (MismatchError, "'b'.*more axes", lambda: model.read("b", slice=(0, 0))),
        (NotFoundError, "no model named", lambda: house.model("absent").read("b")),
        (ConflictError, "found 1", lambda: model.revert(1, if_revision=9)),
        (OutOfRangeError, "no revision 9", lambda: model.snapshot(9)),
        (DeadlineExceededError, "0.01 s", lambda: model.read("b", min_revision=9, timeout=0.01)),
        (InvalidArgumentError, "cannot name a model", lambda: house.model("../x")),
        (InvalidArgumentError, "found", lambda: model.assign("b", {1, 2})),
    ]:
        with pytest.raises(kind, match=reason):
            attempt()


def test_push_checks_everything_and_commits_only_what_differs(model):
    with pytest.raises(MismatchError) as caught:
        model.push({"w": np.zeros(3), "extra": np.zeros(1)})
    assert sorted(item["name"] for item in caught.value.details) == ["b", "extra", "w", "w"]

    model.add("w", 1, indices=[0])
    pushed = {"w": model.read("w"), "b": np.ones(2, np.float32)}
    sent, commit = [], model.commit
    model.commit = lambda operations, **options: (
        sent.extend(operations) or commit(operations, **options)
    )
    assert (model.push(pushed), model.push(pushed)) == (3, 3)
    assert [operation.name for operation in sent] == ["b"]


def test_a_snapshot_exports_as_the_model_it_was(house, tmp_path):
    model = house.model(next(NAMES))
    model.add_version(RECOMMENDER)
    loader.save(model.snapshot(), tmp_path / "out")
    with loader.open(tmp_path / "out") as found, loader.open(RECOMMENDER) as expected:
        assert found.signatures == expected.signatures == model.snapshot().signatures
        assert sorted(diff(found, expected).unchanged) == sorted(expected)


def test_threads_lose_no_commit_and_read_whole_revisions(model):
    def work(_):
        with model.transaction() as t:
            t.add("w", 1, indices=[0])
            t.sub("b", 1)
        row, bias = model.read_many([{"name": "w", "slice": 0}, "b"])
        return t.revision, (row + bias).any()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(work, range(200))) == [(n, False) for n in range(2, 202)]
    assert model.read("b").tolist() == [-200, -200]


def test_a_retry_after_a_lost_reply_applies_once(server):
    def pipe(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def relay(listener):
        for loses_reply in (True, False):
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
            with near, far:
                threading.Thread(target=pipe, args=(near, far), daemon=True).start()
                reply = b""
                while not reply.endswith(b"}"):
                    reply += far.recv(1 << 16)
                if not loses_reply:
                    near.sendall(reply)
                near.shutdown(socket.SHUT_RDWR)

    with server.client() as direct, socket.create_server(("127.0.0.1", 0)) as listener:
        direct.model("lossy").add_version({"n": np.int64(0)})
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        with Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
            assert client.model("lossy").add("n", 1) == 2
        assert direct.model("lossy").read("n") == 1


def test_a_silent_or_absent_server_is_an_error_and_not_a_hang():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.05, retries=1)
        with pytest.raises(DeadlineExceededError):
            client.models()
    with pytest.raises(UnavailableError, match="is it running"):
        client.models()


def test_comparing_revisions_downloads_only_what_differs(server, monkeypatch):
    asked, read = [], RemoteRevision._read
    monkeypatch.setattr(RemoteRevision, "_read", lambda *a: asked.append(a[1].name) or read(*a))
    with server.client() as client:
        model = client.model(next(NAMES))
        model.add_version({"same": np.ones(3), "other": np.ones((2, 3))})
        model.assign("other", [np.zeros(3)], indices=[1])
        found = diff(model.snapshot(1), model.snapshot(2))
    assert (found.unchanged, found.changed[0].rows_changed) == (["same"], 1)
    assert asked == ["other", "other"]
