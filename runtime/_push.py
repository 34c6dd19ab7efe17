"""Work out the one commit that makes a model's variables equal a checkpoint's."""

from ..tensor import MismatchError, Operation, Source, TensorSpec
from ..tensor._diff import match
from ..tensor.source import Progress


def plan_push(source: Source, target: Source, progress: Progress | None) -> list[Operation]:
    """Assignments of the variables that differ. Only weights need be on both sides."""
    pairs, alone = match(target, source)
    problems = [
        (name, text)
        for side, names, text in (
            (source, alone.added, "the model has no such variable; rename or skip it"),
            (target, alone.removed, "the source has no such variable; add or rename it"),
        )
        for name in names
        if side.variables[name].role == "weight"
    ]
    for wanted, found in pairs:
        spec = TensorSpec(wanted.dtype, wanted.declared_shape)
        problems += [(wanted.name, text) for text in spec.mismatches(found.dtype, found.shape)]
    if problems:
        raise MismatchError.of(problems)
    operations: list[Operation] = []
    for wanted, found in pairs:
        if source.digest(found.name) != target.digest(wanted.name):
            operations.append(Operation("assign", wanted.name, source[found.name]))
        if progress:
            progress(found.nbytes)
    return operations
