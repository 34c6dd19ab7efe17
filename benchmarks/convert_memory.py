"""Peak memory of converting a checkpoint to safetensors with `varhouse export`.

Usage: python benchmarks/convert_memory.py [--gigabytes 2] [--tensors 8] [--folder DIR]
       [--transpose]

TensorFlow writes the checkpoint and safetensors reads the result, each in a process of its own.
Exits with status 1 unless the peak is below the largest tensor plus 100 MB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAKE = """
import sys, numpy as np
folder, count, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
make = lambda seed: np.random.default_rng(seed).random((rows, 1000), np.float32)
names = [f"layer{seed}/kernel" for seed in range(count)]
"""
WRITE = """
import tensorflow as tf
tensors = [tf.constant(make(seed)) for seed in range(count)]
tf.raw_ops.SaveV2(
    prefix=f"{folder}/in", tensor_names=names, shape_and_slices=[""] * count, tensors=tensors
)
"""
VERIFY = """
from safetensors import safe_open
if "--transpose" in sys.argv:
    make = lambda seed, make=make: make(seed).T
with safe_open(f"{folder}/out.safetensors", "numpy") as file:
    assert sorted(file.keys()) == sorted(names)
    assert all(np.array_equal(file.get_tensor(name), make(seed)) for seed, name in enumerate(names))
"""


def measure(*command):
    """Run a command, and give its peak resident bytes and its seconds."""
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--tensors", type=int, default=8)
    parser.add_argument("--folder", help="where to put the files, which take twice the size")
    parser.add_argument("--transpose", action="store_true", help="also transpose each tensor")
    options = parser.parse_args()
    rows = int(options.gigabytes * 1e9 / options.tensors / 4000)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        arguments = [folder, str(options.tensors), str(rows)]
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        subprocess.run([sys.executable, "-c", MAKE + WRITE, *arguments], check=True, env=quiet)
        varhouse = str(Path(sys.executable).with_name("varhouse"))
        edits = ["--transpose", "*=1,0"] if options.transpose else []
        out = f"{folder}/out.safetensors"
        peak, seconds = measure(varhouse, "export", f"{folder}/in", out, *edits)
        subprocess.run([sys.executable, "-c", MAKE + VERIFY, *arguments, *edits], check=True)
    largest = rows * 4000
    print(f"largest tensor {largest / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, {seconds:.1f} s")
    sys.exit(peak >= largest + 100e6)


if __name__ == "__main__":
    main()
