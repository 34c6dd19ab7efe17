"""Damaged files give the right data or one of our errors, and nothing else.

VARHOUSE_FUZZ_ROUNDS makes the run longer.
"""

import gzip
import json
import os
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
from support.porting import TFJS_WEIGHTS, tfjs_model

from varhouse import loader
from varhouse.loader.tensorflow import table
from varhouse.tensor import MismatchError, VarhouseError

pytestmark = pytest.mark.filterwarnings("ignore::varhouse.tensor.VarhouseWarning")

ROUNDS = int(os.getenv("VARHOUSE_FUZZ_ROUNDS", "150"))

# The file to damage, and whether checksums cover everything that it says.
TARGETS = {
    "all.index": True,
    "all.data-00000-of-00001": True,
    "tf1/variables/variables.index": True,
    "tf1/saved_model.pb": False,
    "tf2/variables/variables.index": True,
    "tf2/variables/variables.data-00000-of-00001": True,
    "tf2/saved_model.pb": False,
    "noted/model.ckpt.index": True,
    "noted/checkpoint": True,
    "v1": True,
    "graph.pb": False,
    "graph.pbtxt": False,
    "m.tflite": False,
    "sparse.tflite": False,
    "js/model.json": False,
    "m.safetensors": False,
    "m.npz": False,
    "m.tar": True,
    "m.tar.gz": True,
    "m.zip": True,
}


@pytest.fixture(scope="module")
def originals(tf, every_dtype, samples, tf1_model, tf2_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    shutil.copytree(os.path.dirname(every_dtype), folder, dirs_exist_ok=True)
    shutil.copytree(tf1_model, folder / "tf1")
    shutil.copytree(tf2_model, folder / "tf2")
    with loader.open(tf1_model) as source:
        for name in ("noted", "m.safetensors", "m.npz"):
            loader.save(source, folder / name, format="checkpoint" if name == "noted" else None)
    loader.save(loader.open(folder / "noted"), folder / "m.tar")
    (folder / "m.tar.gz").write_bytes(gzip.compress((folder / "m.tar").read_bytes(), mtime=0))
    shutil.make_archive(folder / "m", "zip", folder / "noted")
    names = ["float32", "float16", "int8", "string"]
    tf.raw_ops.SaveSlices(
        filename=str(folder / "v1"),
        tensor_names=names * 2,
        shapes_and_slices=[f"4 3 {start},2:-" for start in (0, 2) for _ in names],
        data=[samples[name] for name in names] * 2,
    )

    @tf.function(input_signature=[tf.TensorSpec([1, 2])])
    def serve(x):
        return x @ samples["float32"] + 1, tf.gather(samples["string"][0], tf.argmax(x, 1))

    function = serve.get_concrete_function()
    tf.io.write_graph(function.graph, str(folder), "graph.pb", as_text=False)
    tf.io.write_graph(function.graph, str(folder), "graph.pbtxt")
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    (folder / "m.tflite").write_bytes(converter.convert())

    pruned = np.float32(np.arange(256).reshape(16, 16) % 23 == 0)
    function = tf.function(lambda x: x @ pruned).get_concrete_function(tf.TensorSpec([1, 16]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    (folder / "sparse.tflite").write_bytes(converter.convert())
    tfjs_model(folder / "js", TFJS_WEIGHTS)
    return folder


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 8, 40])
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:size]
            case 3 | 4:
                data[at : at + size] = bytes([rng.choice(b"\0\1\x7f\x80\xff9-")]) * size
            case _ if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def read_everything(path, mmap):
    with loader.open(path, mmap=mmap, max_bytes=1 << 24) as source:
        found = {}
        for name, info in source.variables.items():
            array = source[name]
            assert (array.dtype, array.shape) == (info.dtype.numpy, info.shape)
            assert sum(piece.size for piece in source.pieces(name)) == array.size
            found[name] = info, array.tolist() if array.dtype == np.object_ else array.tobytes()
        for _ in loader.archive(source):
            pass
        if source.format == "tflite":
            numbers = {name: source[name] for name in source if source[name].dtype.kind == "f"}
            with suppress(MismatchError):
                loader.save(source, path.with_name("copy.tflite"), set=numbers)
            loader.save(source, path.with_name("real.h5"), dequantize=True)
        return found


def fuzz(originals, tmp_path, target, is_checked):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    path = tmp_path / target
    data, expected, refused = path.read_bytes(), read_everything(path, False), 0
    for seed in range(ROUNDS):
        path.unlink()  # Arrays may still map the old file.
        path.write_bytes(mutate(data, random.Random(seed)))
        try:
            found = read_everything(path, seed % 2)
        except VarhouseError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        else:
            assert not is_checked or found == expected, f"seed {seed}"
    assert refused


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_is_read_right_or_refused(originals, tmp_path, target):
    fuzz(originals, tmp_path, target, TARGETS[target])


@pytest.mark.parametrize(
    "target", [t for t in TARGETS if t.startswith("tf2/var") or t.endswith(("index", "v1"))]
)
def test_damage_behind_a_matching_checksum_is_survived(originals, tmp_path, target, monkeypatch):
    class MatchesAll(int):
        __hash__ = None

        def __ne__(self, other):
            return False

    mask = table.mask
    for module in ("tensorflow.table", "tensorflow.bundle", "_stored"):
        monkeypatch.setattr(f"varhouse.loader.{module}.mask", lambda crc: MatchesAll(mask(crc)))
    fuzz(originals, tmp_path, target, is_checked=False)


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if "initializer" not in str(key):
            yield value, key
            if isinstance(item, dict | list):
                yield from places_in(item)


def test_a_wrong_config_is_converted_or_refused(keras, tmp_path):
    L = keras.layers
    ids = keras.Input((4,), dtype="int32")
    x = L.Conv1DTranspose(2, 2)(L.Conv1D(2, 2)(L.Embedding(3, 2)(ids)))
    x = L.Bidirectional(L.GRU(1, return_sequences=True))(L.BatchNormalization()(x))
    x = L.GroupNormalization(1)(L.MultiHeadAttention(1, 2)(x, x))
    model = keras.Model(ids, L.Dense(2)(L.Flatten()(L.EinsumDense("abc,cde->abde", (4, 1, 2))(x))))
    model.quantize("int4")
    model.save(tmp_path / "m", zipped=False)
    text = (tmp_path / "m/config.json").read_text()
    converted = 0
    for seed in range(ROUNDS // 3):
        rng, config = random.Random(seed), json.loads(text)
        for holder, key in rng.sample(list(places_in(config)), 12):
            holder[key] = rng.choice([None, 0, -1, 7, 1.5, "", "same", [], [0], [[1], 2], {}, True])
        (tmp_path / "m/config.json").write_text(json.dumps(config))
        with suppress(VarhouseError), loader.open(tmp_path / "m") as source:
            loader.save(source, tmp_path / "out.npz", layout="pytorch", dequantize=True)
            converted += 1
    assert converted
