"""Whether one Source's values can replace another's, and a model still answer as the first does."""

from dataclasses import dataclass
from typing import Literal

from ._errors import MismatchError
from .notices import some_of, warn
from .pairing import Pairing, by_spec, how_to_settle, in_parallel_branches
from .source import Source
from .spec import TensorSpec
from .tables.pairing import TablePairing, describe
from .variables import VariableInfo


@dataclass(frozen=True)
class Problem:
    name: str
    kind: Literal[
        "damaged",
        "unreadable",
        "non_finite",
        "missing",
        "unexpected",
        "mismatch",
        "ambiguous",
        "graph",
    ]
    message: str


def refuse(problems: list[Problem]) -> None:
    """Raise one MismatchError that lists all of `problems`, if there are any."""
    if problems:
        raise MismatchError.of([(problem.name, problem.message) for problem in problems])


def misfits(
    source: Source, target: Source, pairing: Pairing, tables: TablePairing
) -> list[Problem]:
    """What keeps the state of `source` from replacing that of `target`. Reads no value.

    The pairings are of `source` with `target`. A created variable need not be replaced.
    """
    missing = [info for info in pairing.only_second if not _was_created(info, target)]
    problems = [
        Problem(info.name, "missing", f"expected {info.spec}, but the source has no such variable")
        for info in missing
    ]
    alike = by_spec(missing)
    for info in pairing.only_first:
        message = "the model has no such variable; use --rename or --skip"
        if info.spec in alike:
            message = (
                f"the model has no such variable: {how_to_settle(info.name, alike[info.spec])}"
            )
        problems.append(Problem(info.name, "unexpected", message))
    ambiguous = pairing.ambiguous | in_parallel_branches(source, target, pairing)
    for name, candidates in ambiguous.items():
        problems.append(Problem(name, "ambiguous", how_to_settle(name, candidates)))
    held = {name for pair in tables.pairs for name in pair.second.table.variables}
    for found, wanted in pairing.pairs:
        if wanted.name not in held:
            problems += (Problem(found.name, "mismatch", m) for m in _unlike(found, wanted, target))
    return problems + _table_misfits(tables)


def _unlike(found: VariableInfo, wanted: VariableInfo, target: Source) -> list[str]:
    """A variable may take another length where the graph only gathers its rows."""
    messages = TensorSpec(wanted.dtype, wanted.declared_shape).mismatches(found.dtype, found.shape)
    has_like_rows = found.shape and wanted.shape and found.shape[1:] == wanted.shape[1:]
    if not (messages and has_like_rows and found.dtype is wanted.dtype and wanted.in_graph):
        return messages
    reason = target.graph.layout.why_fixed(wanted.name) if target.graph else "a graph declares it"
    return [f"{message}, since {reason}" for message in messages] if reason else []


def _table_misfits(tables: TablePairing) -> list[Problem]:
    remedy = "upload the model whole, with --new-version"
    problems = [
        Problem(table.name, "graph", f"only the {side} has this table; {remedy}")
        for side, alone in (("source", tables.only_first), ("model", tables.only_second))
        for table in alone
        if not table.variables  # Those are reported as variables.
    ]
    for name, candidates in tables.unplaced.items():
        if candidates:
            message = (
                f"this vocabulary could be {some_of(candidates)}; name its layer so, or skip it"
            )
            problems.append(Problem(name, "ambiguous", message))
    for pair in tables.pairs:
        if not pair.has_same_types:
            found, wanted = (describe(side.table) for side in pair)
            message = f"expected a table of {wanted}, found {found}; {remedy}"
            problems.append(Problem(pair.first.table.name, "mismatch", message))
    return problems


def graph_misfits(source: Source, target: Source) -> list[Problem]:
    """The constants and assets that differ, which no assignment can carry over.

    Other operations get a warning, since another version of TensorFlow may explain them.
    """
    if source.structure.omits_tables and target.tables:
        warn(
            f"a store keeps no vocabularies of a Keras file, so {some_of(list(target.tables))} "
            "stay as they are; if they have changed, push the file itself or an export"
        )
    if source.graph is None or target.graph is None:
        return []
    problems: list[Problem] = []
    operations: list[str] = []
    for difference in target.graph.differences(source.graph):
        if difference.kind == "operation":
            operations.append(f"{difference.name}: {difference.text}")
        else:
            message = (
                f"this {difference.kind} is part of the graph, and differs ({difference.text}); "
                "upload the model whole, with --new-version"
            )
            problems.append(Problem(difference.name, "graph", message))
    if operations:
        warn(
            f"the two graphs' operations differ ({some_of(operations)}), and values alone do not "
            "change them; if the model computes something else now, use --new-version"
        )
    return problems


def frozen_copies(target: Source, changed: list[str]) -> list[Problem]:
    """Those of the `changed` variables whose old value the graph would go on using."""
    if not changed or target.graph is None:
        return []
    copied = target.graph.copied
    return [
        Problem(
            name,
            "graph",
            f"the graph uses a constant copy of it, at {copied[name]!r}, and would go on using the "
            "old value; set it in the model, export that again, and push it with --new-version",
        )
        for name in changed
        if name in copied
    ]


def warn_of_unread(target: Source, changed: list[str]) -> None:
    if changed and target.graph is not None:
        unread = [name for name in changed if name in target.graph.unread]
        if unread:
            warn(f"no signature reads {some_of(unread)}, so the new value changes no prediction")


def _was_created(info: VariableInfo, target: Source) -> bool:
    # The first release did not mark them, but a SavedModel's own variables are in its graph.
    return info.created or (target.format == "saved_model" and not info.in_graph)
