"""`--set-from`: give a model the values of another."""

from collections.abc import Collection
from dataclasses import replace

from ...tensor import InvalidArgumentError, Source, TensorSpec, VariableInfo
from ...tensor.choice import Choice
from ...tensor.notices import some_of, warn
from ...tensor.pairing import Pairing, pair
from ...tensor.replacing import Problem, graph_misfits, misfits, refuse
from ...tensor.tables.pairing import TablePairing, pair_tables
from ._rearrange import unread
from .derived import Derived, Made

_TENSORFLOW_AXES = ("saved_model", "checkpoint", "checkpoint_v1", "keras_h5", "keras_v3", "tfjs")


def take_values(
    target: Source, giver: Source, choice: Choice, given: Collection[str]
) -> tuple[Source, set[str]]:
    """`target` with the values that pair in `giver`, and the names of those that differ.

    `choice` is as for a push. The variables in `given` get their values otherwise.
    """
    pairing = pair(giver, target, choice)
    pairs = [(theirs, ours) for theirs, ours in pairing.pairs if not ours.read_only]
    unused = [info for info in pairing.only_first if info.role == "weight"]
    kept = [i for i in pairing.only_second if i.role == "weight" and i.name not in given]
    doubts = {n: c for n, c in pairing.ambiguous.items() if giver.variables[n].role == "weight"}
    checked = Pairing(pairs, ambiguous=doubts)
    if unused and kept:  # Neither model is a part of the other, so some names failed to pair.
        checked.only_first, checked.only_second = unused, kept
    refuse(misfits(giver, target, checked, TablePairing()) + graph_misfits(giver, target))
    refuse(_rescaled(pairs) + _beyond_values(pairs, pair_tables(giver, target, pairing, choice)))
    if not pairs:
        raise InvalidArgumentError("no variable of the two models pairs; use --rename")

    if unused:
        warn(f"the model has no place for {some_of([i.name for i in unused])}, so they are unused")
    if kept:
        warn(f"nothing pairs with {some_of([i.name for i in kept])}, so they keep their values")
    if pairing.by_position:
        warn(
            f"the files do not name {some_of(pairing.by_position)}, so their positions paired "
            "them; if the model's layers were reordered, use --rename"
        )
    from_torch = [a.name for a, b in pairs if a.name.endswith(".weight") and "kernel" in b.name]
    if from_torch:
        warn(
            f"{some_of(from_torch)}: if these come from PyTorch, their axes are in another order "
            "than a kernel's; export them with --transpose first"
        )
    changes: dict[str, Made] = {}
    for theirs, ours in pairs:
        if ours.name not in given and giver.digest(theirs.name) != target.digest(ours.name):
            changes[ours.name] = Made(replace(ours, shape=theirs.shape), unread(giver, theirs.name))
    if target.format == "tflite" and giver.format in _TENSORFLOW_AXES:
        refuse(_kernels(list(changes.values())))
    return Derived.changing(target, changes), set(changes)


def _beyond_values(
    pairs: list[tuple[VariableInfo, VariableInfo]], tables: TablePairing
) -> list[Problem]:
    """What a push carries, but a copy of the target's own graph cannot."""
    remedy = "export the other model itself, or --skip it"
    problems = [
        Problem(table.name, "graph", f"this table differs, and only values are taken; {remedy}")
        for table in tables.differences()
    ]
    for theirs, ours in pairs:
        spec = TensorSpec(ours.dtype, ours.declared_shape)
        if spec.mismatches(theirs.dtype, theirs.shape):
            message = f"expected {spec}, found {theirs.spec}; {remedy}"
            problems.append(Problem(theirs.name, "mismatch", message))
    return problems


def _rescaled(pairs: list[tuple[VariableInfo, VariableInfo]]) -> list[Problem]:
    message = "it is quantized with another scale or zero point; convert the model again"
    return [
        Problem(theirs.name, "mismatch", message)
        for theirs, ours in pairs
        if theirs.quantization and theirs.quantization != ours.quantization
    ]


def _kernels(changes: Collection[Made]) -> list[Problem]:
    """Equal shapes do not show that the axes agree, since TFLite's converter reorders them."""
    message = (
        "TFLite may keep its axes in another order than TensorFlow; export the new values to "
        ".safetensors, with --transpose where needed, and set from that"
    )
    shapes = {made.info.name: made.info.shape for made in changes}
    return [
        Problem(name, "mismatch", message)
        for name, shape in shapes.items()
        if len({size for size in shape if size > 1}) < sum(size > 1 for size in shape)
    ]
