"""Real models, against what TensorFlow, h5py and safetensors read from them."""

import base64
import hashlib
import json

import numpy as np
import pytest
from support import corpus_case, corpus_names

from varhouse import loader
from varhouse.tensor import diff


def describe(source, key):
    array = source[key]
    if array.dtype == object:
        data = b"".join(len(item).to_bytes(8, "little") + item for item in array.flat)
    else:
        data = array.tobytes()
    dtype = source.variables[key].dtype.name
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


def specs(found):
    return {
        alias: {
            "dtype": spec.dtype and spec.dtype.name,
            "shape": None if spec.shape is None else [-1 if n is None else n for n in spec.shape],
        }
        for alias, spec in found.items()
    }


def decode(value):
    if isinstance(value, list):
        return [decode(item) for item in value]
    if isinstance(value, dict):
        return base64.b64decode(value["b64"])
    return value.encode() if isinstance(value, str) else value


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("case", corpus_names())
def test_every_tensor_matches_bit_for_bit(case, mmap):
    path, expected = corpus_case(case)
    signatures = json.loads(json.dumps(expected.get("signatures", {})).replace('_ref"', '"'))
    with loader.open(path, mmap=mmap) as source:
        keys = [key for info in source.variables.values() for key in info.keys]
        assert sorted(keys) == sorted(expected["tensors"])
        assert {key: describe(source, key) for key in keys} == expected["tensors"]
        assert source.format == expected["format"]
        assert {
            name: {"method": s.method, "inputs": specs(s.inputs), "outputs": specs(s.outputs)}
            for name, s in source.signatures.items()
        } == signatures


@pytest.mark.slow
@pytest.mark.parametrize("case", corpus_names())
def test_names_roles_and_values_survive_every_export(case, tmp_path):
    with loader.open(corpus_case(case)[0], mmap=False) as source:
        has_strings = any(info.dtype.kind == "string" for info in source.variables.values())
        for suffix in ["", ".tar", ".ckpt", ".h5"] + [".npz", ".safetensors"] * (not has_strings):
            loader.save(source, tmp_path / f"out{suffix}")
            with loader.open(tmp_path / f"out{suffix}") as copy:
                assert not diff(source, copy)
                before, after = (
                    {n: (i.role, i.read_only, i.quantization) for n, i in side.variables.items()}
                    for side in (source, copy)
                )
                assert after == before


@pytest.mark.parametrize("case", corpus_names(lambda expected: expected.get("predict")))
def test_an_unedited_export_gives_the_same_answers(case, tmp_path, run_graph):
    path, expected = corpus_case(case)
    with loader.open(path) as source:
        loader.save(source, tmp_path / "out")
    for call in expected["predict"]:
        inputs = {alias: decode(value) for alias, value in call["inputs"].items()}
        outputs = run_graph(tmp_path / "out", inputs, call["signature"], source.tags)
        assert outputs.keys() == call["outputs"].keys()
        for alias, value in outputs.items():
            if np.asarray(value).dtype.kind == "f":
                np.testing.assert_allclose(value, call["outputs"][alias], rtol=1e-4, atol=1e-6)
            else:
                assert np.asarray(value).tolist() == decode(call["outputs"][alias])


def test_an_edit_reaches_both_keys_of_a_doubled_weight(tf, tmp_path, run_graph):
    path, _ = corpus_case("esp32-keras3-export")
    with loader.open(path) as source:
        assert [len(info.keys) for info in source.variables.values()] == [2] * 8
        [(alias, spec)] = source.signatures["serving_default"].inputs.items()
        kernel = np.zeros_like(source["sequential/dense_1/kernel"])
        bias = np.array([2], np.float32)
        edits = {"sequential/dense_1/kernel": kernel, "sequential/dense_1/bias": bias}
        loader.save(source, tmp_path / "out", set=edits)
        keys = source.variables["sequential/dense_1/bias"].keys

    inputs = {alias: np.ones((1, *spec.shape[1:]), np.float32)}
    [from_graph] = run_graph(tmp_path / "out", inputs).values()
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    [from_objects] = loaded.signatures["serving_default"](**inputs).values()
    for found in (from_graph, from_objects):
        np.testing.assert_allclose(found[0], 1 / (1 + np.exp(-bias)), rtol=1e-5)
    reader = tf.train.load_checkpoint(str(tmp_path / "out/variables/variables"))
    assert [reader.get_tensor(key).tolist() for key in keys] == [bias.tolist()] * 2


def test_a_graph_that_reads_only_v1_checkpoints_gets_one(tf, tmp_path):
    with loader.open(corpus_case("tf-half-plus-two-v1-variables")[0]) as source:
        loader.save(source, tmp_path / "out", set={"a": 7})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        assert session.run(["a:0", "b:0"]) == [7, 2]


@pytest.mark.parametrize(
    ("case", "roles"),
    [
        ("tfnet-lstm", {"dense/bias": "weight", "Adam/m/dense/bias": "optimizer"}),
        (
            "tfx-taxi-keras",
            {"Adam/dense/bias/m": "optimizer", "keras_api/metrics/0/count": "other"},
        ),
        ("tfx-taxi-checkpoints", {"training/Adagrad/decay": "optimizer", "global_step": "other"}),
        ("t2t-transformer", {"training/beta1_power": "optimizer"}),
        ("mlperf-wakeword", {"dense/bias": "weight", "iteration": "optimizer"}),
        ("customer-analytics-keras", {"dense_2/bias": "weight", "optimizer/vars/0": "optimizer"}),
        ("retvec-emotions", {"batch_normalization_14/gamma": "weight"}),
        ("ranking-bert-lite", {"word_embeddings/embeddings": "weight", "save_counter": "other"}),
    ],
)
def test_variables_have_their_authors_names_and_roles(case, roles):
    with loader.open(corpus_case(case)[0]) as source:
        assert roles.items() <= {name: info.role for name, info in source.variables.items()}.items()


@pytest.mark.parametrize(
    "case", ["cppflow-mnist-float64", "dl4j-absolute-state-path", "serving-session-bundle",
             "deepq-karpathy-v1", "sonnet-mean-sharded", "serving-half-plus-two"]
)  # fmt: skip
def test_every_path_into_a_model_opens_it(case):
    path, expected = corpus_case(case)
    folder = path if path.name == "model" else path.parent
    for entry in (folder, *folder.rglob("*")):
        with loader.open(entry) as source:
            assert source.format == expected["format"], entry
            assert {key: describe(source, key) for key in expected["tensors"]} == expected[
                "tensors"
            ]
