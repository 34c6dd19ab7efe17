"""What listing and reading a model of 1 GiB in a bucket fetch and take. Needs `minio` on PATH."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import harness
import numpy as np
from harness import MIB, VARHOUSE, race, random_floats, report
from obstore.exceptions import BaseError
from obstore.store import S3Store

from varhouse import loader

KEYS = {"access_key_id": "benchkey", "secret_access_key": "benchsecret", "region": "us-east-1"}


def minio(folder):
    (folder / "data" / "models").mkdir(parents=True)
    env = {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    env |= {"MINIO_ROOT_USER": "benchkey", "MINIO_ROOT_PASSWORD": "benchsecret"}
    env |= {"HOME": str(folder), "PATH": os.environ["PATH"]}
    flags = "--address", "127.0.0.1:{port}", "--certs-dir", "certs"
    return harness.listening("minio", "server", "data", *flags, cwd=folder, env=env)


def wait_for(store):
    deadline = time.monotonic() + 60
    while True:
        try:
            return store.list().collect()
        except BaseError:
            if time.monotonic() > deadline:
                raise


def written(server):
    """All that the server has written, headers and its own files included."""
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{server.pid}/io").read_text())[1])


def measure(server, store, folder, name, tensors, *, reads):
    path = loader.save(tensors, folder / name).path
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    keys = {str(file.relative_to(folder)): file for file in files}
    for key, file in keys.items():
        store.put(key, file)
    size, url = sum(file.stat().st_size for file in files), f"s3://models/{name}"

    before = written(server)
    listing = subprocess.run([VARHOUSE, "ls", url], capture_output=True, text=True, check=True)
    assert "table" in listing.stdout
    sent = written(server) - before
    print(f"\nls of {name} fetched at most {sent:,} of {size:,} bytes: {sent / size:.3%}", end="")
    print(f"  target 1%: {'met' if sent < size / 100 else 'MISSED'}", flush=True)

    def read():
        with loader.open(url) as source:
            return dict(source)

    def check(contender, found):
        if contender == "varhouse":
            assert all(np.array_equal(found[key], value) for key, value in tensors.items())

    def download():
        return [store.get(key).bytes() for key in keys]

    contenders = {"varhouse": read, "a plain download, unverified": download}
    if reads:
        report(f"Read all of {name}", race(contenders, rounds=3, check=check))
    store.delete(list(keys))
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def main():
    harness.versions("numpy", "obstore")
    tensors = {"table": random_floats(0, 512 * MIB // 256, 64)}
    tensors |= {f"layer_{i}/kernel": random_floats(i, 512, 1024) for i in range(256)}
    tensors |= {f"layer_{i}/bias": random_floats(i, 1024) for i in range(256)}
    with harness.scratch() as folder, minio(folder) as server:
        options = KEYS | {"endpoint": server.url}
        os.environ.update({f"AWS_{name.upper()}": value for name, value in options.items()})
        os.environ["AWS_ENDPOINT_URL"] = server.url
        os.environ.pop("AWS_SESSION_TOKEN", None)
        store = S3Store("models", client_options={"allow_http": True, "timeout": "10m"})
        wait_for(store)
        for name in ("checkpoint", "model.safetensors", "model.h5"):
            measure(server, store, folder, name, tensors, reads=name == "checkpoint")


if __name__ == "__main__":
    if shutil.which("minio"):
        main()
    else:
        print("The bucket benchmark is left out: install conda-forge's minio-server.")
