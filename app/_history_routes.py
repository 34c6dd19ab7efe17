"""Routes that list a version's revisions, and feed its changes to followers."""

import asyncio
from typing import Any

from starlette.responses import Response

from ..runtime import Change
from ..storage._catalog import Head
from ..storage._feed import changes_since
from ..tensor.records import info_to_json
from ..wire import schemas
from ..wire.binary import RAW, Body, encode_framed, encode_json
from ._bodies import check_size
from ._call import Call
from ._openapi import binary
from ._responses import body_response, json_response
from ._routing import Routes
from ._tensors import answer_format, json_size

routes = Routes()


@routes.add(
    "GET",
    "M/changes",
    role="read",
    query=schemas.ChangesQuery,
    answer=schemas.ChangeList,
    openapi={"responses": {"200": binary(RAW)}},
)
async def changes(call: Call) -> Response:
    """What changed after a revision, waiting up to `timeout` for anything to.

    If `reset` is set, no changes lead from that revision to this one: read everything anew.
    """
    query, model = call.query(schemas.ChangesQuery), call.model
    head = await call.wait(lambda: model.news(query.since, query.store), query.timeout)
    head = head or await call.head(schemas.WaitQuery(timeout=0))
    call.at = head.version, head.revision
    # A commit wakes all followers at once, and most of them need the same answer.
    key = head, query.since, query.store, answer_format(call, query.format)
    shared = call.service.shared_answers
    if key not in shared:
        shared[key] = asyncio.ensure_future(call.run(call.service.readers, _encode, call, *key))
        shared[key].add_done_callback(lambda _: shared.pop(key))
    return body_response(*await asyncio.shield(shared[key]))


def _encode(
    call: Call, head: Head, since: int, store: str | None, format: str
) -> tuple[Body, dict[str, str]]:
    found = changes_since(call.service.catalog, head, since, store)
    content = vars(found) | {"changes": list(map(_change, found.changes))}
    if format != "json":
        return encode_framed(content)
    arrays = (change.delta.values if change.delta else change.value for change in found.changes)
    size = json_size(array.shape for array in arrays if array is not None)
    check_size(size, "the answer as JSON", call.settings, "max_json_bytes")
    return encode_json(content)


def _change(change: Change) -> dict[str, Any]:
    info = change.info and info_to_json(change.info)
    fields = {"name": change.name, "revision": change.revision, "variable": info}
    if change.delta:
        return fields | {"kind": "delta"} | vars(change.delta)
    return fields | ({"kind": "value", "value": change.value} if info else {"kind": "removed"})


@routes.add(
    "GET", "M/revisions", role="read", query=schemas.RevisionsQuery, answer=schemas.RevisionList
)
async def revisions(call: Call) -> Response:
    """List the revisions that are kept, newest first."""
    query = call.query(schemas.RevisionsQuery)
    head = await call.head(query)
    model = call.service.model(head.model, head.version, None)
    before = min(head.revision + 1, query.before if query.before is not None else head.revision + 1)
    found = await call.run(call.service.readers, model.revisions, before=before, limit=query.limit)
    return json_response({"version": head.version, "revision": head.revision, "revisions": found})
