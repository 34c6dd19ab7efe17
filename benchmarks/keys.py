"""Rows by key: Adagrad beside Redis with `appendfsync always`, and keys that come and go.

Needs `redis-server` on PATH. Redis has each key's row and accumulator in one value. A writer reads
those, computes and writes, without the guard that would keep two writers from losing an update.
"""

import multiprocessing
import shutil
import sys
import time
from contextlib import ExitStack
from functools import cache
from statistics import median

import harness
import numpy as np
from harness import MIB, race, report

from varhouse.client import Client
from varhouse.storage import Store

KEYS, WIDTH, BATCH, RATE = 1 << 18, 64, 1000, 0.05
WRITERS, CALLS = 4, 250  # Enough for a turn to include the new bases that it causes.
REDIS = "Redis"
LIVE, PASSING, CHURN_WIDTH, CHURN_BATCH = 100_000, (1_000_000, 10_000_000), 16, 10_000


def keys_of(numbers):
    return [f"item-{number:012d}" for number in numbers]


def with_table(model, width):
    model.add_version({"rows": np.zeros((1, width), np.float32)})
    model.create_table("items", "string", indexes=["rows"], unknown=0)


class Ours:
    def __init__(self, url):
        self.model = Client(url).model("m")

    def apply(self, keys, gradients):
        self.model.apply("rows", gradients, keys=keys, optimizer="adagrad", rate=RATE)

    def read(self, keys):
        return self.model.read("rows", keys=keys)


class Redis:
    NEW = np.float32([[0] * WIDTH, [0.1] * WIDTH]).tobytes()

    def __init__(self, url):
        import redis

        self.client = redis.Redis.from_url(url.replace("http", "redis"))

    def apply(self, keys, gradients):
        held = self._held(keys)
        held[:, 1] += gradients * gradients
        held[:, 0] -= RATE * gradients / np.sqrt(held[:, 1] + 1e-7)
        self.client.mset(dict(zip(keys, map(bytes, held), strict=True)))

    def read(self, keys):
        return self._held(keys)[:, 0]

    def _held(self, keys):
        data = bytearray().join([value or self.NEW for value in self.client.mget(keys)])
        return np.frombuffer(data, np.float32).reshape(-1, 2, WIDTH)


@cache
def connected(kind, url):
    """A writer's connection, with all keys and some gradients, which are not made in the timing."""
    gradients = [harness.random_floats(seed, BATCH, WIDTH) for seed in range(8)]
    return kind(url), np.array(keys_of(range(KEYS)), object), gradients


def train(kind, url, seed, calls):
    table, keys, gradients = connected(kind, url)
    random = np.random.default_rng(seed)
    for call in range(calls):
        table.apply(keys[random.choice(KEYS, BATCH, replace=False)].tolist(), gradients[call % 8])


def adagrad(folder):
    if not shutil.which("redis-server"):
        sys.exit("expected redis-server on PATH; install Redis")
    harness.versions("redis", "hiredis")
    with ExitStack() as stack:
        ours = stack.enter_context(harness.serve(folder / "store"))
        durable = "--appendonly", "yes", "--appendfsync", "always", "--save", "", "--dir", folder
        theirs = stack.enter_context(
            harness.listening("redis-server", "--bind", "127.0.0.1", "--port", "{port}", *durable)
        )
        servers = {"varhouse": (Ours, ours.url), REDIS: (Redis, theirs.url)}
        with_table(Ours(ours.url).model, WIDTH)
        tables = []
        for at in servers.values():
            table, keys, _ = connected(*at)
            for some in np.array_split(keys, 16):
                table.apply(some.tolist(), harness.random_floats(0, len(some), WIDTH))
            train(*at, seed=0, calls=20)
            tables.append(table.read(keys[::16].tolist()))
        np.testing.assert_allclose(*tables, rtol=1e-5)

        pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(WRITERS))
        seeds = iter(range(1, 1 << 30))

        def contender(at):
            return lambda: pool.starmap(
                train, [(*at, next(seeds), CALLS) for _ in range(WRITERS)], 1
            )

        time.sleep(5)  # The workers finish their imports, and Redis compacts its log.
        seconds = race({name: contender(at) for name, at in servers.items()}, rounds=5)
    work = f"Adagrad on {BATCH:,} string keys a call, {WRITERS} writing, in rows a second"
    report(work, seconds, {REDIS: 2}, lambda took: f"{WRITERS * CALLS * BATCH / took:,.0f}/s")


def present(store, keys):
    """Clean up all but the newest revision. Return its disk, and a new server's memory and time."""
    with Store.open(store, keep_revisions=1, keep_seconds=0, gc_interval=None) as opened:
        opened.gc()
    disk = sum(path.stat().st_size for path in store.rglob("*") if path.name != "reserve")
    starts = []
    for _ in range(5):
        start = time.perf_counter()
        with harness.serve(store) as server, Client(server.url) as client:
            assert client.model("m").read("rows", keys=keys).all()
            starts.append((harness.memory("RssAnon", server.pid), time.perf_counter() - start))
    return disk, *map(median, zip(*starts, strict=True))


def churn(folder):
    """One server takes all keys, and a backup of its store is measured in between."""
    store, gradients = folder / "store", np.ones((CHURN_BATCH, CHURN_WIDTH), np.float32)
    window = "--keep-revisions", "1", "--keep-seconds", "0", "--gc-interval", "2"
    figures, passed = [], 0
    with harness.serve(store, *window) as server, Client(server.url) as client:
        model = client.model("m")
        with_table(model, CHURN_WIDTH)
        model.set_policy("items", max_keys=LIVE)
        for total in PASSING:
            start, held = time.perf_counter(), []
            for first in range(passed, total, CHURN_BATCH):
                keys = keys_of(range(first, first + CHURN_BATCH))
                model.apply("rows", gradients, keys=keys, optimizer="adagrad", rate=RATE)
                held.append(harness.memory("RssAnon", server.pid))
            rate, passed = (total - passed) / (time.perf_counter() - start), total
            assert model.snapshot().tables["items"].size == LIVE == len(model.read("rows")) - 1
            print(f"{total:,} keys have passed, at {rate:,.0f} a second", flush=True)
            with Store.open(store, gc_interval=None) as opened:
                opened.backup(folder / str(total))
            figures.append((max(held), *present(folder / str(total), keys)))

    def in_mib(size):
        return f"{size / MIB:.1f} MiB"

    names = [f"after {total:,} keys" for total in PASSING]
    for work, show, pair in zip(
        (
            "The server's most memory",
            "The present's disk",
            "A new server's memory",
            "Its first read",
        ),
        (in_mib, in_mib, in_mib, harness.duration),
        zip(*figures, strict=True),
        strict=True,
    ):
        found = {name: [figure] for name, figure in zip(names, pair, strict=True)}
        report(f"{work}, with {LIVE:,} live keys", found, show=show, limits={names[1]: 1.5})


if __name__ == "__main__":
    harness.run_parts(adagrad=adagrad, churn=churn)
