"""What is known of variables without reading them, and how their names resolve."""

import difflib
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Literal, Protocol

from ...base import InvalidArgumentError, NotFoundError, cached_property
from ..arrays import Array, DType, PartialShape, Shape, TensorSpec
from ._identity import Identity

Role = Literal["weight", "optimizer", "other"]

HIDDEN = ".varhouse/tables/"
"""A store keeps the changes of lookup tables in variables whose names start with this."""
PRIVATE = ".varhouse/rows/"
"""Only commits use these, such as an optimizer's state. No listing, feed or export has them."""

TRAINING = ".varhouse/trainer/"
"""A trainer keeps its state, and its optimizer's variables, under names that start with this."""
STATE, OPTIMIZER = f"{TRAINING}state", f"{TRAINING}optimizer"

_NAMES_COMPARED = 8  # difflib needs up to half a millisecond for a long name.
_NEIGHBOURS = 32
_COMPARED_LENGTH = 120
_MAX_NAME_BYTES = 2000  # PostgreSQL cannot index much longer ones.


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def is_private(name: str) -> bool:
    return name.startswith(PRIVATE)


def private_name(owner: str, part: str) -> str:
    """Return the name of what commits keep for a variable or a table."""
    return f"{PRIVATE}{owner}/{part}"


def is_training(name: str) -> bool:
    return name.startswith(TRAINING)


def is_stores_own(name: str) -> bool:
    return name.startswith((HIDDEN, PRIVATE, TRAINING))


def is_optimizers(name: str) -> bool:
    return name.startswith(OPTIMIZER)


def is_followed(name: str, *, state: bool, optimizer: bool) -> bool:
    """Whether a follower gets this variable, if it has asked for a trainer's as they say."""
    return optimizer if is_optimizers(name) else state or not is_training(name)


def shown_name(name: str) -> str:
    """Return a variable's name or, for a hidden or private variable, its owner's."""
    is_own = name.startswith((HIDDEN, PRIVATE))
    return name.split("/", 2)[2].rpartition("/")[0] if is_own else name


