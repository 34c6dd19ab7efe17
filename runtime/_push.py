"""Work out the one commit that makes a model's variables and tables equal a checkpoint's."""

from ..tensor import Operation, Source
from ..tensor.choice import Choice
from ..tensor.notices import some_of, warn
from ..tensor.pairing import pair
from ..tensor.replacing import frozen_copies, graph_misfits, misfits, refuse, warn_of_unread
from ..tensor.source import Progress
from ..tensor.tables.comparison import table_operations
from ..tensor.tables.pairing import TablePairing, pair_tables


def plan_push(
    source: Source, target: Source, choice: Choice, progress: Progress | None
) -> list[Operation]:
    """Operations on the variables and tables that differ. Only weights need be on both sides."""
    pairing = pair(source, target, choice)
    pairing.only_first = [info for info in pairing.only_first if info.role == "weight"]
    pairing.only_second = [info for info in pairing.only_second if info.role == "weight"]
    for name in list(pairing.ambiguous):
        if source.variables[name].role != "weight":
            del pairing.ambiguous[name]
    tables = pair_tables(source, target, pairing, choice)
    refuse(misfits(source, target, pairing, tables) + graph_misfits(source, target))
    held = {name for pair in tables.pairs for name in pair.second.table.variables}

    changed: dict[str, str] = {}
    for found, wanted in pairing.pairs:
        if wanted.name not in held and source.digest(found.name) != target.digest(wanted.name):
            changed[wanted.name] = found.name
        if progress:
            progress(found.nbytes)
    refuse(frozen_copies(target, list(changed)))
    warn_of_unread(target, list(changed))
    if changed and pairing.by_position:
        warn(
            f"the files do not name {some_of(pairing.by_position)}, so their positions paired "
            "them; if the model's layers were reordered, revert and use --rename"
        )
    resized = {b.name for a, b in pairing.pairs if a.shape != b.shape}
    _warn_of_kept_vocabularies(target, tables, resized)
    operations = [
        Operation("assign", name, source[origin], validate_shape=name not in resized)
        for name, origin in changed.items()
    ]
    for new, old in tables.pairs:
        operations += table_operations(old.table.name, old.read(), new.read())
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
