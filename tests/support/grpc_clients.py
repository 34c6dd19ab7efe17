"""TensorFlow Serving's own stubs, pointed at a server of ours."""

import re
from contextlib import contextmanager

import grpc
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def grpc_address(server):
    return re.search(r"gRPC is on (127\.0\.0\.1:\d+)", server.log)[1]


class Stubs:
    """One connection. Use it in a `with` block."""

    def __init__(self, address, credentials=None):
        if credentials is None:
            self.channel = grpc.insecure_channel(address, _OPTIONS)
        else:
            self.channel = grpc.secure_channel(address, credentials, _OPTIONS)
        self.predictions = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    def predict(self, model, inputs, metadata=(), timeout=60, **spec):
        """Arrays by name."""
        request = predict_request(model, inputs, **spec)
        answer = self.predictions.Predict(request, timeout, metadata)
        return {name: tf.make_ndarray(proto) for name, proto in answer.outputs.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


def predict_request(model, inputs, **spec):
    """An input is an array, or the fields of a TensorProto."""
    protos = {n: v if isinstance(v, dict) else tf.make_tensor_proto(v) for n, v in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": model, **spec}, inputs=protos)


@contextmanager
def fails(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, text in caught.value.details()) == (code, True), caught.value
