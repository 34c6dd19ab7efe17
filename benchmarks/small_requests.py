"""Small requests beside the first release. Each release has its own server and its own client.

A client runs in a process of its own, since one process cannot import both releases. Two starts of
one server differ by a few percent, so the rounds are spread over several starts.
"""

import json
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial

import harness
import numpy as np
from harness import race, random_floats, report

import varhouse.client

STARTS, ROUNDS, CALLS = 3, 33, 50
ROWS, WIDTH, ITEMS = 1 << 18, 64, np.array([3, 17, 42, 999])
FIRST, UPGRADED = "the first release", "its client, on today's server"
TITLES = {
    "read": "Read 1 KiB",
    "gather": "Gather 1,000 rows of an updated table",
    "predict": "Predict on a small model",
    "assign": "Assign 1 KiB durably",
    "update": "Update 10 rows durably",
}


def requests_to(url, scores):
    """For each work, a request, and a check of what it returns."""
    client, random = varhouse.client.Client(url), np.random.default_rng(0)
    model, recommender = client.model("m"), client.model("recommender")
    small, table = random_floats(1, 256), random_floats(2, ROWS, WIDTH)
    model.add_version({"small": small, "table": table, "assigned": small, "updated": table})
    for part in np.array_split(np.arange(0, ROWS, 16), 8):
        table[part] *= -1
        model.assign("table", table[part], indices=part)
    rows = random.integers(ROWS, size=1000)

    def assign():
        value = random.random(256, np.float32)
        model.assign("assigned", value)
        return value

    def update():
        at = random.integers(ROWS - 10) + np.arange(10)
        value = random.random((10, WIDTH), np.float32)
        model.assign("updated", value, indices=at)
        return at, value

    def is_updated(sent):
        at, value = sent
        return np.array_equal(model.read("updated", indices=at), value)

    return {
        "read": (lambda: model.read("small"), partial(np.array_equal, small)),
        "gather": (lambda: model.read("table", indices=rows), partial(np.array_equal, table[rows])),
        "predict": (
            lambda: recommender.predict({"item": ITEMS})["score"],
            partial(np.array_equal, np.float32(scores)),
        ),
        "assign": (assign, lambda sent: np.array_equal(model.read("assigned"), sent)),
        "update": (update, is_updated),
    }


def be_client(url, scores):
    """Take lines with the name of a work, or `check` for its last result. Answer each."""
    requests = requests_to(url, json.loads(scores))
    print(varhouse.client.__file__, flush=True)
    for line in sys.stdin:
        if line != "check\n":
            request, is_right = requests[line.strip()]
            for _ in range(CALLS):
                result = request()
            print("done", flush=True)
        else:
            print(is_right(result), flush=True)


@contextmanager
def client_of(server, env, scores):
    """Yields a function that sends a line to a client's process, and returns its answer."""
    command = sys.executable, __file__, server.url, json.dumps(scores)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        imported = process.stdout.readline().strip()
        is_todays = imported == varhouse.client.__file__
        assert is_todays == (env is None), imported

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield ask


def one_start(folder, scores):
    """By work, each contender's seconds in each round."""
    first, model = harness.first_release(folder), f"recommender={harness.RECOMMENDER}"
    environments = {"varhouse": (None, None), FIRST: (first, first), UPGRADED: (None, first)}
    with ExitStack() as stack:
        clients = {}
        for name, (of_server, of_client) in environments.items():
            server = stack.enter_context(harness.serve(folder / name, model, env=of_server))
            clients[name] = stack.enter_context(client_of(server, of_client, scores))

        def check(name, _):
            assert clients[name]("check") == "True", name

        def seconds(work):
            contenders = {name: partial(ask, work) for name, ask in clients.items()}
            return race(contenders, rounds=ROUNDS, check=check)

        return {work: seconds(work) for work in TITLES}


def main():
    import tensorflow as tf

    harness.versions("tensorflow", "fastapi")
    loaded = tf.saved_model.load(harness.RECOMMENDER)
    scores = loaded.serve(ITEMS)["score"].numpy().tolist()
    rounds = {work: defaultdict(list) for work in TITLES}
    for _ in range(STARTS):
        with harness.scratch() as folder:
            for work, seconds in one_start(folder, scores).items():
                for name, taken in seconds.items():
                    rounds[work][name] += [each / CALLS for each in taken]
    for work, title in TITLES.items():
        report(title, rounds[work], {FIRST: 1})


if __name__ == "__main__":
    if sys.argv[1:]:
        be_client(*sys.argv[1:])
    else:
        main()
