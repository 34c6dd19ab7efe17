"""The Open Inference Protocol over gRPC, through Triton's own client."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from support import assert_same
from support.grpc_clients import Stubs, fails, grpc_address
from support.servers import RECOMMENDER
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from varhouse.tensor import DType

DTYPES = ("bool", "int8", "uint16", "uint32", "uint64", "float16", "float64", "string")


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(grpc_address(server)) as client:
        yield client


@pytest.fixture(scope="module")
def infer(server):
    """Triton's client sends only raw bytes. This sends one input with any fields."""
    with Stubs(grpc_address(server)) as stubs:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(stubs.channel)

        def send(model, signature, raw=(), **fields):
            request = service_pb2.ModelInferRequest(
                model_name=model.name,
                parameters={"signature_name": {"string_param": signature}},
                inputs=[{"name": "x", "shape": [2]} | fields],
                raw_input_contents=raw,
            )
            return triton.InferResult(stub.ModelInfer(request, 60))

        yield send


@pytest.fixture(scope="module")
def echo(upload, graph):
    return upload(graph("echo", dtypes=(*DTYPES, "bfloat16", "complex64", "qint8")))


def tensor(name, value):
    made = triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype))
    return made.set_data_from_numpy(value)


def test_health_metadata_config_and_index(client, upload):
    name = upload(RECOMMENDER / "1").name
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata().name == "varhouse"
    assert client.is_model_ready(name, "1")
    assert not client.is_model_ready(name, "2")
    assert not client.is_model_ready("absent")
    assert client.get_model_metadata(name, as_json=True) == {
        "name": name,
        "versions": ["1"],
        "platform": "tensorflow_savedmodel",
        "inputs": [{"name": "item", "datatype": "INT64", "shape": ["-1"]}],
        "outputs": [{"name": "score", "datatype": "FP32", "shape": ["-1"]}],
    }
    config = client.get_model_config(name, as_json=True)["config"]
    assert config["input"] == [{"name": "item", "data_type": "TYPE_INT64", "dims": ["-1"]}]
    assert config["output"] == [{"name": "score", "data_type": "TYPE_FP32", "dims": ["-1"]}]
    index = client.get_model_repository_index(as_json=True)["models"]
    assert {"name": name, "version": "1", "state": "READY"} in index


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_come_back_as_sent(client, echo, dtype):
    sent = np.array([b"a\0", b""] if dtype == "string" else [0, 100], DType.of(dtype).numpy)
    result = client.infer(
        echo.name,
        [tensor("x", sent)],
        outputs=[triton.InferRequestedOutput("x")],
        parameters={"signature_name": dtype},
    )
    assert_same(result.as_numpy("x"), sent)
    assert result.as_numpy("held") is None


def test_a_version_may_be_a_label_and_the_answer_names_its_revision(client, upload, graph):
    model = upload(graph("scale", factor=2.0))
    model.set_label("before", revision=1)
    model.assign("factor", 5.0)
    for version, factor, revision in (("", 5, 2), ("1", 5, 2), ("before", 2, 1)):
        x = [tensor("x", np.float32([1]))]
        result = client.infer(model.name, x, version, request_id="r", compression_algorithm="gzip")
        answer = result.get_response()
        assert (result.as_numpy("y"), answer.id, answer.model_version) == ([factor], "r", "1")
        assert answer.parameters["revision"].int64_param == revision


@pytest.mark.parametrize(
    ("dtype", "datatype", "field", "values"),
    [
        ("bool", "BOOL", "bool_contents", [True, False]),
        ("int8", "INT8", "int_contents", [-128, 127]),
        ("uint16", "UINT16", "uint_contents", [0, 65535]),
        ("uint64", "UINT64", "uint64_contents", [1, (1 << 64) - 1]),
        ("float64", "FP64", "fp64_contents", [0.1, -np.inf]),
        ("string", "BYTES", "bytes_contents", [b"a\0", b""]),
    ],
)
def test_values_may_come_in_typed_contents(infer, echo, dtype, datatype, field, values):
    result = infer(echo, dtype, datatype=datatype, contents={field: values})
    assert result.as_numpy("x").tolist() == values


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"raw": [bytes(3)]}, "'x': expected 2 bytes"),
        ({"raw": [bytes(2)] * 2}, "for each of 1 inputs"),
        ({"raw": [bytes(2)], "contents": {"int_contents": [1, 2]}}, "found both"),
        ({"contents": {"int_contents": [1]}, "shape": [1 << 40]}, "int_contents of length 1"),
        ({"contents": {"int_contents": [1, 128]}}, "128 is out of range for int8"),
        ({"contents": {"fp32_contents": [1, 2]}}, "found values in fp32_contents"),
        ({"datatype": "FLOAT"}, "expected a shape and a datatype"),
        ({"parameters": {"shared_memory_region": {"string_param": "r"}}}, "extension of Triton"),
    ],
)
def test_a_bad_tensor_is_refused(infer, echo, fields, text):
    with fails("INVALID_ARGUMENT", text):
        infer(echo, "int8", **{"datatype": "INT8"} | fields)


def test_errors_reach_tritons_client(client, zoo):
    x = [tensor("x", np.float32([1]))]
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        client.infer("absent", x)
    with pytest.raises(InferenceServerException, match="no output named 'z'"):
        client.infer(zoo.name, x, outputs=[triton.InferRequestedOutput("z")])
    with pytest.raises(InferenceServerException, match="classification"):
        client.infer(zoo.name, x, outputs=[triton.InferRequestedOutput("y", class_count=1)])
