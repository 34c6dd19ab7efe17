"""A checkpoint with a variable of another shape restores into the larger model, and trains on."""

import numpy as np
import pytest

from varhouse import loader
from varhouse.tensor import MismatchError, VarhouseWarning


def grown(source, name, out):
    table = np.concatenate([source[name], np.ones((2, 2), np.float32)])
    with pytest.warns(VarhouseWarning) as said:
        loader.save(source, out, set={name: table})
    return table, "\n".join(str(warning.message) for warning in said)


def test_keras_restores_the_table_and_its_slots(tf, keras, tmp_path):
    def training(rows):
        tables = [keras.layers.Embedding(n, 2, name=name) for name, n in (("a", rows), ("b", 4))]
        for table in tables:
            table.build()
        optimizer = keras.optimizers.Adam()
        weights = [table.embeddings for table in tables]
        optimizer.build(weights)
        state = tf.train.Checkpoint(tables=tables, optimizer=optimizer)
        return state, lambda: optimizer.apply([tf.ones(w.shape) for w in weights], weights)

    old, step = training(4)
    step()
    with loader.open(old.write(str(tmp_path / "old"))) as source:
        table, said = grown(source, "a/embeddings", tmp_path / "new.ckpt")
    assert said.count("gets zeros for the new rows") == 2
    new, step = training(6)
    new.read(str(tmp_path / "new.ckpt")).assert_consumed()
    np.testing.assert_array_equal(new.tables[0].embeddings, table)
    for before, after in zip(old.optimizer.variables[2:], new.optimizer.variables[2:], strict=True):
        np.testing.assert_array_equal(after[:4], before)
        assert not np.any(after[4:])
    step()


def test_slots_are_found_by_the_object_graph_or_by_name(tf, tmp_path):
    a, b = (tf.Variable(tf.ones((4, 2)), name="table") for _ in range(2))
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    optimizer.apply_gradients([(tf.ones((4, 2)), a), (tf.ones((4, 2)), b)])
    prefix = tf.train.Checkpoint(a=a, b=b, optimizer=optimizer).write(str(tmp_path / "objects"))
    ones = np.ones((4, 2), np.float32)
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "names"),
        tensor_names=["a", "a/Adam", "b", "b/Adam"],
        shape_and_slices=[""] * 4,
        tensors=[ones] * 4,
    )
    for path in (prefix, tmp_path / "names"):
        out = tmp_path / f"{len(str(path))}.ckpt"
        with loader.open(path) as source:
            grown(source, "a", out)
        shapes = dict(tf.train.list_variables(str(out)))
        assert [key[0] for key, shape in shapes.items() if shape == [6, 2]] == ["a", "a"]


def test_slots_start_again_when_the_rows_moved(tf, tmp_path):
    ones = np.ones((4, 2), np.float32)
    prefix = str(tmp_path / "in")
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=["a", "a/Adam"], shape_and_slices=["", ""], tensors=[ones] * 2
    )
    with loader.open(prefix) as source:
        with pytest.warns(VarhouseWarning) as said:
            loader.save(source, tmp_path / "out.npz", set={"a": 2 * ones[:3]})
        with pytest.raises(MismatchError, match=r"expected shape \[4, 2\], found \[\]"):
            loader.save(source, tmp_path / "o.ckpt", set={"a": 0})
    assert "'a/Adam' starts again from zeros" in str(said[-1].message)
    assert np.load(tmp_path / "out.npz")["a/Adam"].tolist() == [[0, 0]] * 3
