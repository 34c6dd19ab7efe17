"""Branches predict on the main line's graph, each with its own weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.servers import InProcess

from varhouse.tensor import PermissionDeniedError


def test_a_branch_has_its_own_claims_and_follows_the_main_line_in_the_rest(upload, graph):
    model = upload(graph("many", count=3))
    tenant = model.branch("tenant")
    claimed = tenant.assign("v0", 1)
    model.assign("v1", 2)

    def answer(handle, **options):
        return handle.predict({"x": [0]}, **options)["y"].tolist()

    assert (answer(model), answer(tenant)) == ([0, 2, 0], [1, 2, 0])
    assert answer(tenant, revision=claimed) == [1, 0, 0]
    tenant.merge()
    assert answer(model) == answer(tenant) == [1, 2, 0]


def test_a_signature_that_writes_commits_to_its_branch(upload, graph):
    model = upload(graph("zoo"))
    tenant = model.branch("tenant")
    model.assign("count", 10)

    assert tenant.predict({"n": 4}, signature="count_even")["count"] == 12

    counts = [handle.predict({}, signature="state")["count"] for handle in (model, tenant)]
    assert counts == [model.read("count"), tenant.read("count")] == [10, 12]


def test_a_signature_that_writes_is_signed_by_its_caller_and_kept_to_its_scope(tmp_path, graph):
    tokens = tmp_path / "tokens.toml"
    tokens.write_text(
        'root = {token = "root", role = "admin"}\n'
        'alice = {token = "alice", role = "write", labels = ["a-*"]}\n'
    )
    server = InProcess.serving(tmp_path / "store", tokens_file=tokens)
    with server, server.client("root") as root, server.client("alice") as alice:
        model = root.model("m")
        model.add_version(graph("zoo"))
        model.set_label("a-main", version=1)
        own = alice.model("m").branch("a-own")
        for handle in (model, own):
            handle.predict({"n": 4}, signature="count_even")
        with pytest.raises(PermissionDeniedError):
            alice.model("m", label="a-main").predict({"n": 4}, signature="count_even")
        assert [(r.revision, r.author) for r in own.revisions(limit=2)] == [
            (3, "alice"),
            (2, "root"),
        ]


def test_no_line_shows_half_a_commit_or_half_a_merge(upload, graph):
    model, done, rows = upload(graph("balanced")), threading.Event(), [0, 1, 2000, 4095]
    lines = [model, model.branch("canary"), model.branch("idle")]

    def write():
        while not done.is_set():
            for line in lines[:2]:
                with line.transaction() as transaction:
                    transaction.add("a", 1, indices=rows)
                    transaction.sub("b", 1, indices=rows)
            lines[1].merge(force=True)

    def ask(number):
        line = lines[number % 3]
        found = line.predict({"row": rows})
        assert not found["sum"].any()
        assert found["a"][0] == line.read("a", indices=[0], revision=found.revision)[0, 0]
        return found.revision

    with ThreadPoolExecutor(5) as pool:
        writer = pool.submit(write)
        try:
            revisions = set(pool.map(ask, range(900)))
        finally:
            done.set()
        writer.result()
    assert len(revisions) > 10


def test_a_batch_holds_one_line(tmp_path, graph):
    batching = {"enable_batching": True, "batch_timeout_micros": 20_000}
    with InProcess.serving(tmp_path, **batching) as server, server.client() as client:
        model = client.model("m")
        model.add_version(graph("scale"))
        tenants = [model.branch(f"t{factor}") for factor in range(4)]
        for factor, tenant in enumerate(tenants):
            tenant.assign("factor", factor)

        with ThreadPoolExecutor(16) as pool:
            found = pool.map(lambda tenant: tenant.predict({"x": [1]})["y"].item(), tenants * 16)
            assert list(found) == [0, 1, 2, 3] * 16
