"""What it costs to predict with other weights: on branches, on labels, and from a large table.

An argument sets the table's size in GB, and a second a cap on the server's private memory.
"""

import random
import resource
import sys
import time
from statistics import median

import harness
import numpy as np
from harness import MIB, memory, race, report
from predictions import ITEMS, load

from varhouse import loader
from varhouse.client import Client
from varhouse.storage import Store

BRANCHES, LABELS, WIDTH = 1000, 10, 64


def branches(server, client):
    model = client.model("m")
    main = model.predict({"item": ITEMS})["score"]
    head = model.read("head/kernel")
    model.branch("warm").assign("head/kernel", head * 2)
    load(server.port, 16, 4000, ["m", "m/labels/warm"])
    before = memory("RssAnon", server.pid)
    for number in range(BRANCHES):
        model.branch(f"t{number}").assign("head/kernel", head * (number + 2))
    tenants = [f"m/labels/t{number}" for number in range(BRANCHES)]
    random.Random(0).shuffle(tenants)

    def check(name, result):
        assert np.array_equal(result[1], main) == (name == "main line"), name

    contenders = {
        f"{BRANCHES:,} branches": lambda: load(server.port, 16, 4000, tenants),
        "main line": lambda: load(server.port, 16, 4000),
    }
    seconds = race(contenders, rounds=7, check=check)
    work = "Predict on branches with their own heads, 16 clients"
    report(work, seconds, {"main line": 0.8}, show=lambda took: f"{4000 / took:.0f}/s")
    each = (memory("RssAnon", server.pid) - before) / BRANCHES - head.nbytes
    print(f"  private memory for each, beyond its values: {each / 1000:.1f} KB (aim: under 100)")


def label_moves(server, client):
    model = client.model("m")
    seconds = {"the usual prediction": [], "the first after a move": []}
    for number in range(50):
        model.set_label("stable", revision=model.add("head/bias", 1))
        latencies, _ = load(server.port, 1, 20, ["m/labels/stable"])
        if number:
            seconds["the first after a move"].append(latencies[0])
            seconds["the usual prediction"].append(median(latencies[1:]))
    report("Predict on a label that has just moved (aim: within 5x)", seconds)


def save_table_model(folder, rows):
    """The model is built with one row, and gets its table from a mapped file."""
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.Variable(tf.zeros([1, WIDTH]), shape=[None, WIDTH], name="table")
    module.serve = tf.function(
        lambda item: {"score": tf.reduce_max(tf.gather(module.table, item), 1)},
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    tf.saved_model.save(module, folder / "one_row", module.serve)
    table = np.lib.format.open_memmap(folder / "table.npy", "w+", np.float32, (rows, WIDTH))
    with loader.open(folder / "one_row") as source:
        loader.save(source, folder / "large", set={"table": table})
    with Store.open(folder / "large_store") as store:
        store.model("m").add_version(folder / "large")


def large_table(folder, gigabytes, cap):
    rows = int(gigabytes * 1e9) // (4 * WIDTH)
    save_table_model(folder, rows)
    with (
        harness.serve(folder / "large_store", f"small={harness.RECOMMENDER}") as server,
        Client(server.url) as client,
    ):
        if cap:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)
        with harness.serve(folder / "bare", f"small={harness.RECOMMENDER}") as bare:
            Client(bare.url).model("small").predict({"item": ITEMS})
            own = memory("RssAnon", bare.pid)
        model, generator, peak = client.model("m"), np.random.default_rng(0), 0
        pinned = {}
        start = time.perf_counter()
        for step in range(1, 201):
            changed = np.union1d(generator.integers(rows, size=1000), [0])
            revision = model.assign("table", step, indices=changed)
            assert (model.predict({"item": changed})["score"] == step).all()
            if step % (200 // LABELS) == 0:
                pinned[f"l{step}"] = step
                model.set_label(f"l{step}", revision=revision)
            for label, value in pinned.items():
                assert client.model("m", label=label).predict({"item": [0]})["score"] == value
            peak = max(peak, memory("RssAnon", server.pid))
        took = time.perf_counter() - start
    share = (peak - own) / (rows * WIDTH * 4)
    print(
        f"\nA {gigabytes:g} GB table under 200 updates, with {LABELS} pinned labels ({took:.0f} s)"
    )
    print(f"  private memory {peak / MIB:.0f} MiB, and {own / MIB:.0f} MiB without the table")
    print(f"  that is {share:.1%} of the table (aim: under 25%)")


def main():
    gigabytes, cap = (*map(float, sys.argv[1:]), None, None)[:2]
    harness.versions("tensorflow")
    with harness.scratch() as folder:
        if not gigabytes:
            with (
                harness.serve(folder / "store", f"m={harness.RECOMMENDER}") as server,
                Client(server.url) as client,
            ):
                label_moves(server, client)
                branches(server, client)
        large_table(folder, gigabytes or 1, cap)


if __name__ == "__main__":
    main()
