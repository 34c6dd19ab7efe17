"""A 256 MiB table that takes durable updates, beside Redis with `appendfsync always`.

Needs `redis-server` on PATH. Redis has a key for each row, and is called through hiredis.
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
from harness import race, random_floats, report

from varhouse.client import Client

ROWS, WIDTH = 1 << 20, 64
REDIS = "Redis"
WRITERS, COMMITS = 16, 1600


class Ours:
    def __init__(self, url):
        self.model = Client(url).model("m")

    def write(self, rows, values):
        self.model.assign("table", values, indices=rows)

    def read(self, rows):
        return self.model.read("table", indices=rows)


class Redis:
    def __init__(self, url):
        import redis

        self.client = redis.Redis.from_url(url.replace("http", "redis"))

    def write(self, rows, values):
        self.client.mset(dict(zip(rows.tolist(), map(bytes, values), strict=True)))

    def read(self, rows):
        return np.frombuffer(b"".join(self.client.mget(rows.tolist())), np.float32).reshape(
            -1, WIDTH
        )


@cache
def connected(kind, url):
    return kind(url)


def updates(seed, count, rows):
    random = np.random.default_rng(seed)
    for _ in range(count):
        yield random.choice(ROWS, rows, replace=False), random.random((rows, WIDTH), np.float32)


def write_all(kind, url, seed, count):
    table = connected(kind, url)
    for update in updates(seed, count, 10):
        table.write(*update)


def commit_rate(servers, writers, commits):
    seeds = iter(range(1 << 30))

    def contender(pool, kind, url):
        def call():
            jobs = [(kind, url, next(seeds), commits // writers) for _ in range(writers)]
            pool.starmap(write_all, jobs, 1)

        return call

    with multiprocessing.get_context("spawn").Pool(writers) as pool:
        time.sleep(writers / 3)  # Lets the workers finish their imports.
        seconds = race({name: contender(pool, *at) for name, at in servers.items()}, rounds=5)
    work, target = f"Commits of 10 rows a second, {writers} writing", {REDIS: 0.25}
    report(work, seconds, target if writers > 1 else {}, lambda took: f"{commits / took:.0f}/s")


def large_updates(tables):
    def updater(table):
        ready = list(updates(1, 300, 1000))

        def call():
            rows, values = ready.pop()
            table.write(rows, values)
            return lambda: np.array_equal(table.read(rows), values)

        return call

    def check(name, has_landed):
        assert has_landed(), name

    seconds = race({name: updater(table) for name, table in tables.items()}, calls=30, check=check)
    report("Update 1,000 rows", seconds, {REDIS: 1.5})


def slowest_update(tables, folder):
    """700 updates of 1,000 rows are more than lie between two bases."""
    seconds = {name: [] for name in tables}
    for seed in range(3):
        bases = set(folder.glob("*.h5"))
        for name, table in tables.items():
            laps = []
            for update in updates(seed, 700, 1000):
                start = time.perf_counter()
                table.write(*update)
                laps.append(time.perf_counter() - start)
            seconds[name].append(max(laps))
            time.sleep(3)  # What either does in the background must not hit the other.
        assert set(folder.glob("*.h5")) - bases, "no base was rewritten"
    report("The slowest of 700 such, across a base rewrite", seconds, {REDIS: 1})


def gathers(tables):
    """Each gather is of other rows, and every tenth follows an update."""
    seconds = {name: [] for name in tables}
    for seed in range(9):
        for name, table in tables.items():
            laps = []
            for number, (rows, values) in enumerate(updates(100 + seed, 200, 1000)):
                if is_written := number % 10 == 0:
                    table.write(rows, values)
                start = time.perf_counter()
                found = table.read(rows)
                laps.append(time.perf_counter() - start)
                assert not is_written or np.array_equal(found, values), name
            seconds[name].append(median(laps))
    report("Gather 1,000 rows while the table takes updates", seconds, {REDIS: 1.5})


def main():
    if not shutil.which("redis-server"):
        sys.exit("expected redis-server on PATH; install Redis")
    harness.versions("redis", "hiredis")
    with ExitStack() as stack:
        folder = stack.enter_context(harness.scratch())
        ours = stack.enter_context(harness.serve(folder / "store"))
        durable = "--appendonly", "yes", "--appendfsync", "always", "--save", "", "--dir", folder
        theirs = stack.enter_context(
            harness.listening("redis-server", "--bind", "127.0.0.1", "--port", "{port}", *durable)
        )
        servers = {"varhouse": (Ours, ours.url), REDIS: (Redis, theirs.url)}
        tables = {name: kind(url) for name, (kind, url) in servers.items()}
        first = random_floats(0, ROWS, WIDTH)
        tables["varhouse"].model.add_version({"table": first})
        for rows in np.array_split(np.arange(ROWS), 64):
            tables[REDIS].write(rows, first[rows])
        time.sleep(5)  # Redis compacts its log.

        large_updates(tables)
        gathers(tables)
        slowest_update(tables, folder / "store" / "values")
        commit_rate(servers, 1, COMMITS // 4)
        commit_rate(servers, WRITERS, COMMITS)


if __name__ == "__main__":
    main()
