"""Graphs whose ops come from a library, which is compiled here."""

import os
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from support import graphs, program
from support.servers import Server

from varhouse.predict.door import load_ops
from varhouse.tensor import InvalidArgumentError


def compile_library(folder):
    """It links to an empty stand-in for TensorFlow's library, since the real one takes 15 s."""
    build = [program("g++", "install g++"), "-shared", "-fPIC", "-Wl,--no-as-needed"]
    name = tf.sysconfig.get_link_flags()[-1].removeprefix("-l:")
    source, stand_in = Path(__file__).with_name("negate_op.cc"), folder / "stand-in.so"
    subprocess.run([*build, f"-Wl,-soname,{name}", "-xc++", os.devnull, "-o", stand_in], check=True)
    flags = tf.sysconfig.get_compile_flags()
    subprocess.run([*build, *flags, source, stand_in, "-o", folder / "negate.so"], check=True)
    return folder / "negate.so"


def test_a_library_and_a_module_are_loaded_before_any_model(tmp_path):
    library = compile_library(tmp_path)
    ops, factor = tf.load_op_library(str(library)), tf.Variable(2.0, name="factor")
    signature = lambda x: ops.test_negate(x * factor), tf.TensorSpec([None])
    graphs.save(tmp_path / "m", {"factor": factor}, serving_default=signature)
    (tmp_path / "more_ops.py").write_text("print('more_ops was imported', flush=True)")

    def predict():
        answer = server.request("POST", "/v1/models/m:predict", json={"instances": [1, 2]})
        return answer.json()

    flags = "--load-ops", library, "--load-ops", "more_ops"
    env = {"PYTHONPATH": str(tmp_path)}
    with Server(tmp_path / "store", tmp_path / "m", *flags, env=env, predict=True) as server:
        assert predict() == {"predictions": [-2, -4]}
        server.request("PUT", "/v1/models/m/variables/factor", json={"value": 3})
        assert predict() == {"predictions": [-3, -6]}
        assert "more_ops was imported" in server.log


@pytest.mark.parametrize("name", ["absent_module", "absent.so", __file__, "tensorflow-text"])
def test_what_is_no_library_is_refused_by_name(name):
    with pytest.raises(InvalidArgumentError, match=f"cannot load ops from '{name}'"):
        load_ops([name])
