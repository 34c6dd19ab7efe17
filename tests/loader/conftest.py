"""Models written by TensorFlow and Keras, made once."""

import numpy as np
import pytest

from varhouse.tensor import DType


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def samples():
    """A [2, 3] array of every dtype, by the dtype's name."""
    arrays = {}
    for dtype in DType.all():
        if dtype.kind == "string":
            arrays["string"] = np.array([[b"", b"a\0", b"\xff"], [b"x" * 300, b"b", b"c"]], object)
        elif dtype.kind != "opaque":
            low = 0 if "uint" in dtype.name else -1
            arrays[dtype.name] = np.array([[low, 0, 1], [1, low, 1]]).astype(dtype.numpy)
    arrays["complex64"] = arrays["complex64"] + 2j
    return arrays


@pytest.fixture(scope="session")
def every_dtype(tf, samples, tmp_path_factory):
    """A checkpoint of `samples`."""
    prefix = str(tmp_path_factory.mktemp("dtypes") / "all")
    tensors = []
    for name, array in samples.items():
        dtype = tf.as_dtype(name)
        tensors.append(
            tf.bitcast(array, dtype) if dtype.is_quantized else tf.constant(array, dtype)
        )
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(samples),
        shape_and_slices=[""] * len(samples),
        tensors=tensors,
    )
    return prefix


@pytest.fixture(scope="session")
def tf2_model(tf, tmp_path_factory):
    """y = x @ head/kernel + head/bias + table[7], beside every kind of entry."""
    folder = tmp_path_factory.mktemp("tf2")
    (folder / "words.txt").write_text("one\ntwo\n")
    model = tf.Module()
    model.kernel = tf.Variable([[1.0, 2.0], [3.0, 4.0]], name="head/kernel")
    model.bias = tf.Variable([0.5, -0.5], name="head/bias")
    model.twins = [tf.Variable(1, name="w"), tf.Variable(2, name="w")]
    model.growing = tf.Variable([[1.0, 2.0]], shape=[None, 2], name="growing")
    model.anything = tf.Variable([1], shape=tf.TensorShape(None), name="anything")
    model.optimizer_notes = tf.Variable(
        [b"a", b"bc"], name="Adam/m"
    )  # A weight, whatever its name.
    model.words = tf.saved_model.Asset(str(folder / "words.txt"))
    model.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    model.table.insert(tf.constant([7], tf.int64), [100.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def serve(x):
        return {"y": x @ model.kernel + model.bias + model.table.lookup(tf.constant(7, tf.int64))}

    tf.saved_model.save(model, str(folder / "model"), signatures=serve)
    return folder / "model"


@pytest.fixture(scope="session")
def tf1_model(tf, tmp_path_factory):
    """y = sum(emb) + sum(half) + bias, with partitions, an optimizer and two meta graphs."""
    v1, folder = tf.compat.v1, tmp_path_factory.mktemp("tf1") / "model"
    with tf.Graph().as_default(), v1.Session() as session:
        parts = {
            name: v1.get_variable(
                name,
                shape=(6, 4),
                dtype=dtype,
                partitioner=v1.fixed_size_partitioner(2, axis),
                trainable=False,
            )
            for name, dtype, axis in (("emb", tf.float32, 0), ("half", tf.float16, 1))
        }
        bias = v1.get_variable("bias", initializer=1.0, use_resource=False)
        y = bias + sum(tf.reduce_sum(tf.cast(part, tf.float32)) for part in parts.values())
        v1.train.MomentumOptimizer(0.1, 0.9, name="Custom").minimize(y)
        session.run(v1.global_variables_initializer())
        for axis, partitions in enumerate(parts.values()):
            values = np.split(np.arange(24).reshape(6, 4), 2, axis)
            session.run(
                [part.assign(value) for part, value in zip(partitions, values, strict=True)]
            )
        signature = v1.saved_model.build_signature_def(
            outputs={"y": v1.saved_model.build_tensor_info(y)}
        )
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve"], {"serving_default": signature})
        builder.add_meta_graph(["serve", "gpu"], {"on_gpu": signature})
        builder.save()
    return folder


@pytest.fixture(scope="session")
def run_graph(tf):
    """Predict as TensorFlow Serving does: load the graph, and run its restore op."""

    def run(folder, inputs=None, signature="serving_default", tags=("serve",)):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            spec = tf.compat.v1.saved_model.load(session, tags, str(folder)).signature_def[
                signature
            ]
            feeds = {spec.inputs[alias].name: value for alias, value in (inputs or {}).items()}
            return session.run({alias: info.name for alias, info in spec.outputs.items()}, feeds)

    return run


@pytest.fixture(scope="session")
def keras(tf):
    import keras

    return keras
