"""Work out the one commit that makes a model's variables and tables equal a checkpoint's."""

from dataclasses import dataclass, replace

import numpy as np

from ..tensor import DType, Operation, Source, VariableInfo
from ..tensor.choice import Choice
from ..tensor.notices import some_of, warn
from ..tensor.pairing import Pairing, pair
from ..tensor.replacing import frozen_copies, graph_misfits, misfits, refuse, warn_of_unread
from ..tensor.source import Progress
from ..tensor.tables.comparison import table_operations
from ..tensor.tables.layout import Entries
from ..tensor.tables.pairing import TablePairing, pair_tables


@dataclass(frozen=True)
class Match:
    """What a source's state replaces in a model. The variables that hold a table go with it."""

    variables: list[tuple[VariableInfo, VariableInfo]]
    tables: TablePairing
    by_position: list[str]

    def warn_of_doubts(self) -> None:
        if self.by_position:
            warn(
                f"the files do not name {some_of(self.by_position)}, so their positions paired "
                "them; if the model's layers were reordered, revert and use --rename"
            )
        if self.tables.unplaced:
            names = some_of(list(self.tables.unplaced))
            warn(f"the model has no table for {names}, so that vocabulary is left out")
        if self.tables.unreadable:
            warn(
                f"the source's {some_of(self.tables.unreadable)} cannot be read, so the model "
                "keeps its own vocabulary; if that has changed, push a SavedModel"
            )


def checked_match(source: Source, target: Source, pairing: Pairing, choice: Choice) -> Match:
    """Raises one error for all that does not fit. Only weights need be on both sides."""
    pairing = replace(
        pairing,
        only_first=[info for info in pairing.only_first if info.role == "weight"],
        only_second=[info for info in pairing.only_second if info.role == "weight"],
        ambiguous={
            name: candidates
            for name, candidates in pairing.ambiguous.items()
            if source.variables[name].role == "weight"
        },
    )
    tables = pair_tables(source, target, pairing, choice)
    refuse(misfits(source, target, pairing, tables) + graph_misfits(source, target))
    held = {name for pair in tables.pairs for name in pair.second.table.variables}
    variables = [(found, wanted) for found, wanted in pairing.pairs if wanted.name not in held]
    return Match(variables, tables, pairing.by_position)


def claim(name: str, dtype: DType) -> Operation:
    """A write that changes nothing, after which a branch no longer follows its main line there."""
    return Operation("assign", name, np.empty(0, dtype.numpy), elements=np.empty(0, int))


def claim_table(name: str, entries: Entries) -> Operation:
    return Operation("remove", name, keys=entries.keys[:0])


def plan_push(
    source: Source,
    target: Source,
    choice: Choice,
    progress: Progress | None,
    *,
    claiming: bool = False,
) -> list[Operation]:
    """Operations on the variables and tables that differ and, if `claiming`, on the others too."""
    match = checked_match(source, target, pair(source, target, choice), choice)
    changed: dict[str, str] = {}
    for found, wanted in match.variables:
        if source.digest(found.name) != target.digest(wanted.name):
            changed[wanted.name] = found.name
        if progress:
            progress(found.nbytes)
    refuse(frozen_copies(target, list(changed)))
    warn_of_unread(target, list(changed))
    if changed:
        match.warn_of_doubts()
    resized = {b.name for a, b in match.variables if a.shape != b.shape}
    _warn_of_kept_vocabularies(target, match.tables, resized)
    operations = [
        Operation("assign", name, source[origin], validate_shape=name not in resized)
        for name, origin in changed.items()
    ]
    for new, old in match.tables.pairs:
        entries = old.read()
        operations += table_operations(old.table.name, entries, new.read())
        if claiming:
            operations.append(claim_table(old.table.name, entries))
    if claiming:
        equal = (info for _, info in match.variables if info.name not in changed)
        operations += [claim(info.name, info.dtype) for info in equal if not info.read_only]
    return operations


def _warn_of_kept_vocabularies(target: Source, tables: TablePairing, resized: set[str]) -> None:
    carried = {pair.second.table.name for pair in tables.pairs}
    declared = target.tables.declared.values() if resized else ()
    kept = [t.name for t in declared if t.name not in carried and resized.intersection(t.indexes)]
    if kept:
        warn(
            f"the rows that {some_of(kept)} points at have another length, but the push brings no "
            "vocabulary; if that has changed too, push a SavedModel"
        )
