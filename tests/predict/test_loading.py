"""A model that TensorFlow runs predicts, and one that cannot is never reported as fine."""

import numpy as np
import pytest
import tensorflow as tf

from varhouse.tensor import UnimplementedError

WORDS = [b"bee", b"ant", b"cat"]
STEPS = np.ones((1, 2, 2), np.float32)


def answer_of_tensorflow(path, signature="serving_default", tags=None, **inputs):
    loaded = tf.saved_model.load(str(path), tags)
    tensors = {alias: tf.constant(value) for alias, value in inputs.items()}
    (output,) = loaded.signatures[signature](**tensors).values()
    return output.numpy()


def status_of(server, model):
    (status,) = server.request("GET", f"/v1/models/{model.name}").json()["model_version_status"]
    return status["status"]


@pytest.mark.parametrize("resource", [True, False])
def test_a_hub_module_predicts_and_follows_assignments(upload, graph, resource):
    path = graph("hub_module", resource=resource)
    model = upload(path)

    def predict():
        return model.predict({"word": WORDS}, signature="default")["vector"]

    np.testing.assert_allclose(predict(), answer_of_tensorflow(path, "default", [], word=WORDS))
    model.assign("rows", np.arange(8, dtype=np.float32).reshape(4, 2))
    model.assign("scale", 2)
    assert predict().tolist() == [[4.5, 6.5], [0.5, 2.5], [8.5, 10.5]]


def test_a_keras_model_in_a_module_predicts_and_follows_assignments(upload, graph):
    path = graph("keras_in_module")
    model = upload(path)

    found = model.predict({"word": WORDS})["vector"]

    np.testing.assert_allclose(found, answer_of_tensorflow(path, word=WORDS), rtol=1e-5)
    model.mul("rows/embeddings", 0, indices=[3])
    changed = model.predict({"word": WORDS})["vector"]
    assert changed.tolist() == [[0, 0], *found[1:].tolist()]


def test_seeds_and_metrics_are_no_writes(upload, graph):
    path = graph("keras_with_books", monte_carlo=False)
    model = upload(path)
    expected = answer_of_tensorflow(path, x=STEPS)

    for _ in range(2):
        np.testing.assert_allclose(model.predict({"x": STEPS})["output_0"], expected, atol=1e-6)

    assert model.snapshot().revision == 1


def test_monte_carlo_dropout_varies_on_a_read_only_label(server, upload, graph):
    model = upload(graph("keras_with_books", monte_carlo=True))
    model.set_label("fixed", revision=1)

    with server.client() as client:
        pinned = client.model(model.name, label="fixed")
        answers = {pinned.predict({"x": STEPS})["output_0"].tobytes() for _ in range(4)}

    assert (len(answers), model.snapshot().revision) == (4, 1)


def test_state_that_matters_is_still_committed(upload, graph):
    model = upload(graph("counters"))

    def commits(signature):
        before = model.snapshot().revision
        model.predict({"x": [1.0]}, signature=signature)
        return model.snapshot().revision > before

    assert [s for s in ("noise", "count", "show", "keep", "learn") if not commits(s)] == ["noise"]


@pytest.mark.parametrize(("what", "name"), [("variable", "lost"), ("table", "lost_table")])
def test_a_version_that_cannot_predict_says_so(server, upload, graph, what, name):
    model = upload(graph("never_filled", what=what))

    status = status_of(server, model)

    assert status["error_code"] == "UNIMPLEMENTED"
    assert f"reads '{name}" in status["error_message"]
    assert server.request("GET", f"/v2/models/{model.name}/ready").status == 400
    with pytest.raises(UnimplementedError, match="neither stores nor initializes"):
        model.predict({"x": [1]})
    assert model.predict({"x": [3]}, signature="guarded")["y"].tolist() == [6]


def test_ragged_and_sparse_outputs_come_as_their_parts(upload, graph):
    model = upload(graph("unusual_signatures"))

    def lists(signature, **inputs):
        return {a: v.tolist() for a, v in model.predict(inputs, signature=signature).items()}

    assert lists("ragged", text=["a b", "c"]) == {"words": [b"a", b"b", b"c"], "words_1": [0, 2, 3]}
    assert lists("sparse", x=[0, 5]) == {"y": [[1]], "y_1": [5], "y_2": [2]}


def test_an_input_that_is_left_out_takes_its_default(server, upload, graph):
    model = upload(graph("unusual_signatures"))
    metadata = server.request("GET", f"/v1/models/{model.name}/metadata").json()["metadata"]

    assert model.predict({"x": [1]}, signature="shifted")["y"] == 11
    assert model.predict({"x": [1], "by": 2}, signature="shifted")["y"] == 3
    assert metadata["signature_def"]["signature_def"]["shifted"]["defaults"]["by"]["float_val"] == [
        10
    ]
