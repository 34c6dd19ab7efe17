"""tf.js models."""

import json

import numpy as np
import pytest
from support.porting import TFJS_WEIGHTS, randomised, tfjs_model

from varhouse import loader
from varhouse.tensor import DataLossError, InvalidArgumentError, diff

# What tf.io.decodeWeights of tf.js 4.22 makes of TFJS_WEIGHTS.
DECODED = {
    "plain": [[1.5, -2]],
    "words": [b"hi", b""],
    "byte": [-0.30000001192092896, -0.20000000298023224, 25.200000762939453],
    "rounded": [-1, 0],
    "half": 0.0999755859375,
    "flags": [True, False],
    "turn": [1 + 2j],
}


def test_a_graph_model_decodes_as_in_tfjs(tmp_path):
    path = tfjs_model(tmp_path, TFJS_WEIGHTS, format="graph-model", modelTopology={"node": []})
    for way_in in (path, tmp_path):
        with loader.open(way_in) as source:
            assert source.format == "tfjs"
            assert {name: value.tolist() for name, value in source.items()} == DECODED


def test_a_layers_model_pairs_with_its_keras_file_and_ports(keras, tmp_path):
    layers = [keras.layers.Dense(3, name="fc"), keras.layers.LSTM(3)]
    model = randomised(keras.Sequential([keras.Input((2, 3)), *layers]))
    model.save(tmp_path / "m.keras")
    weights = [
        ({"name": w.path, "dtype": "float32", "shape": tuple(w.shape)}, w.numpy().tobytes())
        for w in model.weights
    ]
    topology = {"model_config": json.loads(model.to_json())}
    path = tfjs_model(tmp_path / "js", weights, 100, modelTopology=topology)
    with loader.open(path) as source, loader.open(tmp_path / "m.keras") as original:
        assert not diff(source, original)
        done = loader.save(source, tmp_path / "out.npz", layout="pytorch")
    assert list(done.modules.values()) == ["Linear(3, 3)", "LSTM(3, 3, batch_first=True)"]
    assert (np.load(tmp_path / "out.npz")["fc.weight"] == model.get_weights()[0].T).all()


def test_a_short_missing_or_outside_shard_is_refused(tmp_path):
    path = tfjs_model(tmp_path, TFJS_WEIGHTS[:1])
    (tmp_path / "shard0.bin").write_bytes(b"short")
    with pytest.raises(DataLossError, match="expected 8 bytes, found 6"):
        loader.open(path)
    (tmp_path / "shard0.bin").unlink()
    with pytest.raises(DataLossError, match=r"shard0\.bin is missing"):
        loader.open(path)
    path.write_text(path.read_text().replace("shard0", "../shard0"))
    with pytest.raises(InvalidArgumentError, match="own folder"):
        loader.open(path)
