"""Values in memory agree with plain arrays, and verify the blocks that they read."""

import sqlite3
import threading
from contextlib import closing
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from support import assert_same
from support.servers import eventually
from support.stores import inside, table

from varhouse.storage import Store, _disk
from varhouse.storage.catalog import database, log
from varhouse.storage.catalog.schema import changes
from varhouse.storage.catalog.sqlite import SQLite
from varhouse.storage.values import _last_slots, _sums, memory, value
from varhouse.storage.values.value import Purpose, Whole
from varhouse.tensor import DataLossError, DType
from varhouse.tensor.arrays import WHOLE, Delta, Selection


@pytest.mark.parametrize("row", [(), (3,), (5, 4), (24,)])
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_a_tree_of_deltas_agrees_with_plain_arrays(tmp_path, monkeypatch, row, budget):
    monkeypatch.setattr(value, "_KEPT_WHOLE_BYTES", 0)
    monkeypatch.setattr(value, "_cell_length", lambda length, _: 8 if length == 24 else length)
    monkeypatch.setattr(memory, "_COUNTED_FROM", 64)
    random = np.random.default_rng(0)
    first = random.integers(99, size=(3000, *row), dtype=np.int32)
    known = [(Whole(first, DType.of("int32"), memory.Memory(tmp_path, budget)), first)]
    for step in range(150):
        parent, old = known[random.integers(len(known)) if step % 9 == 8 else -1]
        new = np.resize(old, (len(old) + random.choice([0, 0, 0, 2, -3]), *row))
        new[[0, *random.integers(len(new), size=3)]] = step
        if step % 2:
            new = np.resize(old, new.shape)
            new.flat[random.integers(new.size, size=4)] = step
        size, flat = min(old.size, new.size), old.reshape(-1)
        delta = Delta.between(lambda a, b, flat=flat: flat[a:b], size, new, new.shape)
        known.append((parent.after(delta, new.shape, line=step // 40)[0], new))
        if step % 50 == 30:
            parent.retire()

    moved = []
    with monkeypatch.context() as patch:
        patch.setattr(value, "piece_length", lambda _: 48)
        for (ancestor, old), (later, new) in zip(known[::3], known[3::3], strict=False):
            twin = Whole(old, later.dtype, later._memory)
            if (found := later.moved_onto(twin, ancestor, 9)) is not None:
                moved.append((found, new))
    assert len(moved) > 3

    for found, expected in known + moved:
        rows = np.array([[0, len(expected) - 1], *random.integers(len(expected), size=(40, 2))])
        parts = [Selection.of(indices=rows), Selection.of(np.s_[-1:5:-7]), Selection.of(0), WHOLE]
        for part in [*parts, Selection.of(np.s_[..., 1:3])]:
            assert_same(found.select(part, Purpose.READ), part.take(expected))
        assert_same(found.span(7, 2000, Purpose.READ), expected.reshape(-1)[7:2000])


def test_a_retired_value_leaves_the_budget_and_finds_rows_that_were_often_written_since(tmp_path):
    room, first = memory.Memory(tmp_path, 1 << 30), np.zeros((1 << 16, 64), np.int32)
    rows, values = Selection.of(indices=[0, 9999]), [Whole(first, DType.of("int32"), room)]
    for step in range(1, 100):
        count = 5000 if step == 1 else 1
        delta = Delta(np.arange(count), np.full((count, 64), step, np.int32))
        values.append(values[-1].after(delta, first.shape, line=0)[0])
    assert room._sizes

    values[1].retire()

    assert not room._sizes
    with pytest.raises(value.NotAtHandError):
        values[1].select(rows, Purpose.PEEK)
    for purpose in (Purpose.READ, Purpose.PEEK):
        found = [held.select(rows, purpose)[:, 0].tolist() for held in values]
        assert found == [[step, 0] for step in range(100)]


def test_a_value_that_has_shrunk_takes_many_more_updates(tmp_path):
    """Its journal still has the rows that were dropped, when it changes its kind of index."""
    expected = np.zeros((20_000, 16), np.float32)
    with Store.open(tmp_path) as store:
        model = store.model("m")
        model.add_version({"t": expected})
        longer = model.append("t", np.ones((2, 16), np.float32))
        model.revert(1)
        for start in range(0, 1200, 200):
            model.add("t", 1, indices=range(start, start + 200))
        expected[:1200] = 1
        assert_same(model.read("t"), expected)
        assert model.read("t", indices=[20_001], revision=longer).all()


def spoil_last_row(folder):
    (path,) = (folder / "values").iterdir()
    with path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"evil")


def test_a_partial_read_verifies_only_the_blocks_that_it_touches(tmp_path):
    with Store.open(tmp_path) as store:
        store.model("m").add_version({"t": table(0, 5000)[:, :60]})
    spoil_last_row(tmp_path)

    with Store.open(tmp_path) as store:
        model = store.model("m")
        assert_same(model.read("t", indices=[0, 4900]), table(0, 5000)[[0, 4900], :60])
        assert_same(model.read("t", slice=np.s_[:4900]), table(0, 5000)[:4900, :60])
        for part in ({"indices": [4999]}, {"slice": "-1:"}, {"slice": "::-9,0"}, {}):
            with pytest.raises(DataLossError, match="'t'"):
                model.read("t", **part)


@pytest.mark.parametrize("part", [{}, {"indices": [4999]}, {"slice": ":,0"}])
def test_damage_to_a_mapped_file_never_passes_into_a_new_value(tmp_path, part):
    with Store.open(tmp_path) as store:
        model = store.model("m")
        model.add_version({"t": table(0, 5000)})
        model.read("t")
        spoil_last_row(tmp_path)

        with pytest.raises(DataLossError, match="'t'"):
            model.mul("t", 2.0, **part)
        assert model.snapshot().revision == 1


def test_a_replica_s_folder_keeps_to_its_limit(places):
    place = places("shared")
    values = {f"t{n}": table(n) for n in range(6)}
    with Store.open(place.folder, max_cache_bytes=200_000, **place.options) as store:
        store.model("m").add_version(values)
        for name, expected in values.items():
            assert_same(store.model("m").read(name), expected)

    assert len(list((place.folder / "values").iterdir())) == 2


@pytest.mark.parametrize(("changed", "most_bytes"), [(0, 0), (1, 1000), (64, 27_000)])
def test_assigning_many_rows_logs_about_what_differs(tmp_path, changed, most_bytes):
    expected, rows = table(0, 5000), np.arange(4990, 0, -50)
    with Store.open(tmp_path) as store:
        store.model("m").add_version({"t": expected})
        expected[rows, :changed] += 1
        store.model("m").assign("t", expected[rows], indices=rows)

    with Store.open(tmp_path) as store:
        assert_same(store.model("m").read("t"), expected)
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as catalog:
        assert (
            catalog.execute(f"SELECT max(delta_size) FROM {changes.name}").fetchone()[0]
            <= most_bytes
        )


def test_each_step_to_an_ancestor_is_one_lookup(tmp_path):
    Store.open(tmp_path).close()
    compiled = database._compile(log._ANCESTORS, SQLite.dialect)
    query = compiled.sql
    wanted = compiled.bind(dict.fromkeys(("model", "born", "name", "revision", "most"), 1))
    with closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as catalog:
        plan = [row[-1] for row in catalog.execute(f"EXPLAIN QUERY PLAN {query}", wanted)]
    assert ["revision=?" in step for step in plan if changes.name in step] == [True, True]


def test_a_burst_of_unused_mappings_is_ended_by_one_thread(tmp_path, monkeypatch):
    # With a thread for each, glibc's arenas would come to hold hundreds of free megabytes.
    path, all_dropped, threads = tmp_path / "value", threading.Event(), []
    path.write_bytes(bytes(1 << 20))
    views = [_disk.view(path) for _ in range(20)]
    munmap = _disk._libc.munmap

    def slow_munmap(address, size):
        threads.append(threading.get_native_id())
        all_dropped.wait(30)
        munmap(address, size)

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(path))

    assert mappings() == 20
    monkeypatch.setattr(_disk._libc, "munmap", slow_munmap)
    views.clear()
    all_dropped.set()
    eventually(lambda: mappings() == 0)
    assert len(set(threads[:20])) == 1


def test_the_index_of_changed_rows_follows_them_and_not_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(_last_slots, "_MOST_LISTED", 10)
    monkeypatch.setattr(_last_slots, "_PRIVATE_BYTES", 0)
    random, room = np.random.default_rng(0), memory.Memory(tmp_path, 1 << 30)
    last, expected, kinds = _last_slots.Listed(), {}, []
    for step in range(200):
        count, cell_count = 50 * step, 20_000 if step < 150 else 1 << 40
        cells = np.unique(random.integers(min(cell_count, 20_000 << step % 20), size=step % 50 + 1))
        last = last.with_room(count + len(cells), cell_count, room)
        assert last.get(cells).tolist() == [expected.get(cell, -1) for cell in cells.tolist()]
        last.put(cells, count + np.arange(len(cells)))
        expected.update(zip(cells.tolist(), range(count, count + 50), strict=False))
        kinds.append(type(last).__name__)

    assert last.get(np.array(list(expected))).tolist() == list(expected.values())
    assert [kind for kind, _ in groupby(kinds)] == ["Listed", "_Hashed", "_Direct", "_Hashed"]


def summed(data, **options):
    summer, digest = _sums.Summer(), "5a" * 32
    summer.update(data)
    file = _sums.SummedFile(summer.finish(digest), len(data), digest, lambda: _sums.mismatch("f"))
    return _sums.Blocks(memoryview(data), [file], **options)


@pytest.mark.parametrize(
    ("length", "offset"), [(1, 0), (8, 0), (256, 0), (240, 0), (64, 28), (5000, 0)]
)
@pytest.mark.parametrize("prepared", [0, 20_000, 40_100])
def test_a_run_that_is_reused_shows_any_later_damage(length, offset, prepared):
    random = np.random.default_rng(0)
    data = bytearray(random.bytes(30_000) + bytes(10_100))
    blocks, count = summed(data), (len(data) - offset) // length
    blocks.check_range(0, prepared, Purpose.PREPARE)
    for run in [0, count - 1, *random.integers(count, size=30).tolist()]:
        start, runs = offset + run * length, np.array([run])
        for at in (start, start + length - 1, start + random.integers(length)):
            blocks.check_runs(runs, length, Purpose.REUSE, offset)
            blocks.check_range(start, start + length, Purpose.REUSE)
            bit = 1 << int(random.integers(8))
            data[at] ^= bit
            with pytest.raises(DataLossError):
                blocks.check_runs(runs, length, Purpose.REUSE, offset)
            with pytest.raises(DataLossError):
                blocks.check_range(start, start + length, Purpose.REUSE)
            data[at] ^= bit


def test_damage_is_never_learnt_and_fails_only_the_runs_that_have_it():
    data = bytearray(np.random.default_rng(0).bytes(8 * _sums.BLOCK))
    blocks = summed(data)
    data[-256:] = bytes(256)
    for _ in range(20):
        blocks.check_runs(np.arange(100), 256, Purpose.REUSE)
    for purpose in (Purpose.PREPARE, Purpose.REUSE):
        with pytest.raises(DataLossError):
            blocks.check_range(0, len(data), purpose)


@pytest.mark.parametrize("prepared_by", ["commits", "a new base"])
def test_a_busy_table_s_rows_need_no_block_and_still_show_damage(
    tmp_path, monkeypatch, prepared_by
):
    rows, verified, verify = np.arange(7, 5000, 16), [], _sums.Blocks._verify_in

    def counted(blocks, number, some):
        verified.extend(some)
        verify(blocks, number, some)

    with Store.open(tmp_path, gc_interval=None) as store:
        model = store.model("m")
        model.add_version({"t": table(0, 5000)})
        if prepared_by == "commits":
            for shift in (1, 2, 3):
                model.add("t", 1.0, indices=rows + shift - 7)
        else:
            (imported,) = (tmp_path / "values").iterdir()
            monkeypatch.setattr(_sums, "_PREPARED_AT_ONCE", 0)
            for start in (0, 2000):
                model.add("t", 1.0, indices=range(start, start + 2000))
            inside(store)._rewriter.finish()
            imported.unlink()
        monkeypatch.setattr(_sums.Blocks, "_verify_in", counted)
        model.add("t", 1.0, indices=rows[:-1])
        assert not verified

        spoil_last_row(tmp_path)
        with pytest.raises(DataLossError, match="'t'"):
            model.add("t", 1.0, indices=[4999])
