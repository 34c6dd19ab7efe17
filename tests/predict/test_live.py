"""Predictions and commits on one state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from varhouse.storage import Store
from varhouse.tensor import (
    DeadlineExceededError,
    FailedPreconditionError,
    OutOfRangeError,
    PermissionDeniedError,
    UnimplementedError,
)


def test_ten_thousand_predictions_never_see_half_a_commit(server, upload, graph):
    model, done = upload(graph("balanced")), threading.Event()
    url, rows = f"/v1/models/{model.name}:predict", [0, 1, 2000, 4095]
    model.predict({"row": rows})

    def write():
        """Revision n + 1 has n in a's rows. Some steps go as rows, and some as whole values."""
        step = 0
        while not done.is_set():
            step += 1
            target = {"indices": rows} if step % 10 else {}
            with model.transaction() as transaction:
                transaction.add("a", 1, **target)
                transaction.sub("b", 1, **target)

    def ask(_):
        response = server.request("POST", url, json={"inputs": rows})
        revision = int(response.headers["varhouse-revision"])
        assert response.json()["outputs"] == {"sum": [0] * 4, "a": [revision - 1] * 4}
        return revision

    with ThreadPoolExecutor(9) as pool:
        writer = pool.submit(write)
        try:
            revisions = list(pool.map(ask, range(10_000)))
        finally:
            done.set()
        writer.result()
    assert len(set(revisions)) > 20


def test_a_commit_from_another_process_reaches_the_very_next_prediction(server, upload, graph):
    model = upload(graph("scale"))
    with Store.open(server.store, gc_interval=None) as store:
        for factor in range(30):
            revision = store.model(model.name).assign("factor", factor)
            found = model.predict({"x": [1]})
            assert (found["y"].tolist(), found.version, found.revision) == ([factor], 1, revision)


def test_labels_pin_a_revision_or_follow_a_version(server, upload, graph):
    model = upload(graph("scale"))
    model.set_label("pinned", revision=model.assign("factor", 3))
    model.set_label("following", version=1)

    def factors():
        with server.client() as client:
            handles = (client.model(model.name, label=n) for n in ("pinned", "following", None))
            return [handle.predict({"x": [1]})["y"].item() for handle in handles]

    assert factors() == [3, 3, 3]
    model.assign("factor", 4)
    assert factors() == [3, 4, 4]
    model.add_version(graph("scale", factor=5.0))
    assert factors() == [3, 4, 5]
    model.set_label("pinned", revision=1)
    assert factors() == [2, 4, 5]


def test_any_kept_revision_predicts(server, upload, graph):
    model = upload(graph("zoo"))
    revisions = {weight: model.assign("weight", weight) for weight in (4, 5, 6)} | {3: 1}

    for weight, revision in revisions.items():
        found = model.predict({"x": [1]}, revision=revision)
        assert (found["y"].item(), found.revision) == (weight, revision)
        url = f"/v1/models/{model.name}:regress?revision={revision}"
        body = {"signature_name": "parsed", "examples": [{"x": 1.0}]}
        assert server.request("POST", url, json=body).json() == {"results": [weight]}
    with pytest.raises(OutOfRangeError):
        model.predict({"x": [1]}, revision=99)
    with pytest.raises(FailedPreconditionError, match="leave out `revision`"):
        model.predict({"n": 1}, signature="count_even", revision=1)


def test_min_revision_waits_for_the_commit(upload, graph):
    model = upload(graph("scale"))
    with pytest.raises(DeadlineExceededError):
        model.predict({"x": [1]}, min_revision=2, timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(model.predict, {"x": [1]}, min_revision=3)
        model.assign("factor", 7)
        model.assign("factor", 8)
        assert (waiting.result()["y"].item(), waiting.result().revision) == (8, 3)


def test_a_signature_that_writes_commits_a_revision(upload, graph):
    model = upload(graph("zoo"))

    found = model.predict({"row": [1, 1, 3]}, signature="mark")

    assert found["seen"].tolist() == model.read("seen").tolist() == [[0, 0], [6, 6], [0, 0], [3, 3]]
    newest = model.revisions()[0]
    assert (newest.revision, newest.message) == (found.revision, "signature mark")
    assert sorted(newest.names) == ["count", "seen"]
    assert model.predict({}, signature="state")["count"] == 1
    assert model.predict({"n": 0}, signature="count_even").revision == found.revision


def test_writing_signatures_and_commits_lose_nothing_to_each_other(upload, graph):
    model = upload(graph("zoo"))

    def step(number):
        return (
            model.predict({"n": 1}, signature="count_even") if number % 2 else model.add("count", 1)
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(step, range(60)))
    assert model.read("count") == model.predict({}, signature="state")["count"] == 60


def test_writes_that_no_revision_could_hold_are_refused(server, upload, graph):
    model = upload(graph("zoo"))
    model.set_label("pinned", revision=1)
    with server.client() as client, pytest.raises(FailedPreconditionError, match="pins revision"):
        client.model(model.name, label="pinned").predict({"n": 1}, signature="count_even")
    with pytest.raises(UnimplementedError, match="no stored variable"):
        model.predict({"word": ["a"]}, signature="remember")
    assert model.snapshot().revision == 1


def test_variables_beside_the_graph_do_not_disturb_it(upload, graph):
    model = upload(graph("scale"))
    model.create("extra", np.ones(3))
    assert model.predict({"x": [1]})["y"] == 2
    model.destroy("extra")
    assert model.predict({"x": [1]}).revision == 3


def test_a_version_without_a_graph_says_so(upload):
    with pytest.raises(FailedPreconditionError, match="no graph"):
        upload({"w": np.ones(3)}).predict({})


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("reads_file", "ReadFile"),
        ("table_from_outside", "InitializeTableFromTextFileV2"),
        ("runs_python", "PyFunc"),
    ],
)
def test_an_uploaded_graph_may_not_touch_files_or_run_python(upload, graph, name, op):
    with pytest.raises(PermissionDeniedError, match=f"{op}.*--allow-unsafe-ops"):
        upload(graph(name)).predict({})
