"""What the store's tests have in common."""

import os
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain

import numpy as np
from sqlalchemy import Double, cast, literal_column

from varhouse.storage.catalog.postgres import PostgreSQL
from varhouse.storage.catalog.sqlite import SQLite
from varhouse.storage.commits import queue
from varhouse.storage.upkeep import rewriter
from varhouse.storage.values import _segments, files, state
from varhouse.storage.values.objects import Objects

from . import ROOT, assert_same

EXAMPLE = ROOT / "examples" / "recommender" / "model" / "1"


def table(seed, rows=300):
    """Random rows of 256 bytes. From 257 rows on, it is kept in a file."""
    return np.random.default_rng(seed).random((rows, 64), np.float32)


def assert_holds(source, expected):
    assert list(source) == sorted(expected)
    for name, value in expected.items():
        assert_same(source[name], value)


def contents(store):
    """Everything that a store shows: each model's labels, and each kept revision's bytes."""
    found = {}
    for info in store.models():
        found[info.name] = info.labels
        lines = [store.model(info.name, version=version.version) for version in info.versions]
        lines += [store.model(info.name, label=n) for n, at in info.labels.items() if at.branch]
        for model in lines:
            for line in model.revisions(limit=10_000):
                source = model.snapshot(line.revision)
                values = {
                    name: (source.variables[name], v.tolist() if v.dtype == object else v.tobytes())
                    for name, v in source.items()
                }
                files = {path: b"".join(a.chunks()) for path, a in source.attachments.items()}
                key = info.name, model.label, line.version, line.revision
                found[key] = line.message, values, files
    return found


def inside(store):
    """The store's backend, whose private parts these tests may touch."""
    return store._backend


def forget(store):
    """Empty the store's memory, as a restart would."""
    inside(store)._versions.forget()


def sql(store, statement):
    """Run a statement on the catalog, behind the store's back."""

    def run(cursor):
        done = cursor.execute(statement)
        return done.fetchall() if done.description else None

    return inside(store)._db.session().call(run, statement)


def short_chains(monkeypatch, length=8):
    """Give a `table` of 300 rows a new base once it has more than `length` deltas."""
    monkeypatch.setattr(state, "LEAST_DELTA_COST", 50_000)
    monkeypatch.setattr(state, "LEAST_CHAIN_COST", length * 50_000)
    monkeypatch.setattr(rewriter, "_RESTS_PER_WORK", 0)


@contextmanager
def queued_together(store):
    """Hold the store's writes back during the block, so that they make one group."""
    free, count = inside(store)._queues._free_turns, queue._TURNS_AT_ONCE
    for _ in range(count):
        assert free.acquire(timeout=60)
    try:
        yield
    finally:
        free.release(count)


class Clock:
    """Stands in for the catalog's clock, of every store. It starts at a midnight."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.now = monkeypatch, 20_000 * 86_400
        self.advance(0)

    def advance(self, seconds):
        self.now += seconds
        for database in (SQLite, PostgreSQL):
            self._monkeypatch.setattr(database, "now", cast(literal_column(repr(self.now)), Double))

    @property
    def time(self):
        return datetime.fromtimestamp(self.now, UTC)


def disk_bytes(*folders):
    """What the folders' files hold. One that is mapped has a second link, and counts once."""
    sizes = {}
    for parent, _, names in chain.from_iterable(map(os.walk, folders)):
        for name in names:
            with suppress(FileNotFoundError):
                stat = os.stat(os.path.join(parent, name))
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


class Fetched:
    """Counts what all stores of this process take from their object store."""

    def __init__(self, monkeypatch):
        self.ranges, self.files = [], []
        read, stream = Objects.read, Objects.stream

        def counted_read(objects, name, start, stop):
            self.ranges.append(stop - start)
            return read(objects, name, start, stop)

        def counted_stream(objects, name):
            self.files.append(name)
            return stream(objects, name)

        monkeypatch.setattr(Objects, "read", counted_read)
        monkeypatch.setattr(Objects, "stream", counted_stream)

    def take(self):
        """The number of requests since the last call."""
        count, self.ranges, self.files = len(self.ranges) + len(self.files), [], []
        return count


def small_segments(monkeypatch, size=64 << 10):
    """Cut a `table` of more than 512 rows into segments of 256."""
    for module in (_segments, files):
        monkeypatch.setattr(module, "SEGMENT_BYTES", size)


def small_indexes(monkeypatch, unit=4):
    """Index keys in runs of `unit`, and put all but the shortest lists of strings on a shelf."""
    for module in ("tensor.tables._runs", "tensor.tables._key_index"):
        monkeypatch.setattr(f"varhouse.{module}.UNIT", unit)
    for module in ("storage.values.strings", "loader.graph._table_fills"):
        monkeypatch.setattr(f"varhouse.{module}.SHELVED_BYTES", 8)
