"""TensorFlow Serving's REST API."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from google.protobuf.json_format import MessageToDict
from starlette.responses import Response

from ..loader.tensorflow.saved_model import graph_file, meta_graph
from ..predict.door import (
    LoadedSignature,
    Tensors,
    classification,
    example_inputs,
    regression,
    serialize,
)
from ..runtime import VersionInfo
from ..storage import _names
from ..storage._catalog import Head
from ..storage._version import Version
from ..storage.records import Address
from ..tensor import NotFoundError, PermissionDeniedError, UnauthenticatedError
from ..wire import serving
from ..wire.binary import Body
from ..wire.schemas import NewestQuery, Query, WaitQuery, validate
from ._bodies import check_size
from ._call import Call
from ._openapi import headers
from ._predictions import admit_json, predict, servable
from ._responses import JSON, body_response, json_response
from ._routing import Routes

routes = Routes()
_KEYED = {"parameters": headers("Idempotency-Key")}
_signatures: WeakKeyDictionary[Version, dict[str, Any]] = WeakKeyDictionary()


@routes.add(
    "POST",
    "M:predict",
    role="predict",
    query=NewestQuery,
    body=serving.Predict,
    answer=serving.Predictions,
    openapi=_KEYED,
)
async def predict_rest(call: Call) -> Response:
    """Run a signature on rows or on tensors.

    One that writes variables commits a revision, and needs the `write` role.
    """
    query, body = call.query(NewestQuery), validate(serving.Predict, await call.json(), "body")
    _, outputs = await predict(
        call, query, body.signature_name, lambda entry: entry.accept(body.values(entry.inputs))
    )
    size = admit_json(call, outputs.values())
    return _answer(await call.sized(size, serving.encode_predictions, outputs, by_row=body.by_row))


@routes.add(
    "POST",
    "M:classify",
    role="predict",
    query=NewestQuery,
    body=serving.Examples,
    answer=serving.Results,
    openapi=_KEYED,
)
async def classify(call: Call) -> Response:
    """Give labels and scores for each example."""
    found = classification(*await _run_examples(call))
    return _answer(await call.sized(admit_json(call, found), serving.encode_classes, *found))


@routes.add(
    "POST",
    "M:regress",
    role="predict",
    query=NewestQuery,
    body=serving.Examples,
    answer=serving.Results,
    openapi=_KEYED,
)
async def regress(call: Call) -> Response:
    """Give a number for each example."""
    values = regression(*await _run_examples(call))
    return _answer(await call.sized(admit_json(call, [values]), serving.encode_regression, values))


async def _run_examples(call: Call) -> tuple[LoadedSignature, Tensors, int]:
    query, body = call.query(NewestQuery), validate(serving.Examples, await call.json(), "body")

    def decode(entry: LoadedSignature) -> Tensors:
        return example_inputs(entry, serialize(body.context, body.examples))

    # Each example gets its own copy of the context, so a small body can stand for a huge input.
    copies = len(str(body.context)) * len(body.examples)
    check_size(copies, "the context, once for each example,", call.settings, "max_json_bytes")
    call.hold(copies)
    return *await predict(call, query, body.signature_name, decode), len(body.examples)


def _answer(text: bytes) -> Response:
    return body_response(Body([text]), {"content-type": JSON})


@routes.add("GET", "M/metadata", role="predict", query=WaitQuery)
async def metadata(call: Call) -> Response:
    """Describe the signatures, as TensorFlow Serving does."""
    head = await servable(call, call.query(WaitQuery))
    signatures = await call.run(call.service.readers, _signature_defs, call, head)
    return json_response(
        {
            "model_spec": {"name": head.model, "signature_name": "", "version": str(head.version)},
            "metadata": {"signature_def": {"signature_def": signatures}},
        }
    )


def _signature_defs(call: Call, head: Head) -> dict[str, Any]:
    source = call.service.catalog.open(head)
    if source.owner not in _signatures:
        found: Any = meta_graph(source).signature_def if graph_file(source) else {}
        options: Any = {"preserving_proto_field_name": True}
        _signatures[source.owner] = {
            name: MessageToDict(signature, always_print_fields_with_no_presence=True, **options)
            for name, signature in sorted(found.items())
        }
    return _signatures[source.owner]


@routes.add("GET", "M", role="predict")
async def status(call: Call) -> Response:
    """List the versions and their states, as TensorFlow Serving does."""
    call.query(Query)
    service, model = call.service, call.model
    stored = await call.run(service.readers, _names.list_models, service.catalog, model.name)
    versions = {info.version: info for found in stored for info in found.versions}
    for name, pending in service.watcher.unstored():
        known = versions.get(pending.version)
        if name == model.name and (not known or known.state == "LOADING"):
            versions[pending.version] = pending
    listed = [v for _, v in sorted(versions.items())[::-1] if model.version in (None, v.version)]
    if not listed:
        what = "any versions" if model.version is None else f"version {model.version}"
        raise NotFoundError(f"Could not find {what} of model {model.name}")
    if head := await call.look_up(lambda: service.catalog.find(model.address)):
        call.at = head.version, head.revision
    return json_response({"model_version_status": [await _status(call, info) for info in listed]})


async def _status(call: Call, info: VersionInfo) -> dict[str, Any]:
    code, message = "OK", ""
    service, address = call.service, Address(call.path["model"], info.version)
    head = await call.look_up(lambda: service.catalog.find(address))
    load = call.settings.preload and info.state == "AVAILABLE"
    if failure := head and await service.predictor.failure(head, load=load):
        code, message = failure.code, str(failure)
    elif info.error:
        code, message = "UNKNOWN", "it failed to load; the read role is told why"
        with suppress(PermissionDeniedError, UnauthenticatedError):
            call.require("read")  # The reason names paths on the server.
            message = info.error
    outcome = {"error_code": code, "error_message": message}
    return {"version": str(info.version), "state": info.state, "status": outcome}
