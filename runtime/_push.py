"""Work out the one commit that makes a model's variables equal a checkpoint's."""

from ..tensor import Operation, Source
from ..tensor.choice import Choice
from ..tensor.notices import some_of, warn
from ..tensor.pairing import pair
from ..tensor.replacing import frozen_copies, graph_misfits, misfits, refuse, warn_of_unread
from ..tensor.source import Progress


def plan_push(
    source: Source, target: Source, choice: Choice, progress: Progress | None
) -> list[Operation]:
    """Assignments of the variables that differ. Only weights need be on both sides."""
    pairing = pair(source, target, choice)
    pairing.only_first = [info for info in pairing.only_first if info.role == "weight"]
    pairing.only_second = [info for info in pairing.only_second if info.role == "weight"]
    for name in list(pairing.ambiguous):
        if source.variables[name].role != "weight":
            del pairing.ambiguous[name]
    refuse(misfits(source, target, pairing) + graph_misfits(source, target))

    changed: dict[str, str] = {}
    for found, wanted in pairing.pairs:
        if source.digest(found.name) != target.digest(wanted.name):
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
    return [Operation("assign", name, source[origin]) for name, origin in changed.items()]
