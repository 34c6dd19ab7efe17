"""Exports, loaded by the programs that they are meant for."""

import h5py
import numpy as np
import pytest
import safetensors.numpy
from support import assert_same

from varhouse import loader
from varhouse.loader.files import Files
from varhouse.loader.tensorflow.bundle import read_bundle
from varhouse.tensor import AlreadyExistsError, InvalidArgumentError, MismatchError, diff

SUFFIXES = ["", ".ckpt", ".tar", ".safetensors", ".h5", ".npz"]
X = np.array([[1.0, 1.0]], np.float32)


def test_both_of_tensorflows_loaders_predict_the_shift(tf, tf2_model, tmp_path, run_graph):
    out = tmp_path / "out"
    with loader.open(tf2_model) as source:
        loader.save(source, out, set={"head/bias": [10.5, 19.5], "growing": [[1, 2], [3, 4]]})
    loaded = tf.saved_model.load(str(out))
    assert loaded.signatures["serving_default"](x=X)["y"].numpy().tolist() == [[114.5, 125.5]]
    assert run_graph(out, {"x": X})["y"].tolist() == [[114.5, 125.5]]
    assert loaded.growing.numpy().tolist() == [[1, 2], [3, 4]]
    for name in ("saved_model.pb", "assets/words.txt"):
        assert (out / name).read_bytes() == (tf2_model / name).read_bytes()
    assert (tf2_model / "fingerprint.pb").exists()
    assert {path.name for path in out.iterdir()} == {"saved_model.pb", "assets", "variables"}


def test_partitions_are_written_as_the_graph_restores_them(tf1_model, tmp_path, run_graph):
    values = np.arange(24).reshape(6, 4)[::-1] * 2
    with loader.open(tf1_model) as source:
        loader.save(source, tmp_path / "out", set={"emb": values.tolist(), "half": values.tolist()})
    assert run_graph(tmp_path / "out")["y"] == 1 + 2 * values.sum()
    with loader.open(tmp_path / "out") as copy:
        assert copy["emb"].tolist() == copy["half"].tolist() == values.tolist()


def test_every_edit_that_the_graph_could_not_restore_is_listed(tf2_model, tmp_path):
    with loader.open(tf2_model) as source, pytest.raises(MismatchError) as caught:
        loader.save(
            source,
            tmp_path / "out",
            set={
                "head/bias": np.zeros(2, np.float64),
                "growing": [[1, 2, 3]],
                "head/kernal": 1,
                "table/.ATTRIBUTES/table-keys": [8],
            },
            skip="twins/0",
            rename={"^anything$": "other"},
        )
    found = {detail["name"]: detail["message"] for detail in caught.value.details}
    assert len(found) == 6
    assert "expected dtype float32, found float64" in found["head/bias"]
    assert "expected shape [?, 2], found [1, 3]" in found["growing"]
    assert "did you mean 'head/kernel'" in found["head/kernal"]
    assert "cannot be left out" in found["twins/0"]
    assert "cannot be renamed" in found["anything"]
    assert list(tmp_path.iterdir()) == []


def test_variant_entries_and_edited_object_graphs_restore(tf, tmp_path):
    def make():
        numbers = iter(tf.data.Dataset.range(5))
        return tf.train.Checkpoint(
            numbers=numbers, a=tf.Variable(1.0, name="a"), b=tf.Variable(2.0, name="b")
        )

    state = make()
    next(state.numbers)
    with loader.open(state.write(str(tmp_path / "in"))) as source:
        assert list(source) == ["a", "b"]
        loader.save(source, tmp_path / "out.ckpt", set={"a": 5}, skip="b")
        loader.save(source, tmp_path / "named.ckpt", rename={"a": "c"})
    state = make()
    state.b.assign(-1)
    state.read(str(tmp_path / "out.ckpt")).expect_partial()
    assert (next(state.numbers), state.a.numpy(), state.b.numpy()) == (1, 5, -1)
    assert tf.train.list_variables(str(tmp_path / "named.ckpt")) == [("b", []), ("c", [])]


def test_tensorflow_reads_every_dtype_from_aligned_offsets(tf, every_dtype, samples, tmp_path):
    with loader.open(every_dtype) as source:
        loader.save(source, tmp_path / "out.ckpt")
    restored = tf.raw_ops.RestoreV2(
        prefix=str(tmp_path / "out.ckpt"),
        tensor_names=list(samples),
        shape_and_slices=[""] * len(samples),
        dtypes=[tf.as_dtype(name) for name in samples],
    )
    for tensor, array in zip(restored, samples.values(), strict=True):
        assert_same(np.asarray(tensor.numpy(), array.dtype), array)
    bundle = read_bundle(Files(False, None), tmp_path / "out.ckpt")
    assert {stored.offset % 64 for stored in bundle.tensors.values()} == {0}


