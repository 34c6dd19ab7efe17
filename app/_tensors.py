"""Read tensors for an answer and encode them, within the limits."""

import math
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from ..storage._version import StoredRevision
from ..tensor import VariableInfo
from ..tensor.dtypes import Array
from ..tensor.selection import Selection
from ..tensor.source import about
from ..tensor.spec import Shape
from ..wire.binary import JSON, NPY, RAW, encode_framed, encode_json
from ._bodies import check_size
from ._call import Call
from ._responses import body_response

_FORMATS = {JSON: "json", NPY: "npy", RAW: "raw"}
_JSON_BYTES_PER_ELEMENT = 12


def answer_format(call: Call, asked: str | None) -> str:
    """`asked`, or else the format that Accept ranks highest; JSON if it names none of ours."""
    if asked:
        return asked
    ranked: list[tuple[float, str]] = []
    for item in call.headers.get("accept", "").lower().replace(" ", "").split(","):
        media_type, _, quality = item.partition(";q=")
        if media_type in _FORMATS:
            weight = float(quality) if quality.replace(".", "", 1).isdecimal() else 1.0
            ranked.append((weight, _FORMATS[media_type]))
    weight, best = max(ranked, key=lambda pair: pair[0], default=(0, ""))
    return best if weight else "json"


def json_size(shapes: Iterable[Shape]) -> int:
    """About how long these tensors are as JSON. Even an empty one can have many brackets."""
    return sum(math.prod(n or 1 for n in shape) for shape in shapes) * _JSON_BYTES_PER_ELEMENT


def admit(call: Call, parts: Iterable[tuple[VariableInfo, Selection]], format: str) -> int:
    """Check the parts against their variables and the limits. Returns their size as JSON, or 0."""
    shapes: list[Shape] = []
    copied = 0
    for info, selection in parts:
        with about(info.name):
            shapes.append(selection.shape_in(info.shape))
        size = math.prod(shapes[-1]) * (info.dtype.itemsize or 64)
        # Large slices and whole values are streamed from the store's own memory.
        copied += size if selection.indices is not None else min(size, 256 << 10)
    check_size(copied, "what this read gathers", call.settings, "max_body_bytes")
    text = json_size(shapes) if format == "json" else 0
    check_size(text, "the answer as JSON", call.settings, "max_json_bytes")
    call.hold(copied + text)
    return text


async def fetch(call: Call, source: StoredRevision, name: str, selection: Selection) -> Array:
    value = source.peek(name, selection)
    if value is not None:
        call.service.metrics.hits.inc()
        return value
    call.service.metrics.misses.inc()
    if selection.is_whole:  # Requests for one cold value share one load.
        return await call.model.futures(source).load_variable(name)[1]
    return await call.run(
        call.service.readers, source.read, name, slice=selection.slice, indices=selection.indices
    )


async def message_response(call: Call, content: Any, format: str, size: int) -> Response:
    """`content`, which holds arrays, as JSON or as a JSON header followed by their bytes."""
    encode = encode_json if format == "json" else encode_framed
    return body_response(*await call.sized(size, encode, content))
