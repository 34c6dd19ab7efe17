"""The variables of a network in this process."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from ...tensor import Source, VariableInfo
from ...tensor.buffers import read_only
from ...tensor.dtypes import Array
from ...tensor.identity import Structure
from ...tensor.selection import Selection
from ...tensor.source import about
from ...tensor.variables import Variables


@dataclass(frozen=True)
class LiveVariable:
    info: VariableInfo
    read: Callable[[], Array]
    write: Callable[[Array], object]


class LiveSource(Source):
    """Reads and writes a network's variables one at a time, wherever its framework keeps them.

    Unlike other Sources it changes when the network does, and an array may share the network's
    memory. So it belongs to the thread that runs the network, and lasts for one call.
    """

    def __init__(self, variables: Iterable[LiveVariable]) -> None:
        self._live = {variable.info.name: variable for variable in variables}
        self._variables = Variables(variable.info for variable in self._live.values())

    @property
    def variables(self) -> Variables:
        return self._variables

    @cached_property
    def structure(self) -> Structure:  # pyright: ignore[reportIncompatibleMethodOverride]
        """A network's optimizer and metrics are not part of it."""
        return replace(super().structure, omits_state=True)

    def write(self, name: str, value: Array) -> None:
        """Copy in a value that is known to fit."""
        self._live[name].write(value)

    def _read(self, info: VariableInfo, selection: Selection) -> Array:
        with about(info.name):
            return read_only(selection.take(self._live[info.name].read()))
