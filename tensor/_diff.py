"""Compare two Sources, of any formats, in pieces."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ._errors import InvalidArgumentError
from ._statistics import as_numbers
from .dtypes import Array
from .source import Progress, Source
from .spec import TensorSpec
from .variables import VariableInfo

_KERAS_FORMATS = {"keras_h5", "keras_v3"}
_POSITION = re.compile(r"\bvars/(?=\d+$)")


@dataclass
class Difference:
    """A variable that both sides have, under its name in the first.

    The counts are None if the values cannot be compared, as when the shapes differ. `max_error`
    is over the elements that are finite on both sides.
    """

    name: str
    kind: Literal["changed", "reshaped", "retyped"]
    before: TensorSpec
    after: TensorSpec
    elements_changed: int | None = None
    rows_changed: int | None = None
    max_error: float | None = None
    new_non_finite: int | None = None


@dataclass
class Diff:
    """True if there is a difference. `ignored` is training state that only one format keeps."""

    added: list[str] = field(default_factory=list[str])
    removed: list[str] = field(default_factory=list[str])
    changed: list[Difference] = field(default_factory=list[Difference])
    unchanged: list[str] = field(default_factory=list[str])
    ignored: list[str] = field(default_factory=list[str])

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def diff(
    a: Source,
    b: Source,
    *,
    atol: float | None = None,
    roles: Collection[str] = (),
    progress: Progress | None = None,
) -> Diff:
    """What changes from `a` to `b`, among the variables with these `roles`, or all.

    Values are compared bit for bit, or with `atol` as numbers that may differ by that much.
    """
    if atol is not None and not atol >= 0:
        raise InvalidArgumentError(f"atol must be zero or more, found {atol}")
    pairs, found = match(a, b, roles)
    for before, after in pairs:
        change = Difference(before.name, "changed", before.spec, after.spec)
        if before.dtype is not after.dtype:
            change.kind = "retyped"
        if before.shape != after.shape:
            change.kind = "reshaped"
        elif a.revision and b.revision and a.digest(before.name) == b.digest(after.name):
            pass  # A store knows its digests, so only what differs is downloaded.
        elif (before.dtype.kind == "string") == (after.dtype.kind == "string"):
            _measure(change, _in_step(a.pieces(before.name), b.pieces(after.name)), atol)
        if change.kind != "changed" or change.elements_changed:
            found.changed.append(change)
        else:
            found.unchanged.append(before.name)
        if progress:
            progress(before.nbytes)
    return found


def match(
    a: Source, b: Source, roles: Collection[str] = ()
) -> tuple[list[tuple[VariableInfo, VariableInfo]], Diff]:
    """The variables that are the same one on both sides, and a Diff that lists the others."""
    left, right = dict(a.variables.items()), dict(b.variables.items())
    partners: dict[str, VariableInfo] = {}

    def pair(name: str, other: VariableInfo | None) -> None:
        if other and name in left and other.name in right:
            del left[name]
            partners[name] = right.pop(other.name)

    # With the same keys it is the same structure, though Keras may have numbered its layers anew.
    if _keys(a) != _keys(b):
        for name in list(left):
            pair(name, right.get(name))
    for info in list(left.values()):
        for label in (*info.keys, info.name):
            pair(info.name, b.variables.get(label))
    is_keras = bool({a.format, b.format} & _KERAS_FORMATS)
    if is_keras:  # Whether a model's name is in its weights' names depends on how it was built.
        for name in list(left):
            pair(name, right.get(name.partition("/")[2]))
        for other in list(right.values()):
            pair(other.name.partition("/")[2], other)
    if is_keras and a.format != b.format:
        for in_scope in (True, False):
            for name, other in _by_elimination(left.values(), right.values(), in_scope):
                pair(name, other)

    found = Diff()
    for alone, names in ((left, found.removed), (right, found.added)):
        for info in alone.values():
            if not roles or info.role in roles:
                is_state = is_keras and a.format != b.format and info.role != "weight"
                (found.ignored if is_state else names).append(info.name)
    pairs = [(info, partners[name]) for name, info in a.variables.items() if name in partners]
    return [(x, y) for x, y in pairs if not roles or x.role in roles or y.role in roles], found


def _keys(source: Source) -> set[str]:
    return {key for info in source.variables.values() for key in info.keys}


def _by_elimination(
    left: Iterable[VariableInfo], right: Iterable[VariableInfo], in_scope: bool
) -> list[tuple[str, VariableInfo]]:
    """Pair a weight that Keras kept only by position with the one weight left that it could be."""
    alike: dict[object, tuple[list[VariableInfo], list[VariableInfo]]] = {}
    for side, infos in enumerate((left, right)):
        for info in infos:
            if info.role == "weight":
                scope = _POSITION.sub("", info.name).rpartition("/")[0] if in_scope else ""
                alike.setdefault((scope, info.spec), ([], []))[side].append(info)
    pairs = [(xs[0], ys[0]) for xs, ys in alike.values() if len(xs) == len(ys) == 1]
    return [(x.name, y) for x, y in pairs if _POSITION.search(x.name) or _POSITION.search(y.name)]


def _in_step(left: Iterator[Array], right: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """Pair up pieces, whose lengths differ when their dtypes do."""
    rest = np.empty(0)
    for piece in left:
        while piece.size:
            rest = rest if rest.size else next(right)
            size = min(piece.size, rest.size)
            yield piece[:size], rest[:size]
            piece, rest = piece[size:], rest[size:]
    next(right, None)  # Damage may show only at the end.


def _measure(change: Difference, pairs: Iterator[tuple[Array, Array]], atol: float | None) -> None:
    width = int(np.prod([size or 0 for size in (change.before.shape or ())[1:]]))
    elements = rows = non_finite = start = 0
    last_row = -1
    for x, y in pairs:
        at = _unequal(x, y)
        if at.size and x.dtype != object:
            is_exact = atol is None and x.dtype == y.dtype
            old, new = as_numbers(x[at]), as_numbers(y[at])
            error, finite = _distance(old, new), np.isfinite(old) & np.isfinite(new)
            same = np.where(
                finite, error <= (atol or 0), (old == new) | np.isnan(old) & np.isnan(new)
            )
            if finite.any():
                change.max_error = max(change.max_error or 0.0, float(error[finite].max()))
            non_finite += int(np.count_nonzero(np.isfinite(old) & ~np.isfinite(new)))
            at = at if is_exact else at[~same]
        if at.size:
            touched = (at + start) // width
            rows += int(np.count_nonzero(np.diff(touched, prepend=last_row)))
            elements, last_row = elements + at.size, touched[-1]
        start += x.size
    change.elements_changed, change.rows_changed, change.new_non_finite = elements, rows, non_finite


def _unequal(x: Array, y: Array) -> Array:
    """The positions whose bits differ."""
    if x.dtype != y.dtype:
        return np.arange(x.size)
    if x.dtype == object:
        return np.flatnonzero(x != y)
    word = f"u{min(x.itemsize, 8)}"
    differs = np.ascontiguousarray(x).view(word) != np.ascontiguousarray(y).view(word)
    return np.flatnonzero(differs if differs.size == x.size else differs[::2] | differs[1::2])


def _distance(old: Array, new: Array) -> Array:
    if np.result_type(old, new).kind in "iu":  # Exact, where float64 would round both the same.
        return np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
    with np.errstate(all="ignore"):
        wide = np.result_type(old, new, np.float64)
        return np.abs(old.astype(wide) - new.astype(wide)).clip(max=np.finfo(np.float64).max)
