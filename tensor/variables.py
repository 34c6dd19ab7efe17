"""What is known of variables without reading them, and how their names resolve."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from ._errors import InvalidArgumentError, NotFoundError
from .dtypes import DType
from .spec import PartialShape, Shape, TensorSpec

Role = Literal["weight", "optimizer", "other"]

_NAMES_COMPARED = 2000  # difflib needs about 20 microseconds a name.
_MAX_NAME_BYTES = 2000  # PostgreSQL cannot index much longer ones.


def check_variable_name(name: str) -> None:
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
    """Variables by name. A stored key resolves too, and wins over a name."""

    def __init__(self, infos: Iterable[VariableInfo] = ()) -> None:
        self._by_name = {info.name: info for info in infos}

    @cached_property
    def _by_any(self) -> dict[str, VariableInfo]:
        return self._by_name | {key: info for info in self._by_name.values() for key in info.keys}

    def __getitem__(self, name: str) -> VariableInfo:
        if found := self._by_any.get(name):
            return found
        hint = suggest(name, self._by_name) or f"list the {len(self)} there are with `varhouse ls`"
        raise NotFoundError(f"no variable named {name!r}; {hint}", [{"name": name}])

    def get(self, name: str, default: Any = None) -> Any:
        return self._by_any.get(name, default)  # Without the cost of a suggestion.

    def __contains__(self, name: object) -> bool:
        return name in self._by_any

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def values(self) -> ValuesView[VariableInfo]:
        return self._by_name.values()

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self._by_name.values())

    def updated(self, infos: Mapping[str, VariableInfo | None]) -> "Variables":
        """These variables with some replaced, added or, for None, removed."""
        if all(self._by_name.get(name) == info for name, info in infos.items()):
            return self
        return Variables(info for info in {**self._by_name, **infos}.values() if info)


def suggest(name: str, names: Iterable[str]) -> str | None:
    """The question that offers the nearest of `names`, if any is near."""
    wanted = name.removesuffix(":0")[:200]
    likely = sorted(names, key=lambda n: (n[:4] != wanted[:4], n[-4:] != wanted[-4:]))
    nearest = difflib.get_close_matches(wanted, likely[:_NAMES_COMPARED])
    nearest = nearest or list(islice((n for n in likely if wanted in n), 3))
    return f"did you mean {' or '.join(map(repr, nearest))}?" if nearest else None
