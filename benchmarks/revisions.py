"""What it costs to predict with other weights: on branches, on labels, and from a large table.

Usage: python benchmarks/revisions.py [labels] [branches] [table] [capped]

`capped` needs 11 GB of disk. It limits the server's private memory by RLIMIT_DATA.
"""

import random
import resource
from dataclasses import replace
from functools import partial
from statistics import median

import harness
import numpy as np
from harness import MIB, memory, race, report
from large_table import WIDTH, Numbered
from predictions import ITEMS, load

from varhouse import loader
from varhouse.client import Client
from varhouse.storage import Store
from varhouse.tensor.variables import Variables

BRANCHES, LABELS, UPDATED_ROWS, REQUESTS = 1000, 10, 10_000, 2000


def branches(server, client):
    model = client.model("m")
    main = model.predict({"item": ITEMS})["score"]
    head = model.read("head/kernel")
    model.branch("warm").assign("head/kernel", head * 2)
    load(server.port, 16, REQUESTS, ["m", "m/labels/warm"])
    before = memory("RssAnon", server.pid)
    for number in range(BRANCHES):
        model.branch(f"t{number}").assign("head/kernel", head * (number + 2))
    tenants = [f"m/labels/t{number}" for number in range(BRANCHES)]
    random.Random(0).shuffle(tenants)

    def check(name, result):
        assert np.array_equal(result[1], main) == (name == "main line"), name

    contenders = {
        f"{BRANCHES:,} branches": lambda: load(server.port, 16, REQUESTS, tenants),
        "main line": lambda: load(server.port, 16, REQUESTS),
    }
    seconds = race(contenders, rounds=7, check=check)
    work = "Predict on branches with their own heads, 16 clients"
    report(work, seconds, {"main line": 0.8}, show=lambda took: f"{REQUESTS / took:.0f}/s")
    each = (memory("RssAnon", server.pid) - before) / BRANCHES - head.nbytes
    verdict = "met" if each < 100_000 else "MISSED"
    print(f"  each takes {each / 1000:.1f} KB beyond its values  target under 100 KB: {verdict}")


def label_moves(server, client):
    model = client.model("m")
    seconds = {"the usual prediction": [], "the first after a move": []}
    for number in range(50):
        model.set_label("stable", revision=model.add("head/bias", 1))
        latencies, _ = load(server.port, 1, 20, ["m/labels/stable"])
        if number:
            seconds["the first after a move"].append(latencies[0])
            seconds["the usual prediction"].append(median(latencies[1:]))
    report("Predict on a label that has just moved", seconds, limits={"the first after a move": 5})


class Lengthened(Numbered):
    """A SavedModel whose table has one row, with a table of `rows` that is made as it is read."""

    def __init__(self, model, rows):
        self._variables = Variables([replace(model.variables["table"], shape=(rows, WIDTH))])
        self._model, self.format, self.tags = model, model.format, model.tags

    @property
    def signatures(self):
        return self._model.signatures

    @property
    def attachments(self):
        return self._model.attachments


def store_table_model(folder, rows):
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.Variable(tf.zeros([1, WIDTH], tf.int32), shape=[None, WIDTH], name="table")
    module.serve = tf.function(
        lambda item: {"score": tf.reduce_max(tf.gather(module.table, item), 1)},
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    tf.saved_model.save(module, folder / "one_row", module.serve)
    with loader.open(folder / "one_row") as model, Store.open(folder / "store") as store:
        store.model("m").add_version(Lengthened(model, rows))


def large_table(folder, gigabytes, updates, cap=None):
    """Each update has one hot row. Those to the table of 1 GB give it two new bases."""
    rows, generator = int(gigabytes * 1e9) // (4 * WIDTH), np.random.default_rng(0)
    store_table_model(folder, rows)
    capped = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap)) if cap else None
    with (
        harness.serve(folder / "store", preexec_fn=capped) as server,
        Client(server.url) as client,
    ):
        model, asked = client.model("m"), generator.integers(rows, size=1000)
        expected, pinned = asked.copy(), {}
        assert np.array_equal(model.predict({"item": asked})["score"], expected)
        own = peak = memory("RssAnon", server.pid)
        for step in range(1, updates + 1):
            changed = np.union1d(generator.integers(rows, size=UPDATED_ROWS), asked[[0, step]])
            revision = model.add("table", 1, indices=changed)
            expected = expected + np.isin(asked, changed)
            if step % (updates // LABELS) == 1:
                model.set_label(f"l{step}", revision=revision)
                pinned[f"l{step}"] = expected
            for label, scores in ({None: expected} | (pinned if step % 10 == 0 else {})).items():
                found = client.model("m", label=label).predict({"item": asked})["score"]
                assert np.array_equal(found, scores), label
            peak = max(peak, memory("RssAnon", server.pid))
    share = (peak - own) / (rows * WIDTH * 4)
    print(f"\nA {gigabytes:g} GB table predicts, with {len(pinned)} pinned labels,", end=" ")
    print(f"under {updates} updates of {UPDATED_ROWS:,} rows")
    if cap:
        print(f"  with private memory capped at {cap / 1e9:g} GB")
    print(f"  private memory {own / MIB:.0f} MiB at first, and at most {peak / MIB:.0f} MiB")
    verdict = "met" if share < 0.25 else "MISSED"
    print(f"  it grew by {share:.1%} of the table  target under 25%: {verdict}")


def on_recommender(measure, folder):
    with (
        harness.serve(folder / "store", f"m={harness.RECOMMENDER}") as server,
        Client(server.url) as client,
    ):
        measure(server, client)


if __name__ == "__main__":
    harness.versions("tensorflow")
    harness.run_parts(
        labels=partial(on_recommender, label_moves),
        branches=partial(on_recommender, branches),
        table=partial(large_table, gigabytes=1, updates=500),
        capped=partial(large_table, gigabytes=10, updates=200, cap=2 * 10**9),
    )
