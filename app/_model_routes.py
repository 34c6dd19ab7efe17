"""Routes that list, upload, label and delete models."""

import shutil
from pathlib import Path

from starlette.responses import Response

from .. import loader
from ..runtime import ModelInfo
from ..storage import _disk, _names
from ..storage._catalog import Address
from ..storage._commit import Committed
from ..storage._import import Arrival, import_version
from ..tensor import DataLossError, InvalidArgumentError, NotFoundError, VarhouseError
from ..tensor.buffers import Hasher
from ..tensor.memory import as_source
from ..wire import schemas
from ..wire.binary import CHUNK, RAW
from . import _bodies
from ._call import Call
from ._openapi import binary, headers
from ._responses import json_response
from ._routing import Routes

routes = Routes()
_MODEL = "/v1/models/{model}"


@routes.add("GET", "/v1/models", role="read", answer=schemas.ModelList)
async def list_models(call: Call) -> Response:
    """List models with their versions, states, revisions and labels."""
    call.query(schemas.Query)
    service = call.service
    models = {model.name: model for model in await call.run(service.readers, service.store.models)}
    for name, pending in service.watcher.unstored():
        versions = models.setdefault(name, ModelInfo(name, [], {})).versions
        if all(stored.version != pending.version for stored in versions):
            versions.append(pending)
    return json_response({"models": [models[name] for name in sorted(models)]})


@routes.add(
    "POST",
    _MODEL + "/versions",
    role="admin",
    query=schemas.UploadQuery,
    answer=schemas.At,
    openapi={"parameters": headers("Idempotency-Key"), "requestBody": binary(RAW)},
)
async def upload(call: Call) -> Response:
    """Upload a model file, or a tar or zip of one, as a new version. No body makes an empty one."""
    service, name = call.service, call.path["model"]
    address = Address(name, call.query(schemas.UploadQuery).version)
    if call.headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidArgumentError("expected the file as the body, found a form; use --data-binary")
    with _disk.errors(service.catalog.folder), service.catalog.files.temporary() as unused:
        folder = unused.with_suffix(".upload")  # Alone, so that nothing lies beside the file.
        folder.mkdir()
        try:
            digest = await _receive(call, folder / "upload")
            service.uploading[name] += 1
            try:
                call.at = await call.run(service.jobs, _import, call, address, folder, digest)
            finally:
                service.uploading -= {name: 1}  # pyright: ignore
                service.catalog.signals.announce(name)
        finally:
            await call.run(service.readers, shutil.rmtree, folder)
    return json_response(call.at._asdict())


async def _receive(call: Call, path: Path) -> str:
    hasher, pending = Hasher(), list[bytes]()

    def keep() -> None:
        for chunk in pending:
            hasher.update(chunk)
            file.write(chunk)
        pending.clear()

    with path.open("wb") as file:
        async for chunk in _bodies.chunks(call.request, call.settings, "max_upload_bytes"):
            pending.append(chunk)
            if len(pending) >= 256 or sum(map(len, pending)) >= CHUNK:
                await call.run(call.service.readers, keep)
        keep()
    return hasher.hexdigest()


def _import(call: Call, address: Address, folder: Path, digest: str) -> Committed:
    key, path = call.idempotency_key, folder / "upload"
    receipt = None if key is None else call.model.receipt(key, address.version, digest)
    arrival = Arrival(uploaded=True, receipt=receipt)
    try:
        source = as_source({})
        if path.stat().st_size:
            source = loader.open(path, mmap=False, max_bytes=call.settings.max_upload_bytes)
        with source:
            return import_version(call.service.catalog, address, source, arrival, None)
    except VarhouseError as error:
        # Damage in what was sent is the sender's to mend, and our paths are not theirs to know.
        sent = isinstance(error, DataLossError | NotFoundError)
        message = str(error).replace(str(path), "the upload").replace(f"{folder}/", "")
        message = message.replace("open it with a larger max_bytes", "raise max_upload_bytes")
        raise (InvalidArgumentError if sent else type(error))(message, error.details) from None


@routes.add(
    "PUT", _MODEL + "/labels/{label}", role="write", body=schemas.LabelTarget, answer=schemas.At
)
async def set_label(call: Call) -> Response:
    """Make a label follow a version, or pin a revision."""
    call.query(schemas.Query)
    target = await call.message(schemas.LabelTarget)
    label = call.model.name, call.path["label"], target.version, target.revision
    call.at = await call.run(call.service.writers, _names.set_label, call.service.catalog, *label)
    return json_response(call.at._asdict())


@routes.add("DELETE", _MODEL + "/labels/{label}", role="write")
async def remove_label(call: Call) -> Response:
    """Remove a label, never its target."""
    call.query(schemas.Query)
    await call.run(call.service.writers, call.model.remove_label, call.path["label"])
    return json_response({})


@routes.add("DELETE", _MODEL, role="admin")
@routes.add("DELETE", _MODEL + "/versions/{version}", role="admin")
async def delete(call: Call) -> Response:
    """Remove a whole model, or one version that has no label."""
    call.query(schemas.Query)  # So that `?version=2` cannot take the whole model.
    await call.run(call.service.writers, call.model.delete)
    return json_response({})
