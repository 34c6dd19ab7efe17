"""What one revision changed, read from no more than the variables and rows that it touched."""

import math
from collections.abc import Iterator

import numpy as np

from ..tensor import Source, VariableInfo, diff
from ..tensor.dtypes import Array
from ..tensor.selection import Selection
from ..tensor.source import piece_length
from ..tensor.variables import Variables
from ._version import StoredRevision
from .records import Touched

_MEASURES = ("kind", "elements_changed", "rows_changed", "max_error", "new_non_finite")


def touched(before: StoredRevision | None, after: StoredRevision) -> list[str]:
    """The names that were written after `before` or, without one, by `after` itself, sorted."""
    if before is None:
        return sorted(name for name in after if after.changed_at(name) == after.revision)
    entries = after.owner.log.entries_between(before.revision, after.revision)
    names = {*before, *after} if entries is None else {entry.name for entry in entries}
    return sorted(name for name in names if _written(before, name) != _written(after, name))


def difference(before: StoredRevision | None, after: StoredRevision, name: str) -> Touched:
    """How a touched variable differs. With nothing `before`, it counts as added."""
    new = after.variables[name].spec if name in after.manifest else None
    if before is None or name not in before.manifest:
        return Touched(name, None, new, "added")
    old = before.variables[name].spec
    if new is None:
        return Touched(name, old, None, "removed")
    rows = _rows_of_delta(before, after, name)
    found = diff(_Part(before, name, rows), _Part(after, name, rows)).changed
    if not found:  # Written, but with the value that it had.
        return Touched(name, old, new, "changed", 0, 0, None, 0, [])
    measured = vars(found[0])
    first = found[0].first_rows if rows is None else rows[found[0].first_rows].tolist()
    return Touched(name, old, new, **{key: measured[key] for key in _MEASURES}, first_rows=first)


def _written(source: StoredRevision, name: str) -> int | None:
    return source.changed_at(name) if name in source.manifest else None


def _rows_of_delta(before: StoredRevision, after: StoredRevision, name: str) -> Array | None:
    """The only rows that can differ, if one delta tells and they are small enough to gather."""
    entry, info = after.entry(name), after.variables[name]
    width = math.prod(info.shape[1:])
    if not (entry.delta and info.shape and entry.parent == before.changed_at(name)):
        return None
    step = next(after.owner.log.deltas(entry, entry.parent, info.dtype), None)
    if not step or width > piece_length(info.dtype):
        return None
    return np.unique(step[1].indices // (width // step[1].values.shape[1]))


class _Part(Source):
    """One variable of a source, whose pieces hold only `rows`, if those are given."""

    def __init__(self, source: Source, name: str, rows: Array | None) -> None:
        self._source, self._rows = source, rows
        self._variables = Variables([source.variables[name]])

    @property
    def variables(self) -> Variables:
        return self._variables

    def _read(self, info: VariableInfo, selection: Selection) -> Array:
        return self._source._read(info, selection)

    def pieces(self, name: str) -> Iterator[Array]:
        if self._rows is None:
            yield from super().pieces(name)
            return
        info = self.variables[name]
        step = piece_length(info.dtype) // math.prod(info.shape[1:])
        for start in range(0, len(self._rows), step):
            yield self.read(name, indices=self._rows[start : start + step]).reshape(-1)
