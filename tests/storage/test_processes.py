"""Real processes that race, clean up beside each other, and are killed."""

import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def store(place):
    """`toggle` flips between two large values, so its files are forever dropped and reused."""
    store, zeros = place.open(keep_revisions=1, keep_seconds=0), np.zeros((400, 64), np.int32)
    values = {"count": np.int32(0), "rows": zeros, "toggle": zeros + 5, "one": np.int32(1)}
    store.model("m").add_version(values)
    return store


@contextmanager
def writers(place, number, commits):
    with ExitStack() as stack:
        processes = []
        for _ in range(number):
            arguments = [place.path(), json.dumps(place.options), str(commits)]
            command = [sys.executable, Path(__file__).with_name("writer.py"), *arguments]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield processes


def check(place):
    """The number of commits, after checking that each is there whole."""
    with place.open() as store:
        newest = store.model("m").snapshot()
        commits = newest.revision - 1
        assert {int(newest["count"]), *newest["rows"][[0, 399]].flat} == {commits}
        assert set(newest["toggle"].flat) == {-4 if commits % 2 else 5}
        assert store.verify() == []
    return commits


def test_racing_writers_lose_no_commit(place, store):
    with writers(place, 3, commits=30) as processes:
        for process in processes:
            print(file=process.stdin, flush=True)
        output = [(process.stdout.read(), process.stderr.read()) for process in processes]

    assert [errors for _, errors in output] == [""] * 3
    assert sorted(int(line) for text, _ in output for line in text.split()) == list(range(2, 92))
    assert check(place) == 90


def test_killing_writers_loses_no_acknowledged_commit(place, store):
    pauses, acknowledged = random.Random(0), []
    with writers(place, 6, commits=10**6) as processes:
        print(file=processes[0].stdin, flush=True)
        for victim, successor in zip(processes, [*processes[1:], None], strict=True):
            if successor:
                print(file=successor.stdin, flush=True)
            acknowledged.append(int(victim.stdout.readline()))
            time.sleep(pauses.uniform(0, 0.15))
            victim.kill()
            acknowledged += map(int, victim.stdout.read().split())
            assert victim.stderr.read() == ""

    assert len(set(acknowledged)) == len(acknowledged)
    assert max(acknowledged) - 1 <= check(place) <= len(acknowledged) + len(processes)
    store.gc()
    assert len(place.files()) == 2
    if not place.shared:
        assert len(list((place.folder / "tmp").iterdir())) == 1  # This process's.
