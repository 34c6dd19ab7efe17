"""What a SavedModel's graph holds besides its variables, found without TensorFlow."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from ...tensor import DataLossError, Source
from ...tensor.graph import GraphDifference, GraphState
from ..files import contents
from ._comparison import Comparison
from ._copies import constant_copies
from ._used import Used
from .saved_model import graph_file
from .schema import parse


def graph_state(source: Source) -> GraphState | None:
    """The state of the graph among a source's attachments, if it has one. This reads nothing."""
    file = graph_file(source)
    return _SavedModelState(source, file) if file else None


class _SavedModelState(GraphState):
    def __init__(self, source: Source, file: str) -> None:
        self._source = source
        self._file = file

    @cached_property
    def unread(self) -> frozenset[str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if not self._used.flow.signatures:
            return frozenset()
        variables = self._source.variables.values()
        weights = {info.name for info in variables if info.role == "weight"}
        in_graph = self._used.variables
        read = {name for op, name in in_graph.items() if op in self._used.read}
        return frozenset(weights.intersection(in_graph.values()) - read)

    @cached_property
    def copied(self) -> Mapping[str, str]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return constant_copies(self._source, self._used, self.unread)

    @cached_property
    def readers(self) -> Mapping[str, frozenset[str]]:  # pyright: ignore[reportIncompatibleMethodOverride]
        found: dict[str, set[str]] = defaultdict(set)
        for reader in self._used.read:
            for edge in reader.inputs:
                if edge.op in self._used.variables:
                    found[self._used.variables[edge.op]].add(reader.name)
        return {name: frozenset(readers) for name, readers in found.items()}

    def differences(self, other: GraphState) -> list[GraphDifference]:
        assert isinstance(other, _SavedModelState)
        return Comparison(self._used, other._used).differences

    def counterparts(self, other: GraphState) -> dict[str, str]:
        assert isinstance(other, _SavedModelState)
        comparison = Comparison(self._used, other._used)
        if comparison.has_other_operations:
            return {}
        mine, theirs = self._used.variables, other._used.variables
        forward: dict[str, set[str]] = defaultdict(set)
        backward: dict[str, set[str]] = defaultdict(set)
        for a, b in comparison.pairs:
            if a in mine and b in theirs:
                forward[mine[a]].add(theirs[b])
                backward[theirs[b]].add(mine[a])
        only = {name: min(found) for name, found in sorted(forward.items()) if len(found) == 1}
        return {name: found for name, found in only.items() if len(backward[found]) == 1}

    @cached_property
    def _used(self) -> Used:
        data = contents(self._source.attachments[self._file])
        model = parse("SavedModel", data, self._file, text=self._file.endswith("txt"))
        for meta in model.meta_graphs:
            if set(meta.meta_info_def.tags) == set(self._source.tags):
                return Used(self._source, meta)
        raise DataLossError(f"{self._file} has no meta graph tagged {sorted(self._source.tags)}")
