"""What is put off or done aside under a flood of commits still happens, and within bounds."""

import threading

import numpy as np
import pytest
from support import assert_same
from support.servers import eventually
from support.stores import inside, short_chains, sql, table

from varhouse.storage import Store
from varhouse.storage.upkeep import rewriter


def bases(store):
    found = sql(store, "SELECT revision FROM variable_log WHERE base_size > 0 ORDER BY 1")
    return [revision for (revision,) in found]


def add(store, times, rows=1):
    for _ in range(times):
        revision = store.model("m").add("t", 1.0, indices=range(rows))
    return revision


def rest_for(seconds, store, monkeypatch):
    """Have a base written, after which the rewriter rests. Three commits then want another."""
    short_chains(monkeypatch, 2)
    monkeypatch.setattr(rewriter, "_RESTS_PER_WORK", 1e9)
    monkeypatch.setattr(rewriter, "_LONGEST_REST", seconds)
    store.model("m").add_version({"t": table(0)})
    add(store, 3)
    inside(store)._rewriter.finish()
    assert bases(store) == [1, 4]


def test_a_new_base_waits_until_the_chain_is_four_times_as_long(place, monkeypatch):
    store = place.open()
    rest_for(1000, store, monkeypatch)
    last = add(store, 8)

    assert eventually(lambda: bases(store)[2:]) == [last]


def test_a_new_base_does_not_wait_for_a_journal_of_twice_its_value(tmp_path, monkeypatch):
    with Store.open(tmp_path) as store:
        rest_for(1000, store, monkeypatch)
        last = add(store, 5, rows=140)

        assert eventually(lambda: bases(store)[2:]) == [last]


def test_a_new_base_does_not_wait_in_a_bounded_folder(places, monkeypatch):
    store = places("shared").open(max_cache_bytes=100 << 20)
    rest_for(1000, store, monkeypatch)
    last = add(store, 3)

    assert eventually(lambda: bases(store)[2:]) == [last]


@pytest.mark.parametrize("ended_by", ["time", "closing"])
def test_a_base_that_was_put_off_comes_with_no_further_commit(tmp_path, monkeypatch, ended_by):
    with Store.open(tmp_path) as store:
        rest_for(0.5 if ended_by == "time" else 1000, store, monkeypatch)
        last, expected = add(store, 3), store.model("m").read("t")
        if ended_by == "time":
            eventually(lambda: bases(store)[2:])

    with Store.open(tmp_path) as store:
        assert bases(store)[2:] == [last]
        assert_same(store.model("m").read("t"), expected)


def test_large_commits_reach_the_catalog_s_file_aside_but_never_beside_a_writer(tmp_path):
    catalog, threads = tmp_path / "catalog.sqlite", set(threading.enumerate())
    with Store.open(tmp_path, gc_interval=None) as store:
        store.model("m").add_version({"t": np.zeros((40_000, 64), np.float32)})
        add(store, 1, rows=9000)
        eventually(lambda: catalog.stat().st_size > 9000 * 256)

        add(store, 1, rows=4000)
        db, size = inside(store)._db, catalog.stat().st_size
        with db.session().locked("catalog", "the test"):
            db._checkpoint()
        assert catalog.stat().st_size == size
        db._checkpoint()
        assert catalog.stat().st_size > size

    assert not [t for t in set(threading.enumerate()) - threads if "checkpoint" in t.name]
