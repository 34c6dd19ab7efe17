"""Routes that read variables."""

from itertools import chain
from typing import Any

from starlette.responses import Response

from .. import loader
from ..storage._version import StoredRevision
from ..tensor import NotFoundError, TooLargeError, VariableInfo
from ..tensor.dtypes import Array
from ..tensor.records import info_to_json, signatures_to_json
from ..tensor.selection import Selection
from ..tensor.source import about
from ..wire import schemas
from ..wire.binary import NPY, RAW, encode_npy, encode_raw
from ._call import Call
from ._openapi import binary, headers
from ._responses import body_response, json_response, slow_response
from ._routing import Routes
from ._tensors import admit, answer_format, fetch, message_response

routes = Routes()
_TAR = "application/x-tar"
_FEW = 16


def etag(call: Call, changed_at: int) -> str:
    return f'"{call.service.catalog.identity[:8]}-{changed_at}"'


def listed_tags(header: str) -> list[str]:
    """The ETags in a header. Shells eat their quotes, so those are optional."""
    return ['"{}"'.format(tag.strip().removeprefix("W/").strip('"')) for tag in header.split(",")]


def _tensor(info: VariableInfo, value: Array) -> dict[str, Any]:
    return {"name": info.name, "dtype": info.dtype.name, "shape": value.shape, "value": value}


def _at(source: StoredRevision) -> dict[str, Any]:
    return {"version": source.version, "revision": source.revision}


@routes.add(
    "GET",
    "M/variables/{variable:path}",
    role="read",
    query=schemas.ReadQuery,
    answer=schemas.TensorAt,
    openapi={"parameters": headers("If-None-Match"), "responses": {"200": binary(NPY, RAW)}},
)
async def read_variable(call: Call) -> Response:
    """Read a variable, a slice of it or some of its rows."""
    query = call.query(schemas.ReadQuery)
    source = await call.source(query)
    info = source.variables[call.path["variable"]]
    with about(info.name):
        selection = Selection.of(query.slice, query.indices)
    format = answer_format(call, query.format)
    size = admit(call, [(info, selection)], format)
    tag = etag(call, source.changed_at(info.name))
    if (known := call.headers.get("if-none-match")) and tag in listed_tags(known):
        response = Response(status_code=304)
    else:
        value = await fetch(call, source, info.name, selection)
        if format == "json":
            response = await message_response(
                call, _at(source) | _tensor(info, value), format, size
            )
        else:
            with about(info.name):
                encoded = (encode_raw if format == "raw" else encode_npy)(value, info.dtype)
            response = body_response(*encoded)
    response.raw_headers += [(b"etag", tag.encode()), (b"vary", b"Accept")]
    return response


@routes.add(
    "POST",
    "M:read",
    role="read",
    query=schemas.ReadManyQuery,
    body=schemas.Reads,
    answer=schemas.Tensors,
    openapi={"responses": {"200": binary(RAW)}},
)
async def read_many(call: Call) -> Response:
    """Read several variables, slices or gathers, all from one revision."""
    query = call.query(schemas.ReadManyQuery)
    wanted = (await call.message(schemas.Reads)).variables
    if len(wanted) > (limit := call.settings.max_operations):
        raise TooLargeError(
            f"found {len(wanted)} reads, past the limit of {limit} (max_operations)"
        )
    source = await call.source(query)
    parts: list[tuple[VariableInfo, Selection]] = []
    for item in wanted:
        part = schemas.Part(name=item) if isinstance(item, str) else item
        with about(part.name):
            parts.append((source.variables[part.name], Selection.of(part.slice, part.indices)))
    format = answer_format(call, query.format)
    size = admit(call, parts, format) + 100 * len(parts)
    if len(parts) <= _FEW:
        values = [await fetch(call, source, info.name, selection) for info, selection in parts]
    else:
        reads = (source.read(info.name, slice=s.slice, indices=s.indices) for info, s in parts)
        values = await call.run(call.service.readers, lambda: list(reads))
    tensors = [_tensor(info, value) for (info, _), value in zip(parts, values, strict=True)]
    return await message_response(call, _at(source) | {"variables": tensors}, format, size)


@routes.add("GET", "M/variables", role="read", query=schemas.ListQuery, answer=schemas.VariableList)
async def list_variables(call: Call) -> Response:
    """List variables by name, with the version's signatures and other files."""
    query = call.query(schemas.ListQuery)
    source = await call.source(query)

    def described(name: str) -> dict[str, Any]:
        fields = {"name": name} | info_to_json(source.variables[name])
        fields["changed_at"] = source.changed_at(name)
        return fields | {"digest": source.digest(name)} if query.digests else fields

    def listing() -> Response:
        names = sorted(n for n in source if n.startswith(query.prefix) and n > (query.after or ""))
        page = names[: query.limit]
        return json_response(
            _at(source)
            | {
                "store": call.service.catalog.identity,
                "format": source.format,
                "tags": source.tags,
                "signatures": signatures_to_json(source.signatures),
                "attachments": {path: file.size for path, file in source.attachments.items()},
                "variables": list(map(described, page)),
                "next": page[-1] if len(page) < len(names) else None,
            }
        )

    return await call.run(call.service.jobs if query.digests else call.service.readers, listing)


@routes.add(
    "GET",
    "M/attachments/{path:path}",
    role="read",
    query=schemas.AtQuery,
    openapi={"responses": {"200": binary(RAW)}},
)
async def read_attachment(call: Call) -> Response:
    """Download one of the version's other files, such as its graph or an asset."""
    source = await call.source(call.query(schemas.AtQuery))
    if not (file := source.attachments.get(call.path["path"])):
        raise NotFoundError(f"no attachment {call.path['path']!r}; the variable list names them")
    chunks = iter(file.chunks())
    first = await call.run(call.service.jobs, lambda: next(chunks, b""))  # Verifies it all.
    fields = {"content-type": RAW, "content-length": str(file.size)}
    return slow_response(chain([first], chunks), fields, call.service.jobs)


@routes.add(
    "GET",
    "M/archive",
    role="read",
    query=schemas.AtQuery,
    openapi={"responses": {"200": binary(_TAR)}},
)
async def read_archive(call: Call) -> Response:
    """Download the version at a revision, as a tar of a model that TensorFlow can load."""
    source = await call.source(call.query(schemas.AtQuery))

    def start() -> Any:
        for name in source:  # Damage must show while it can still be told as an error.
            source.read(name)
        return loader.archive(source)

    chunks = await call.run(call.service.jobs, start)
    name = f"{call.path['model']}-{source.version}-{source.revision}.tar"
    fields = {"content-type": _TAR, "content-disposition": f'attachment; filename="{name}"'}
    return slow_response(chunks, fields, call.service.jobs)
