"""Real servers that share PostgreSQL and MinIO behave as one."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from support import assert_same
from support.servers import RECOMMENDER, Server, command, eventually
from support.stores import contents, inside, sql, table

from varhouse import loader
from varhouse.runtime import VersionInfo
from varhouse.storage import Store
from varhouse.tensor import Operation, UnavailableError

# Each step changes a value in the catalog, adds a delta, and stores a file.
LEDGER = {
    "count": np.int32(0),
    "rows": np.zeros((400, 64), np.int32),
    "toggle": np.ones((400, 64), np.int32),
}
STEP = [
    Operation("add", "count", 1),
    Operation("add", "rows", 1, indices=[0, 399]),
    Operation("mul", "toggle", -1),
]


def model_at(server, name="m"):
    """With no retries, so that every failure shows."""
    return server.client(retries=0).model(name)


def steps_in(source):
    """How many steps a revision of the ledger holds, after checking that each is whole."""
    steps = source.revision - 1
    assert {int(source["count"]), *source["rows"][[0, 399]].flat} == {steps}
    assert (source["toggle"] == (-1) ** steps).all()
    return steps


@contextmanager
def repeating(*tasks):
    """Run each task over and over in a thread. Yields a function that waits for a condition."""
    done = threading.Event()

    def repeat(task):
        while not done.is_set():
            task()

    with ThreadPoolExecutor(len(tasks)) as pool:
        loops = [pool.submit(repeat, task) for task in tasks]
        try:
            yield lambda probe: eventually(
                lambda: [loop.result() for loop in loops if loop.done()] or probe()
            )
        finally:
            done.set()
    for loop in loops:
        loop.result()


def test_a_write_through_one_is_read_followed_and_predicted_on_through_the_other(
    replicas, postgres
):
    models = [model_at(server) for server in replicas(2, predict=True)]
    models[0].add_version(RECOMMENDER)  # The other has only the shared store to get it from.
    random, kernel = np.random.default_rng(0), models[0].read("head/kernel")

    for writer, reader in (models, models[::-1]):
        with reader.follow() as mirror:
            for step in range(12):
                embedding = reader.read("embedding").copy()
                changed = slice(None) if step % 4 == 0 else slice(3, 5)
                embedding[changed] = random.normal(0, 0.3, embedding[changed].shape)
                with writer.transaction() as t:
                    t.assign("embedding", embedding)
                    t.assign("head/bias", [step / 10])

                found = reader.predict({"item": [3, 4, 5]})
                logits = embedding[3:6] @ kernel[:, 0] + step / 10
                assert found.revision == t.revision
                np.testing.assert_allclose(found["score"], 1 / (1 + np.exp(-logits)), atol=1e-5)
                assert_same(reader.read("embedding"), embedding)
                assert_same(mirror.wait(t.revision)["embedding"], embedding)
            assert mirror.resets == 0

    # A long poll is woken by the other's commit: its own timeout is far beyond the test's.
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(models[1].changes, t.revision, timeout=200)
        with pytest.raises(TimeoutError):
            poll.result(0.3)
        revision = models[0].add("head/bias", 1.0)
        assert poll.result(60).revision == revision

    # A replica that cannot know the newest revision does not predict from an older one.
    with postgres.down(), pytest.raises(UnavailableError, match="PostgreSQL"):
        models[1].predict({"item": [3]})
    assert models[1].predict({"item": [3]}).revision == revision


def test_killing_one_loses_no_commit_and_a_new_one_serves_everything(replicas):
    victim, survivor = replicas(2, "--gc-interval=0")
    first, second = model_at(victim), model_at(survivor)
    first.add_version(LEDGER)
    model_at(victim, "ranker").add_version(RECOMMENDER)
    first.set_label("start", revision=1)
    by_victim, by_survivor, failed_over = [], [], []

    def write_with_failover():
        key = uuid.uuid4().hex
        try:
            by_victim.append(first.commit(STEP, idempotency_key=key))
        except UnavailableError:  # It may have been applied, and the key says whether.
            failed_over.append(second.commit(STEP, idempotency_key=key))

    def write():
        by_survivor.append(second.commit(STEP))

    with repeating(*[write_with_failover] * 3, write) as until:
        until(lambda: len(by_victim) >= 20 and by_survivor)
        victim.kill()
        until(lambda: len(failed_over) >= 10)
    acknowledged = sorted(by_victim + by_survivor + failed_over)
    survivor.kill()

    (new,) = replicas(1)
    assert not any((new.store / "values").iterdir())
    assert acknowledged == list(range(2, len(acknowledged) + 2))
    assert steps_in(model_at(new).snapshot()) == len(acknowledged)
    assert [steps_in(model_at(new).snapshot(n)) + 1 for n in acknowledged] == acknowledged
    assert new.client().model("m", label="start").read("count") == 0
    downloaded = new.store / "ranker.tar"
    downloaded.write_bytes(new.request("GET", "/v1/models/ranker/archive").data)
    with loader.open(downloaded) as found, loader.open(RECOMMENDER) as original:
        assert found.signatures == original.signatures
        assert_same(found["embedding"], original["embedding"])


def test_both_starting_on_one_model_import_it_once(place, replicas, tmp_path):
    """The file has no number, so a second import would become version 2."""
    np.savez(tmp_path / "m.npz", table=table(0))
    store = place.open()
    waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"

    with inside(store)._db.session().locked("import-m", "the test"):
        servers = replicas(2, tmp_path / "m.npz", ready=False)
        eventually(lambda: sql(store, waiting) == [(2,)])  # Both have found it missing.
        assert [server.request("GET", "/readyz").status for server in servers] == [503, 503]

    for server in servers:
        eventually(lambda server=server: server.request("GET", "/readyz").status == 200)
        assert_same(model_at(server).read("table"), table(0))
    assert store.models()[0].versions == [VersionInfo(1, "AVAILABLE", 1)]
    assert len(place.files()) == 1


def test_clean_up_on_one_breaks_no_read_or_commit_on_the_other(place, replicas):
    """Six values take turns and four are kept, so each file is removed just as it comes back."""
    (worker,) = replicas(1, "--gc-interval=0")
    (cleaner,) = replicas(1, "--gc-interval=0.01", "--keep-revisions=4", "--keep-seconds=0")
    model, pinned = model_at(worker), worker.client(retries=0).model("m", label="pin")
    model.add_version({"value": table(9), "turn": np.int32(9)})
    model.set_label("pin", revision=1)
    newest, reading = [1], {worker: 1, cleaner: 1}

    def write():
        # A read that the whole window has overtaken may expire, so stay within it.
        eventually(lambda: newest[0] < min(reading.values()) + 3 or newest[0] >= 80)
        if newest[0] < 80:
            turn = newest[0] % 6
            with model.transaction() as t:
                t.assign("value", table(turn))
                t.assign("turn", turn)
            newest[0] = t.revision
            if t.revision % 10 == 0:  # The cleaner keeps up: the window and the pin remain.
                eventually(lambda: len(model.revisions()) == len(place.files()) == 5)

    def read(server, model):
        reading[server] = newest[0]
        value, turn = model.read_many(["value", "turn"])
        assert_same(value, table(int(turn)))
        assert_same(pinned.read("value"), table(9))

    with repeating(write, *(partial(read, s, model_at(s)) for s in reading)) as until:
        until(lambda: newest[0] == 80)

    assert [line.revision for line in model.revisions()] == [80, 79, 78, 77, 1]
    assert place.open().verify() == []


def refusal(server, method, path, **options):
    answer = server.request(method, path, **options)
    assert "testsecret" not in answer.data.decode()
    return answer.status, answer.json().get("code")


def test_without_postgresql_they_answer_503_and_then_resume(replicas, postgres):
    servers, path = replicas(2, "--gc-interval=0.2"), "/v1/models/m/variables/count"
    first, second = map(model_at, servers)
    first.add_version(LEDGER)

    with second.follow() as mirror, ThreadPoolExecutor() as pool:
        before = first.commit(STEP)
        poll = pool.submit(refusal, servers[0], "GET", f"{path}?min_revision=9&timeout=100")
        mirror.wait(before)
        with postgres.down():
            assert poll.result(60) == (503, "UNAVAILABLE")
            for server in servers:
                assert refusal(server, "GET", path) == (503, "UNAVAILABLE")
                assert refusal(server, "PUT", path, json={"value": 9}) == (503, "UNAVAILABLE")
                assert refusal(server, "GET", "/v1/models") == (503, "UNAVAILABLE")
                assert refusal(server, "GET", "/readyz") == (503, "UNAVAILABLE")
                assert server.request("GET", "/healthz").status == 200
                assert server.request("GET", "/metrics").status == 200

        assert [first.commit(STEP), second.commit(STEP), first.commit(STEP)] == [3, 4, 5]
        assert steps_in(mirror.wait(5)) == steps_in(second.snapshot()) == 4
    assert [server.request("GET", "/readyz").status for server in servers] == [200, 200]


def test_without_the_object_store_only_what_needs_it_gets_503(replicas, minio):
    (warm, cold), path = replicas(2, "--gc-interval=0.2"), "/v1/models/m/variables/toggle"
    model_at(warm).add_version(LEDGER)
    double = {"operations": [{"op": "mul", "name": "toggle", "value": 2}]}
    upload = b"".join(loader.archive(model_at(warm).snapshot()))

    with minio.down():
        assert refusal(cold, "GET", path) == (503, "UNAVAILABLE")
        assert refusal(warm, "POST", "/v1/models/m:commit", json=double) == (503, "UNAVAILABLE")
        assert refusal(cold, "POST", "/v1/models/m/versions", body=upload) == (503, "UNAVAILABLE")
        assert_same(model_at(warm).read("toggle"), LEDGER["toggle"])
        assert model_at(warm).add("rows", 1, indices=[1]) == 2
        assert model_at(cold).add("count", 1) == 3
        eventually(lambda: "clean-up failed" in cold.log)

    assert_same(model_at(cold).read("toggle"), LEDGER["toggle"])
    assert model_at(warm).mul("toggle", 2) == 4
    assert_same(model_at(cold).read("toggle"), LEDGER["toggle"] * 2)
    assert "testsecret" not in warm.log + cold.log


def test_backup_moves_a_served_embedded_store_into_a_shared_one(place, replicas, tmp_path):
    destination = place.options["catalog"], "--to-objects", place.options["objects"]
    with Server(tmp_path / "one", f"ranker={RECOMMENDER}", "--gc-interval=0.01") as single:
        model_at(single, "ranker").assign("head/bias", [0.5])
        model = model_at(single)
        model.add_version(LEDGER)
        for step in range(3):
            model.commit(STEP, message=f"step {step}", set_label=f"step-{step}")
        history = model.revisions()
        moved = command("store", "backup", *destination, "--store", single.store)
    assert (moved.returncode, moved.stdout) == (0, "backed up\n"), moved.stderr
    with Store.open(single.store, gc_interval=None) as store:
        assert contents(place.open()) == contents(store)

    first, second = replicas(2, f"ranker={RECOMMENDER}")
    assert model_at(first).revisions() == history
    assert model_at(second, "ranker").read("head/bias") == 0.5  # And not imported anew.
    assert steps_in(second.client().model("m", label="step-1").snapshot()) == 2
    assert model_at(first).revert(2) == 5
    assert model_at(second).read("count") == 1
    assert command("store", "verify", "--store", first.store, *place.flags).stdout == "0 problems\n"
