"""The servers that varhouse is compared with: python peers.py NAME PORT [ARGUMENT]."""

import sys
from pathlib import Path

import numpy as np


def run(app):
    import uvicorn

    uvicorn.run(app, host="127.0.0.1", port=PORT, access_log=False, timeout_keep_alive=600)


def arrays(path):
    import h5py

    with h5py.File(path) as file:
        return {name: dataset[...] for name, dataset in file.items()}


def parameter_server():
    import tensorflow as tf

    tf.distribute.Server({"ps": [f"127.0.0.1:{PORT}"]}).join()


def tiled(path):
    from tiled.adapters.array import ArrayAdapter
    from tiled.adapters.mapping import MapAdapter
    from tiled.config import Authentication
    from tiled.server.app import build_app

    tree = MapAdapter({name: ArrayAdapter.from_array(a) for name, a in arrays(path).items()})
    run(build_app(tree, Authentication(allow_anonymous_access=True, single_user_api_key="bench")))


def h5grove(path):
    from fastapi import FastAPI
    from h5grove.fastapi_utils import router, settings

    settings.base_dir = str(Path(path).parent)
    app = FastAPI()
    app.include_router(router)
    run(app)


def bare(path):
    """The floor: a FastAPI route that sends bytes it has ready, a mebibyte at a time."""
    from fastapi import FastAPI, Response
    from fastapi.responses import StreamingResponse

    app, ready = FastAPI(), {name: a.reshape(-1).view(np.uint8) for name, a in arrays(path).items()}

    async def slices(data):
        for start in range(0, len(data), 1 << 20):
            yield data[start : start + (1 << 20)].data

    @app.get("/{name}")
    async def read(name: str):
        if len(data := ready[name]) <= 1 << 20:
            return Response(data.data)
        return StreamingResponse(slices(data), headers={"content-length": str(len(data))})

    run(app)


def plain_predict(path):
    """The route is async, which spares it a thread hop that costs more than the model."""
    import tensorflow as tf
    from fastapi import FastAPI
    from pydantic import BaseModel

    class Request(BaseModel):
        instances: list[int]

    class Answer(BaseModel):
        predictions: list[float]

    app, model = FastAPI(), tf.saved_model.load(path)
    signature = model.signatures["serving_default"]

    @app.post("/v1/models/m:predict")
    async def predict(request: Request) -> Answer:
        score = signature(item=tf.constant(request.instances, tf.int64))["score"]
        return Answer(predictions=score.numpy().tolist())

    run(app)


def plain_grpc(path):
    """A servicer as grpcio's and TensorFlow's guides would have it."""
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    model = tf.saved_model.load(path)
    signature = model.signatures["serving_default"]

    class Servicer(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            inputs = {name: tf.constant(tf.make_ndarray(p)) for name, p in request.inputs.items()}
            outputs = {name: tf.make_tensor_proto(v) for name, v in signature(**inputs).items()}
            return predict_pb2.PredictResponse(outputs=outputs)

    server = grpc.server(ThreadPoolExecutor(16), options=[("grpc.max_receive_message_length", -1)])
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Servicer(), server)
    server.add_insecure_port(f"127.0.0.1:{PORT}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    PORT = int(sys.argv[2])
    globals()[sys.argv[1]](*sys.argv[3:])
