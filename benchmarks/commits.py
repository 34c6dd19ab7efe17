"""Durable row updates beside TensorStore and Icechunk."""

import os
from statistics import median

import harness
import numpy as np
from harness import race, random_floats, report

from varhouse.client import Client

ROWS, WIDTH, CHANGED = 1 << 20, 64, 1000


class Updater:
    """Gives one contender the same series of updates as the others, and knows the outcome."""

    def __init__(self, write, read):
        self._write, self._read, random = write, read, np.random.default_rng(0)
        self._updates = (
            (np.sort(random.choice(ROWS, CHANGED, replace=False)), random_floats(n, CHANGED, WIDTH))
            for n in range(1 << 20)
        )
        self._ready = [next(self._updates) for _ in range(100)]

    def __call__(self):
        rows, values = self._ready.pop()
        self._write(rows, values)
        return lambda: np.array_equal(self._read(rows), values)


def check(name, landed):
    assert name.startswith("floor") or landed(), name


def tensorstore(folder, table, chunk):
    """Zarr on OCDBT, uncompressed. It is atomic, and syncs far less than a file a chunk would."""
    import tensorstore as ts

    kvstore = {"driver": "ocdbt", "base": f"file://{folder}/ts-{chunk}"}
    array = ts.open(
        {"driver": "zarr3", "kvstore": kvstore},
        create=True,
        dtype=table.dtype,
        shape=table.shape,
        chunk_layout=ts.ChunkLayout(chunk_shape=[chunk, WIDTH]),
    ).result()

    def write(rows, values):
        with ts.Transaction(atomic=True) as transaction:
            array.with_transaction(transaction)[rows].write(values).result()

    write(slice(None), table)
    return Updater(write, lambda rows: array[rows].read().result())


def icechunk(folder, table, chunk):
    import icechunk as ic
    import zarr

    ic.set_logs_filter("error")
    repository = ic.Repository.create(ic.local_filesystem_storage(f"{folder}/ic-{chunk}"))
    session = repository.writable_session("main")
    zarr.create_array(session.store, data=table, chunks=(chunk, WIDTH), compressors=None)
    session.commit("import")

    def write(rows, values):
        session = repository.writable_session("main")
        zarr.open_array(session.store).oindex[rows] = values
        session.commit("update")

    def read(rows):
        return zarr.open_array(repository.readonly_session("main").store, mode="r").oindex[rows]

    return Updater(write, read)


def at_its_best(name, make, chunks):
    """The fastest of the chunk sizes, with a name that says which it is."""
    candidates = {f"{name}, {chunk} rows a chunk": make(chunk) for chunk in chunks}
    seconds = race(candidates, rounds=3, check=check)
    best = min(seconds, key=lambda label: median(seconds[label]))
    tried = (harness.duration(median(laps)) for laps in seconds.values())
    print(f"{name} by rows a chunk:", dict(zip(chunks, tried, strict=True)))
    return best, candidates[best]


def row_updates(folder, model):
    table = random_floats(1 << 20, ROWS, WIDTH)
    model.add_version({"table": table})
    ours = Updater(
        lambda rows, values: model.assign("table", values, indices=rows),
        lambda rows: model.read("table", indices=rows),
    )
    ts = at_its_best("TensorStore", lambda n: tensorstore(folder, table, n), (4, 16, 64))
    ic = at_its_best("Icechunk", lambda n: icechunk(folder, table, n), (64, 256))
    os.sync()
    with open(folder / "log", "ab", buffering=0) as log:
        floor = Updater(lambda _, values: (log.write(values), os.fsync(log.fileno())), None)
        contenders = dict([("varhouse", ours), ts, ic, ("floor: a synced append", floor)])
        seconds = race(contenders, calls=7, check=check)
    report("Update 1,000 random rows of a 256 MiB table durably", seconds, {ts[0]: 10})


def main():
    harness.versions("tensorstore", "icechunk", "zarr")
    with (
        harness.scratch() as folder,
        harness.serve(folder / "store") as server,
        Client(server.url) as client,
    ):
        row_updates(folder, client.model("m"))


if __name__ == "__main__":
    main()
