"""The Open Inference Protocol, through Triton's own client and ours."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same
from support.servers import RECOMMENDER
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from varhouse.tensor import DType, InvalidArgumentError, MismatchError, NotFoundError, TensorSpec
from varhouse.wire.inference import decode_raw

IN_PROTOCOL = ("bool", "int8", "uint16", "uint32", "uint64", "float16", "float64", "string")
DTYPES = (*IN_PROTOCOL, "bfloat16", "complex64", "qint8")


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


@pytest.fixture(scope="module")
def echo(upload, graph):
    return upload(graph("echo", dtypes=DTYPES))


def tensor(name, value, binary=True):
    made = triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype))
    return made.set_data_from_numpy(value, binary_data=binary)


def sample(dtype):
    values = [b"a\0", b"", "é".encode()] if dtype == "string" else [0, 1, 100]
    return np.array(values, DType.of(dtype).numpy)


def test_health_and_metadata(client, upload):
    name = upload(RECOMMENDER / "1").name
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.is_model_ready(name, "1")
    assert not client.is_model_ready(name, "2")
    assert not client.is_model_ready("absent")
    assert client.get_model_metadata(name) == {
        "name": name,
        "versions": ["1"],
        "platform": "tensorflow_savedmodel",
        "inputs": [{"name": "item", "datatype": "INT64", "shape": [-1]}],
        "outputs": [{"name": "score", "datatype": "FP32", "shape": [-1]}],
    }


def test_config_and_index(client, upload):
    name = upload(RECOMMENDER / "1").name
    config = client.get_model_config(name, "1")
    assert (config["name"], config["max_batch_size"]) == (name, 0)
    assert config["input"] == [{"name": "item", "data_type": "TYPE_INT64", "dims": [-1]}]
    entry = {"name": name, "version": "1", "state": "READY", "reason": ""}
    assert entry in client.get_model_repository_index()


def test_metadata_names_the_parts_of_a_ragged_output(server, upload, graph):
    url = f"/v2/models/{upload(graph('unusual_signatures')).name}?signature_name=ragged"
    outputs = server.request("GET", url).json()["outputs"]
    assert {o["name"]: o["datatype"] for o in outputs} == {"words": "BYTES", "words_1": "INT64"}


def test_unknown_parameters_of_a_tensor_are_hints(server, zoo):
    hint = {"parameters": {"content_type": "np", "team": 7}}
    x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}
    body = {"inputs": [x | hint], "outputs": [{"name": "y"} | hint]}
    found = server.request("POST", f"/v2/models/{zoo.name}/infer", json=body).json()
    assert found["outputs"][0]["data"] == [6]


def test_a_raw_binary_request_takes_its_shape_from_the_signature(server, zoo):
    def send(body):
        headers = {"Inference-Header-Content-Length": "0"}
        return server.request("POST", f"/v2/models/{zoo.name}/infer", body=body, headers=headers)

    answer = send(np.float32([1, 2, 3]).tobytes())

    length = int(answer.headers["Inference-Header-Content-Length"])
    result = triton.InferResult.from_response_body(answer.data, header_length=length)
    assert result.as_numpy("y").tolist() == [3, 6, 9]
    assert "'x': expected 4 bytes" in send(bytes(7)).json()["error"]


def test_a_raw_binary_request_is_one_string_or_has_one_unknown_size():
    text, wide = TensorSpec("string", [None]), TensorSpec("uint8", [None, None])
    assert decode_raw(memoryview(b"a\0"), {"x": text})["x"].tolist() == [b"a\0"]
    for inputs in ({"x": wide}, {"x": text, "y": text}, {}):
        with pytest.raises(InvalidArgumentError, match="send a JSON header"):
            decode_raw(memoryview(b"ab"), inputs)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", IN_PROTOCOL)
def test_tensors_come_back_as_sent(client, echo, dtype, binary):
    result = client.infer(
        echo.name,
        [tensor("x", sample(dtype), binary)],
        outputs=[triton.InferRequestedOutput("x", binary_data=binary)],
        parameters={"signature_name": dtype},
    )
    found = result.as_numpy("x")
    if dtype == "string" and not binary:
        found = np.array([text.encode() for text in found], object)
    assert_same(found, sample(dtype))
    assert result.as_numpy("held") is None


def test_json_and_binary_tensors_mix_and_compress(client, zoo):
    result = client.infer(
        zoo.name,
        [tensor("x", np.float32([1, 2]), False), tensor("word", np.array([b"\xff"], object))],
        model_version="1",
        request_id="mine",
        parameters={"signature_name": "pair"},
        request_compression_algorithm="gzip",
    )
    assert result.as_numpy("y").tolist() == [2, 3]
    assert result.as_numpy("word").tolist() == [b"\xff"]
    answer = result.get_response()
    assert (answer["id"], answer["model_name"], answer["model_version"]) == ("mine", zoo.name, "1")
    assert answer["parameters"] == {"revision": 1}


def test_errors_reach_tritons_client(client, zoo):
    with pytest.raises(InferenceServerException, match="'x': expected dtype float32, found int64"):
        client.infer(zoo.name, [tensor("x", np.int64([1]))])
    classes = [triton.InferRequestedOutput("y", class_count=1)]
    with pytest.raises(InferenceServerException, match="classification"):
        client.infer(zoo.name, [tensor("x", np.float32([1]))], outputs=classes)


@pytest.mark.parametrize("data", [[1, 2, 3, 4], [[1, 2], [3, 4]]])
def test_data_may_be_flat_or_nested(server, zoo, data):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": data}]
    body = {"parameters": {"signature_name": "widths"}, "inputs": inputs}
    found = server.request("POST", f"/v2/models/{zoo.name}/infer", json=body).json()
    assert found["outputs"] == [{"name": "sum", "datatype": "FP32", "shape": [2], "data": [3, 7]}]


@pytest.mark.parametrize(
    ("change", "extra", "message"),
    [
        ({"shape": [3]}, b"", "'x': expected 12 bytes"),
        ({"shape": [-2]}, b"", "'x': [-2] is no tensor's shape"),
        ({"datatype": "FLOAT"}, b"", "'x': expected a shape and a datatype"),
        ({"parameters": {"binary_data_size": 9}}, b"", "8 bytes remain"),
        ({"data": [1, 2]}, b"", "'x': expected one of data and"),
        ({"name": "z"}, b"", "'x': this input is missing"),
        ({}, b"!", "1 bytes follow the last tensor"),
    ],
)
def test_a_bad_binary_body_is_a_400(server, zoo, change, extra, message):
    x = {"name": "x", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}}
    header = json.dumps({"inputs": [x | change]}).encode()
    response = server.request(
        "POST",
        f"/v2/models/{zoo.name}/infer",
        body=header + bytes(8) + extra,
        headers={"Inference-Header-Content-Length": str(len(header))},
    )
    assert (response.status, message in response.json()["error"]) == (400, True), response.data


TEXTS = st.sampled_from(["x", "y", "FP32", "BYTES", "BOOL", "variant", "complex64", "\ud800"])
NUMBERS = st.sampled_from([-1, 0, 1, 2, 4, 1 << 31, 1 << 62, 1 << 70])
TENSORS = st.fixed_dictionaries(
    {"name": TEXTS},
    optional={
        "datatype": TEXTS,
        "shape": st.lists(NUMBERS, max_size=3),
        "data": st.recursive(NUMBERS | TEXTS | st.none(), st.lists, max_leaves=4),
        "parameters": st.fixed_dictionaries({"binary_data_size": NUMBERS}),
    },
)


@settings(max_examples=400)
@given(st.lists(TENSORS, max_size=2), st.sampled_from([b"", b"\xff" * 4]), TEXTS)
def test_no_body_gives_a_server_error(server, zoo, inputs, rest, name):
    header = json.dumps({"id": name, "inputs": inputs}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    url = f"/v2/models/{zoo.name}/infer"
    assert server.request("POST", url, body=header + rest, headers=headers).status in (200, 400)


@pytest.mark.parametrize("dtype", DTYPES)
def test_our_client_carries_every_dtype(echo, dtype):
    assert_same(echo.predict({"x": sample(dtype)}, signature=dtype)["x"], sample(dtype))


def test_our_client_gives_plain_values_the_signatures_dtype(zoo):
    found = zoo.predict({"x": [1, float("inf")], "word": ["é", b"\xff"]}, signature="pair")
    assert_same(found["y"], np.float32([2, np.inf]))
    assert found["word"].tolist() == ["é".encode(), b"\xff"]


def test_our_client_raises_the_servers_errors(server, zoo):
    with pytest.raises(MismatchError, match="'x': expected dtype float32, found float64"):
        zoo.predict({"x": np.zeros(2)})
    with pytest.raises(InvalidArgumentError, match="by alias"):
        zoo.predict(np.zeros(2))
    with server.client() as client, pytest.raises(NotFoundError):
        client.model("absent").predict({})
