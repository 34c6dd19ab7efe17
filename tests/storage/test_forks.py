"""A forked child goes on using a store, whatever its parent does."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same
from support.stores import table

from varhouse.tensor import FailedPreconditionError

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_child(work):
    child = FORK.Process(target=work, daemon=True)
    child.start()
    return child


def succeeded(child):
    child.join(60)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("own_store", [False, True])
def test_a_child_s_commits_outlive_the_parent_s_close(place, store, model, own_store):
    ready, closed = FORK.Event(), FORK.Event()

    def work():
        mine = place.open().model("m") if own_store else model
        mine.add("bias", 0.0)
        ready.set()
        assert closed.wait(60)
        for _ in range(20):
            mine.add("bias", 1.0)
        if place.shared:
            with pytest.raises(FailedPreconditionError, match="spawn"):
                mine.create("large", table(5))
        else:
            mine.create("large", table(5))

    child = in_child(work)
    assert ready.wait(60)
    store.close()
    closed.set()

    assert succeeded(child)
    found = place.open().model("m")
    np.testing.assert_allclose(found.read("bias"), table(1, 1)[0] + 20, rtol=1e-6)
    if not place.shared:
        assert_same(found.read("large"), table(5))


def test_children_that_are_forked_amid_commits_get_their_own_answers(place, store):
    model, done = store.model("m"), threading.Event()
    model.add_version(
        {"rows": np.zeros((40 if place.shared else 400, 64), np.int32), "n": np.int32(0)}
    )

    def step():
        with model.transaction() as t:
            t.add("rows", 1, indices=[0])
            t.add("n", 1)
        snapshot = model.snapshot(min_revision=t.revision)
        assert {*snapshot["rows"][0], int(snapshot["n"])} == {snapshot.revision - 1}

    def steadily():
        while not done.is_set():
            step()

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(steadily)
        children = [in_child(lambda: [step() for _ in range(5)]) for _ in range(4)]
        outcomes = list(map(succeeded, children))
        done.set()

    writer.result()
    assert outcomes == [True] * 4
    assert store.verify() == []
