"""Which tables of two Sources are the same one, and how they differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from ..choice import Choice
from ..pairing import Pairing
from ..source import Source
from ..spec import format_shape
from ._by_names import pair_by_names
from ._key_index import KeyIndex
from .comparison import entry_changes
from .contents import Contents
from .layout import Table
from .view import contents_of


@dataclass(frozen=True)
class TableDifference:
    """A table under its name in the first Source, or in the second if only that has it."""

    name: str
    kind: Literal["added", "removed", "retyped", "changed"]
    keys_added: int = 0
    keys_removed: int = 0
    keys_changed: int = 0


class TablePair(NamedTuple):
    first: Contents
    second: Contents

    @property
    def has_same_types(self) -> bool:
        return describe(self.first.table) == describe(self.second.table)


@dataclass
class TablePairing:
    """The readable tables that are chosen. One without a partner is listed only against a graph."""

    pairs: list[TablePair] = field(default_factory=list[TablePair])
    only_first: list[Table] = field(default_factory=list[Table])
    only_second: list[Table] = field(default_factory=list[Table])
    unplaced: dict[str, list[str]] = field(default_factory=dict[str, list[str]])
    """For a table that has no partner and no graph, the tables of the second that it could be."""
    unreadable: list[str] = field(default_factory=list[str])
    """The first's tables that cannot be read, where it has no graph and the second has tables."""

    def differences(self) -> Iterator[TableDifference]:
        yield from (TableDifference(table.name, "removed") for table in self.only_first)
        yield from (TableDifference(table.name, "added") for table in self.only_second)
        for pair in self.pairs:
            if not pair.has_same_types:
                yield TableDifference(pair.first.table.name, "retyped")
                continue
            changes = entry_changes(pair.first.read(), pair.second.read())
            added, changed, removed = (int(mask.sum()) for mask in changes)
            if added or changed or removed:
                yield TableDifference(pair.first.table.name, "changed", added, removed, changed)


def describe(table: Table) -> str:
    shape = format_shape(table.value_shape) if table.value_shape else ""
    return f"{table.key_dtype} -> {table.value_dtype}{shape}"


def pair_tables(first: Source, second: Source, variables: Pairing, choice: Choice) -> TablePairing:
    """Pair by the variables that hold them, by their place in the graphs, and last by name.

    A checkpoint has no tables of its own, but it may have the variables of the other side's.
    """
    forward = {a.name: b.name for a, b in variables.pairs}
    backward = {b: a for a, b in forward.items()}
    ours, theirs = (
        {name: table for name, table in source.tables.declared.items() if not table.unreadable}
        for source in (first, second)
    )
    found = TablePairing()

    def add(a: Table, b: Table) -> None:
        if _is_chosen(a, forward, choice) and _is_chosen(b, backward, choice):
            found.pairs.append(TablePair(contents_of(first, a), contents_of(second, b)))

    if first.graph is None or second.graph is None:
        for table in ours.values():
            if borrowed := _borrowed(table, forward, first, second):
                add(table, borrowed)
        for table in theirs.values():
            if borrowed := _borrowed(table, backward, second, first):
                add(borrowed, table)
        if first.graph is None:
            chosen = [table for table in ours.values() if _is_chosen(table, forward, choice)]
            static = [table for table in theirs.values() if not table.variables]
            named = pair_by_names(chosen, static, forward)
            for a, b in named:
                add(a, b)
            taken = {name for _, b in named for name in (b.name, *b.twins, *b.inverses)}
            free = [
                b.name for b in static if b.name not in taken and _is_chosen(b, backward, choice)
            ]
            if static:
                found.unreadable = [name for name in first.tables if name not in ours]
            found.unplaced = {a.name: free for a in chosen if a not in dict(named)}
        return found
    holders = {table.variables: name for name, table in theirs.items() if table.variables}
    by_variables = {
        name: holders.get(tuple(forward.get(held, "") for held in table.variables), "")
        for name, table in ours.items()
    }
    by_place = first.graph.table_counterparts(second.graph) if ours and theirs else {}
    for partners in (by_variables, by_place, {name: name for name in ours}):
        for name, other in partners.items():
            if name in ours and other in theirs:
                add(ours.pop(name), theirs.pop(other))
    found.only_first = [table for table in ours.values() if _is_chosen(table, forward, choice)]
    found.only_second = [table for table in theirs.values() if _is_chosen(table, backward, choice)]
    return found


def _is_chosen(table: Table, paired: dict[str, str], choice: Choice) -> bool:
    """A table goes with the variables that hold it or that it indexes."""
    if any(fnmatchcase(table.name, glob) for glob in choice.skip):
        return False
    if any(fnmatchcase(table.name, glob) for glob in choice.only):
        return True
    related = table.variables + table.indexes
    if related and (choice.only or choice.skip):
        return any(name in paired for name in related)
    return not choice.only


def _borrowed(table: Table, paired: dict[str, str], owner: Source, other: Source) -> Table | None:
    """The table as `other` holds it, if that has a like pair of variables."""
    if not table.variables or not all(name in paired for name in table.variables):
        return None
    mine = [owner.variables[name] for name in table.variables]
    held = [other.variables[paired[name]] for name in table.variables]
    specs = (
        [(info.dtype, len(info.shape), info.shape[1:]) for info in side] for side in (mine, held)
    )
    if next(specs) != next(specs) or held[0].shape[0] != held[1].shape[0]:
        return None
    return replace(table, variables=(held[0].name, held[1].name), index=KeyIndex())