def check_variable_name(name: str) -> None:
    for own in filter(name.startswith, (HIDDEN, PRIVATE, TRAINING)):
        if not is_optimizers(name):  # A publisher creates those.
            raise InvalidArgumentError(f"names in {own} are the store's own; choose another name")
    data = name.encode(errors="replace")
    if not 0 < len(data) <= _MAX_NAME_BYTES or b"\0" in data or data.decode() != name:
        raise InvalidArgumentError(
            f"{name[:100]!r} cannot name a variable: expected 1 to {_MAX_NAME_BYTES} bytes of "
            "UTF-8 with no NUL; choose another name"
        )


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all or one per index of `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int = 0


@dataclass(slots=True, unsafe_hash=True)  # Not frozen: that triples the cost of making one.
class VariableInfo:
    """A variable without its value.

    `keys` are what its file stores it under. `declared_shape` is what a new value must fit.
    `in_graph` says that a graph restores it, so it can be neither destroyed nor declared anew.
    `read_only` marks a stored entry that is no variable, such as a lookup table's keys.
    `created` marks one that a commit added, `unread` a stored weight that no signature reads.
    `resized` marks one that a commit gave another length than its graph declares.
    `identity` has what a file told for pairing, where no attachment keeps that.

    `role` is its purpose: `weight`, `optimizer` or `other`.
    """

    name: str
    keys: tuple[str, ...]
    dtype: DType
    shape: Shape
    declared_shape: PartialShape
    role: Role = "weight"
    in_graph: bool = False
    read_only: bool = False
    quantization: Quantization | None = None
    created: bool = False
    unread: bool = False
    identity: Identity | None = None
    resized: bool = False

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in memory; 0 for strings, whose length only a read can tell."""
        return self.size * self.dtype.itemsize


class Variables(Mapping[str, VariableInfo]):
    """Variables by name. A stored key resolves too, and wins over a name.

    A hidden or private variable, or one for `training`, resolves, but only `stored` lists it.
    """

    def __init__(self, infos: Iterable[VariableInfo] = ()) -> None:
        self._stored = {info.name: info for info in infos}

    @cached_property
    def hidden(self) -> Mapping[str, VariableInfo]:
        return {name: info for name, info in self._stored.items() if name.startswith(HIDDEN)}

    @cached_property
    def private(self) -> Mapping[str, VariableInfo]:
        return {name: info for name, info in self._stored.items() if name.startswith(PRIVATE)}

    @cached_property
    def training(self) -> Mapping[str, VariableInfo]:
        return {name: info for name, info in self._stored.items() if name.startswith(TRAINING)}

    @cached_property
    def _by_name(self) -> dict[str, VariableInfo]:
        unlisted = {*self.hidden, *self.private, *self.training}
        if not unlisted:
            return self._stored
        return {name: info for name, info in self._stored.items() if name not in unlisted}

    @cached_property
    def _by_any(self) -> dict[str, VariableInfo]:
        return self._stored | {key: info for info in self._stored.values() for key in info.keys}

    @cached_property
    def _speller(self) -> "_Speller":
        return _Speller(self._by_name)

    def __getitem__(self, name: str) -> VariableInfo:
        found = self._by_any.get(name)
        if found is None:
            raise self.not_found(name)
        return found

    def not_found(self, name: str, *, suggesting: bool = True) -> NotFoundError:
        """Return the error for an unknown name. A suggestion costs about a millisecond."""
        hint = self._speller.suggest(name) if suggesting else None
        if hint is None:
            hint = f"list the {len(self)} there are with `varhouse ls`"
        return NotFoundError(f"no variable named {name!r}; {hint}", [{"name": name}])

    def get(self, name: str, default: Any = None) -> Any:
        return self._by_any.get(name, default)  # Without the cost of a suggestion.

    def __contains__(self, name: object) -> bool:
        return name in self._by_any

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        shown = [f"{v.name!r}: {TensorSpec(v.dtype, v.shape)}" for v in islice(self.values(), 20)]
        rest = len(self) - len(shown)
        return f"Variables({', '.join(shown)}{f', and {rest:,} more' if rest else ''})"

    def values(self) -> ValuesView[VariableInfo]:
        return self._by_name.values()

    def stored(self) -> ValuesView[VariableInfo]:
        """Return all variables, the hidden and private ones too."""
        return self._stored.values()

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self._by_name.values())

    def updated(self, infos: Mapping[str, VariableInfo | None]) -> "Variables":
        """Return these variables with some replaced, added or, for None, removed."""
        if list(map(self._stored.get, infos)) == list(infos.values()):
            return self
        return Variables(info for info in {**self._stored, **infos}.values() if info)


def suggest(name: str, names: Iterable[str]) -> str | None:
    """Return a "did you mean" question with the nearest of `names`, or None if none is near."""
    return _Speller(names).suggest(name)


class _Speller:
    """Suggests near names at a cost that does not grow with their number. It never changes.

    A slip leaves a name's start or its end intact, so the right name is among the neighbours in
    one of two sorted lists: of the names, and of the names spelt backwards.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._forwards = sorted(names)
        self._backwards = sorted(name[::-1] for name in self._forwards)

    def suggest(self, name: str) -> str | None:
        wanted = name.removesuffix(":0")[:_MAX_NAME_BYTES]
        neighbours = set(_around(wanted, self._forwards))
        neighbours.update(other[::-1] for other in _around(wanted[::-1], self._backwards))
        wanted = wanted[-_COMPARED_LENGTH:]
        pairs = _letter_pairs(wanted)
        likely = sorted(neighbours, key=lambda other: (len(pairs ^ _letter_pairs(other)), other))
        ends = {other[-_COMPARED_LENGTH:]: other for other in reversed(likely[:_NAMES_COMPARED])}
        nearest = [ends[end] for end in difflib.get_close_matches(wanted, ends)]
        if not nearest:
            nearest = [other for other in likely if wanted in other][:3]
        return f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else None


def _around(name: str, names: list[str]) -> list[str]:
    at = bisect_left(names, name)
    return names[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]


def _letter_pairs(name: str) -> set[tuple[str, str]]:
    return set(pairwise(name[-_COMPARED_LENGTH:]))


class Readable(Protocol):
    """The part of a Source that lists and reads variables. Tables are built on it."""

    @property
    def variables(self) -> Variables: ...

    def read(self, name: str, *, indices: Any = None) -> Array: ...

    def __contains__(self, name: object, /) -> bool: ...
