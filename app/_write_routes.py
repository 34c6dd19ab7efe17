"""Routes that commit a revision."""

from functools import partial
from typing import Any

from starlette.responses import Response

from ..tensor import (
    DType,
    InvalidArgumentError,
    Operation,
    Source,
    StaleVariableError,
    TensorSpec,
    TooLargeError,
)
from ..tensor.source import about
from ..tensor.values import to_array
from ..wire import schemas
from ..wire.binary import HEADER_LENGTH, NPY, RAW, checked_tensor, decode_npy, raw_spec
from ._call import Call
from ._openapi import binary, headers
from ._read_routes import etag, listed_tags
from ._responses import json_response
from ._routing import Routes

routes = Routes()
_KEY = "Idempotency-Key"


@routes.add(
    "POST",
    "M:commit",
    role="write",
    query=schemas.WaitQuery,
    body=schemas.Commit,
    answer=schemas.At,
    openapi={"parameters": headers(_KEY)},
)
async def commit(call: Call) -> Response:
    """Apply operations in order: all of them, or none."""
    query = call.query(schemas.WaitQuery)
    _refuse_if_match(call)
    body = await call.message(schemas.Commit)
    if (count := len(body.operations)) > (limit := call.settings.max_operations):
        raise TooLargeError(f"found {count} operations, past the limit of {limit} (max_operations)")
    operations = [step.operation() for step in body.operations]
    options = body.if_revision, body.message, body.set_label, call.idempotency_key
    return json_response(await call.write(query, partial(call.model.apply, operations, *options)))


@routes.add(
    "PUT",
    "M/variables/{variable:path}",
    role="write",
    query=schemas.AssignQuery,
    body=schemas.Assignment,
    answer=schemas.At,
    openapi={
        "parameters": headers("If-Match", _KEY, "Varhouse-Dtype", "Varhouse-Shape"),
        "requestBody": binary(NPY, RAW),
    },
)
async def assign(call: Call) -> Response:
    """Assign a variable, a slice of it or some of its rows."""
    query, name = call.query(schemas.AssignQuery), call.path["variable"]
    with about(name):
        value = await _value(call)
    part: dict[str, Any] = {"slice": query.slice, "indices": query.indices}
    operation = Operation("assign", name, value, validate_shape=query.validate_shape, **part)
    expected = call.headers.get("if-match")

    def precondition(parent: Source) -> None:
        found = etag(call, parent.changed_at(name))
        if expected is not None and not {found, '"*"'} & {*listed_tags(expected)}:
            raise StaleVariableError(
                f"expected {name!r} to have ETag {expected}, found {found}; "
                "read it again, then retry"
            )

    work = partial(
        call.model.apply,
        [operation],
        idempotency_key=call.idempotency_key,
        precondition=precondition,
    )
    return json_response(await call.write(query, work))


async def _value(call: Call) -> Any:
    media_type = call.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == NPY:
        return decode_npy(await call.body())
    if media_type == RAW and HEADER_LENGTH not in call.headers:
        dtype, shape = raw_spec(call.headers)
        data = await call.body()
        return await call.sized(
            0 if dtype.itemsize > 1 else len(data), checked_tensor, data, dtype, shape
        )
    body = await call.message(schemas.Assignment)
    if body.dtype is None:
        if body.shape is not None:
            raise InvalidArgumentError("found a shape but no dtype; give both, or only the value")
        return body.value
    value = await call.sized(call.held, to_array, body.value, DType.of(body.dtype))
    if body.shape and not value.size and 0 in body.shape:
        return checked_tensor(b"", DType.of(body.dtype), tuple(body.shape))
    if problems := TensorSpec(None, body.shape).mismatches(DType.of(value.dtype), value.shape):
        raise InvalidArgumentError(f"the body's value and shape disagree: {problems[0]}")
    return value


@routes.add(
    "POST",
    "M:revert",
    role="write",
    query=schemas.WaitQuery,
    body=schemas.Revert,
    answer=schemas.At,
    openapi={"parameters": headers(_KEY)},
)
async def revert(call: Call) -> Response:
    """Commit a new revision that equals an earlier one."""
    query = call.query(schemas.WaitQuery)
    _refuse_if_match(call)
    body = await call.message(schemas.Revert)
    options = body.if_revision, body.message, call.idempotency_key
    work = partial(call.model.restore, body.revision, *options)
    return json_response(await call.write(query, work))


def _refuse_if_match(call: Call) -> None:
    if "if-match" in call.headers:
        raise InvalidArgumentError("If-Match applies to one variable; here, use if_revision")
