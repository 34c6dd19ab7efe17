"""Compile the project's .proto files. Run as a script, it writes each one's descriptor set."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROTOS = ("loader/tensorflow/tensorflow.proto", "predict/serving.proto", "app/grpc/services.proto")


def compile_proto(proto, out):
    """Write the descriptor set of `proto` and of all that it imports."""
    flags = ["-I.", "--include_imports", f"--descriptor_set_out={out}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, proto], cwd=ROOT, check=True)


if __name__ == "__main__":
    for name in PROTOS:
        compile_proto(name, (ROOT / name).with_suffix(".binpb"))
