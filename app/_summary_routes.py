"""Routes that reduce values on the server, so that nobody has to download them."""

from dataclasses import asdict
from typing import Any

from starlette.responses import Response

from ..storage._difference import difference, touched
from ..storage._log import expired
from ..tensor import InvalidArgumentError, Source, TensorSpec, heat_map, statistics
from ..tensor.records import spec_to_json
from ..wire import summaries as schemas
from ._call import Call
from ._responses import json_response
from ._routing import Routes

routes = Routes()


async def _variable(call: Call, query: schemas.SummaryQuery) -> tuple[Source, str]:
    if query.name is not None and call.path["variable"]:
        raise InvalidArgumentError("found a name in both the path and the query; give one of them")
    source = await call.source(query)
    return source, source.variables[query.name or call.path["variable"]].name


def _answer(source: Source, fields: dict[str, Any]) -> Response:
    return json_response({"version": source.version, "revision": source.revision} | fields)


@routes.add(
    "GET",
    "M/statistics/{variable:path}",
    role="read",
    query=schemas.SummaryQuery,
    answer=schemas.Statistics,
)
async def read_statistics(call: Call) -> Response:
    """The minimum, maximum and mean of a variable's finite values, and their histogram."""
    source, name = await _variable(call, call.query(schemas.SummaryQuery))
    found = await call.run(call.service.jobs, statistics, source, name)
    return _answer(source, {"name": name} | asdict(found))


@routes.add(
    "GET",
    "M/heatmap/{variable:path}",
    role="read",
    query=schemas.HeatMapQuery,
    answer=schemas.HeatMap,
)
async def read_heat_map(call: Call) -> Response:
    """The minimum, maximum, mean and non-finite count of each block of a variable."""
    query = call.query(schemas.HeatMapQuery)
    source, name = await _variable(call, query)

    def reduce() -> Response:
        found = heat_map(source, name, rows=query.rows, columns=query.columns)
        return _answer(source, {"name": name} | vars(found))

    return await call.run(call.service.jobs, reduce)


@routes.add("GET", "M/diff", role="read", query=schemas.DiffQuery, answer=schemas.RevisionDiff)
async def read_diff(call: Call) -> Response:
    """What a revision changed, variable by variable.

    It is compared with the nearest earlier revision that is kept. If there is none, `previous` is
    null, and what it wrote counts as added.
    """
    query, catalog = call.query(schemas.DiffQuery), call.service.catalog
    head = await call.head(query)
    model = call.service.model(head.model, head.version, None)

    def compare() -> Response:
        history = model.revisions(before=head.revision + 1, limit=2)
        if not history or history[0].revision != head.revision:
            raise expired(head.model, head.revision)
        own, previous = history[0], history[1].revision if history[1:] else None
        before = catalog.open(head._replace(revision=previous)) if previous else None
        after = catalog.open(head)
        names = touched(before, after)
        rest = [name for name in names if name > query.after]
        page = [difference(before, after, name) for name in rest[: query.limit]]
        listed = [vars(d) | {"before": _spec(d.before), "after": _spec(d.after)} for d in page]
        fields = {"time": own.time, "message": own.message, "previous": previous}
        last = page[-1].name if len(page) < len(rest) else None
        return _answer(after, fields | {"changed": len(names), "variables": listed, "next": last})

    return await call.run(call.service.jobs, compare)


def _spec(spec: TensorSpec | None) -> dict[str, Any] | None:
    return spec and spec_to_json(spec)
