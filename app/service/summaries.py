"""Actions that reduce a variable on the server. Each also returns the variable's own name."""

from ... import tensor
from ...tensor.non_finite import next_non_finite
from ._waiting import source_of
from .call import Call, needs


@needs("read")
async def statistics(call: Call, name: str) -> tuple[str, tensor.Statistics]:
    source = await source_of(call)
    return source.variables[name].name, await call.job(tensor.statistics, source, name)


@needs("read")
async def heat_map(call: Call, name: str, *, rows: int, columns: int) -> tuple[str, tensor.HeatMap]:
    source = await source_of(call)
    own_name = source.variables[name].name
    return own_name, await call.job(tensor.heat_map, source, name, rows=rows, columns=columns)


@needs("read")
async def find_non_finite(
    call: Call, name: str, *, start: int, columns: range | None
) -> tuple[str, tuple[int, ...] | None]:
    source = await source_of(call)
    own_name = source.variables[name].name
    return own_name, await call.job(next_non_finite, source, name, start=start, columns=columns)