def test_tensorflow_finds_each_of_many_keys(tf, tmp_path):
    arrays = {f"layer/{number}": np.int32(number) for number in range(2000)}
    loader.save(arrays, tmp_path / "out")
    reader = tf.train.load_checkpoint(str(tmp_path / "out"))
    assert {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()} == arrays


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_format_holds_a_dtype_exactly_or_refuses_it(every_dtype, tmp_path, suffix):
    with loader.open(every_dtype) as source:
        refused = []
        if suffix in (".safetensors", ".npz"):
            with pytest.raises(MismatchError) as caught:
                loader.save(source, tmp_path / f"out{suffix}")
            refused = [detail["name"] for detail in caught.value.details]
            assert {"string", "qint8", "int4"} <= set(refused)
            assert ("bfloat16" in refused) == (suffix == ".npz")
            assert list(tmp_path.iterdir()) == []
        loader.save(source, tmp_path / f"out{suffix}", skip=refused)
        found = diff(source, loader.open(tmp_path / f"out{suffix}"))
    assert (found.removed, found.added, found.changed) == (refused, [], [])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_awkward_names_and_shapes_survive(tmp_path, suffix):
    names = ["a", "a/b", "a%2Fb", "/a", "a//b", "a/", ".", "..", "../x", "é 😀\n", "x.npy", "b\\c"]
    arrays = {name: np.full((), number) for number, name in enumerate(names)}
    arrays |= {"empty": np.zeros((0, 3)), "strided": np.arange(12).reshape(3, 4).T[::2]}
    loader.save(arrays, tmp_path / f"out{suffix}")
    with loader.open(tmp_path / f"out{suffix}") as copy:
        assert sorted(copy) == sorted(arrays)
        for name, array in arrays.items():
            assert_same(copy[name], array)


@pytest.mark.parametrize(
    ("suffix", "load"),
    [(".safetensors", safetensors.numpy.load_file), (".npz", np.load), (".h5", h5py.File)],
)
def test_each_formats_own_library_reads_the_export(tf2_model, tmp_path, suffix, load):
    with loader.open(tf2_model) as source:
        loader.save(
            source,
            tmp_path / f"out{suffix}",
            only="head/*",
            rename={"^head": "top"},
            cast="float16",
        )
    found = load(tmp_path / f"out{suffix}")
    assert_same(found["top/kernel"][...], np.array([[1, 2], [3, 4]], np.float16))
    assert_same(found["top/bias"][...], np.array([0.5, -0.5], np.float16))


def test_roles_select_and_a_dry_run_writes_nothing(tf1_model, tmp_path):
    with loader.open(tf1_model) as source:
        plan = loader.save(source, tmp_path / "new/out.npz", roles="optimizer", dry_run=True)
    assert (plan.format, list(plan.variables)) == ("npz", ["bias/Custom"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("out", "edits", "message"),
    [
        ("out.npz", {"rename": {"[ab]": "c"}}, "would both be named 'c'"),
        ("out.npz", {"rename": {"a": ""}}, "'' cannot name a variable"),
        ("out.npz", {"rename": {"(": ""}}, "cannot rename"),
        ("out.npz", {"cast": "int8"}, "expected a float type"),
        ("out.npz", {"roles": "weights"}, "unknown role"),
        ("out.npz", {"skip": "*"}, "leaves no variable"),
        ("out.npz", {"skip": "a", "set": {"a": 1}}, "set, but left out"),
        ("out.ckpt", {"rename": {"a": "_CHECKPOINTABLE_OBJECT_GRAPH"}}, "uses that key"),
        ("out.onnx", {}, r"cannot write \.onnx"),
        ("out.weights.h5", {}, r"cannot write \.weights\.h5"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, out, edits, message):
    with pytest.raises(InvalidArgumentError, match=message):
        loader.save({"a": np.float32(1), "b": np.float32(2)}, tmp_path / out, **edits)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_halfway_leaves_nothing_behind(tmp_path, suffix):
    with pytest.raises(MismatchError, match=r"'b'.*out of range for float16"):
        loader.save(
            {"a": np.ones(3), "b": np.array([1e9])}, tmp_path / f"o{suffix}", cast="float16"
        )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_input_is_never_overwritten(tmp_path, suffix):
    loader.save({"a": np.ones(3)}, tmp_path / f"m{suffix}")
    with loader.open(tmp_path / f"m{suffix}") as source, pytest.raises(AlreadyExistsError):
        loader.save(source, tmp_path / f"m{suffix}", set={"a": [2, 2, 2]})
    assert loader.open(tmp_path / f"m{suffix}")["a"].tolist() == [1, 1, 1]


def test_progress_adds_up_to_the_variables_bytes(tf1_model, tmp_path):
    done = []
    with loader.open(tf1_model) as source:
        loader.save(source, tmp_path / "out", progress=done.append)
        assert sum(done) == sum(info.nbytes for info in source.variables.values())


def test_a_streamed_archive_is_the_same_model(tf2_model, tmp_path):
    with loader.open(tf2_model) as source:
        (tmp_path / "upload").write_bytes(b"".join(loader.archive(source)))
        with loader.open(tmp_path / "upload") as copy:
            assert dict(copy.variables) == dict(source.variables)
            assert copy.attachments.keys() == source.attachments.keys()
            assert not diff(source, copy)


def test_entries_of_a_models_own_saver_are_kept(tf, tmp_path):
    from tensorflow.python.saved_model import registration

    class Box(tf.__internal__.tracking.AutoTrackable):
        pass

    def save(trackables, file_prefix):
        with tf.control_dependencies(
            [
                tf.raw_ops.SaveV2(
                    prefix=file_prefix, tensor_names=["box"], shape_and_slices=[""], tensors=[3]
                )
            ]
        ):
            return [tf.identity(file_prefix)]

    def restore(trackables, merged_prefix):
        return tf.raw_ops.RestoreV2(
            prefix=merged_prefix, tensor_names=["box"], shape_and_slices=[""], dtypes=[tf.int32]
        )

    registration.register_checkpoint_saver(
        "tests", "Box", lambda x: isinstance(x, Box), save, restore, False
    )
    tf.saved_model.save(tf.train.Checkpoint(box=Box(), w=tf.Variable(1.0)), str(tmp_path / "in"))
    with loader.open(tmp_path / "in") as source:
        assert source.variables["box"].read_only
        with pytest.raises(MismatchError, match=r"'box'.*cannot be left out"):
            loader.save(source, tmp_path / "out", skip="box")
