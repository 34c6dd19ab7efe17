"""The Open Inference Protocol, version 2, with its binary extension."""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

from starlette.responses import Response

from ..predict.door import LoadedSignature, Tensors
from ..storage import _names
from ..tensor import InvalidArgumentError, TensorSpec, VarhouseError
from ..wire import inference
from ..wire.json import loads
from ..wire.schemas import NewestQuery, WaitQuery, validate
from ._call import Call
from ._health_routes import check_ready
from ._openapi import headers
from ._predictions import admit_json, predict, servable
from ._responses import body_response, json_response
from ._routing import Handler, Routes

routes = Routes()


def _model_route(method: str, suffix: str, **details: Any) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        for part in ("", "/versions/{version}", "/labels/{label}"):
            path = f"/v2/models/{{model}}{part}{suffix}"
            routes.add(method, path, role="predict", **details)(handler)
        return handler

    return declare


@_model_route(
    "POST",
    "/infer",
    query=NewestQuery,
    body=inference.Infer,
    answer=inference.Inference,
    openapi={"parameters": headers("Inference-Header-Content-Length", "Idempotency-Key")},
)
async def infer(call: Call) -> Response:
    """Run a signature on JSON or binary tensors.

    One that writes variables commits a revision, and needs the `write` role.
    """
    query = call.query(NewestQuery)
    header, rest = await call.frame()
    content = await call.sized(len(header), loads, header, call.settings.max_json_depth)
    body = validate(inference.Infer, content, "body")
    wanted: dict[str, bool] = {}

    def decode(entry: LoadedSignature) -> Tensors:
        wanted.update(body.wanted(list(entry.outputs)))
        return entry.accept(inference.decode_tensors(body.inputs, rest))

    signature = body.parameters and body.parameters.signature_name
    _, outputs = await predict(call, query, signature, decode)
    assert call.at
    fields = {
        "model_name": call.path["model"],
        "model_version": str(call.at[0]),
        "parameters": {"revision": call.at[1]},
    } | ({} if body.id is None else {"id": body.id})
    size = admit_json(call, (outputs[name] for name, binary in wanted.items() if not binary))
    call.hold(sum(outputs[name].nbytes for name, binary in wanted.items() if binary))
    return body_response(*await call.sized(size, inference.encode_answer, fields, outputs, wanted))


@_model_route("GET", "/ready")
async def model_ready(call: Call) -> Response:
    """Whether the model can predict. If it cannot, the answer is a 400 that says why."""
    answer = {"name": call.path["model"], "ready": True}
    try:
        head = await servable(call, WaitQuery(timeout=0))
        await call.service.predictor.engine(head)
    except VarhouseError as error:
        return json_response(
            answer | {"ready": False, "error": str(error), "code": error.code}, 400
        )
    return json_response(answer)


@_model_route("GET", "", query=inference.MetadataQuery)
async def model_metadata(call: Call) -> Response:
    """Describe one signature's inputs and outputs."""
    query, service = call.query(inference.MetadataQuery), call.service
    head = await servable(call, query)
    signatures = (await call.run(service.readers, service.catalog.open, head)).signatures
    if not (signature := signatures.get(query.signature_name)):
        raise InvalidArgumentError(
            f"model {head.model!r} has no signature {query.signature_name!r}; choose with "
            f"signature_name among: {', '.join(signatures) or 'none'}"
        )
    models = await call.run(service.readers, _names.list_models, service.catalog, head.model)
    versions = [str(v.version) for m in models for v in m.versions if v.state == "AVAILABLE"]
    return json_response(
        {
            "name": head.model,
            "versions": versions,
            "platform": "tensorflow_savedmodel",
            "inputs": _described(signature.inputs),
            "outputs": _described(signature.outputs),
        }
    )


def _described(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "datatype": inference.datatype(spec.dtype) if spec.dtype else "",
            # The protocol cannot spell an unknown rank.
            "shape": [-1] if spec.shape is None else [-1 if n is None else n for n in spec.shape],
        }
        for name, spec in specs.items()
    ]


@routes.add("GET", "/v2", role="predict")
async def server_metadata(call: Call) -> Response:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "parameters"]
    return json_response(
        {"name": "varhouse", "version": version("varhouse"), "extensions": extensions}
    )


@routes.add("GET", "/v2/health/live", role=None)
async def server_live(call: Call) -> Response:
    """Whether the process answers."""
    return json_response({"live": True})


@routes.add("GET", "/v2/health/ready", role=None)
async def server_ready(call: Call) -> Response:
    """Whether the start-up imports are done and the catalog can be reached."""
    await check_ready(call)
    return json_response({"live": True, "ready": True})
