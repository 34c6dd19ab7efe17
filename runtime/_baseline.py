"""What a publisher knows its server to hold, and the operations that lead from there."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..tensor import DType, MismatchError, Operation, Source, VariableInfo
from ..tensor.delta import Delta
from ..tensor.dtypes import Array
from ..tensor.memory import as_source
from ..tensor.replacing import Problem, frozen_copies, refuse
from ..tensor.tables.comparison import table_operations
from ..tensor.tables.layout import Entries, Table
from ..tensor.tables.view import contents_of
from ._push import Match, claim, claim_table


@dataclass
class Step:
    """The `operations` of one commit, and the entries that it leaves in the `tables` it read."""

    operations: list[Operation] = field(default_factory=list[Operation])
    tables: dict[str, Entries] = field(default_factory=dict[str, Entries])


@dataclass
class _Variable:
    """`origin` is the trainer's variable, and `value` a private copy of the server's."""

    origin: VariableInfo
    value: Array


@dataclass
class _Table:
    origin: Table
    stored_names: tuple[str, ...]
    entries: Entries


class Baseline:
    """A copy of the variables and tables that a publisher writes, by their names on the server.

    It belongs to one Publisher, and is used under its lock.
    """

    def __init__(
        self, source: Source, target: Source, match: Match, known: "Baseline | None"
    ) -> None:
        """Reads what differs from `source`, unless `known`, which must be current, has it."""
        self._outline = _outline(source)
        self._variables: dict[str, _Variable] = {}
        for found, wanted in match.variables:
            if known is not None and wanted.name in known._variables:
                value = known._variables[wanted.name].value
            elif source.digest(found.name) == target.digest(wanted.name):
                value = source[found.name].copy()
            else:
                value = target[wanted.name].copy()
            self._variables[wanted.name] = _Variable(found, value)
        self._tables = {
            old.table.name: _Table(new.table, old.table.stored_names, Entries(*old.read()))
            for new, old in match.tables.pairs
        }
        self._frozen: list[Problem] = frozen_copies(target, list(self._variables))
        self._read_only = {wanted.name for _, wanted in match.variables if wanted.read_only}
        self._changed_at: dict[str, int] = {}
        self.saw(target)

    @property
    def names(self) -> list[str]:
        return sorted([*self._variables, *self._tables])

    def still_pairs_with(self, source: Source) -> bool:
        """Whether `source` has the variables that were paired, none of which has shrunk."""
        return _outline(source) == self._outline and all(
            source.variables[variable.origin.name].shape >= variable.value.shape
            for variable in self._variables.values()
        )

    def saw(self, target: Source) -> None:
        """Note when each was last changed, in a revision that holds them like this."""
        self._changed_at = {name: self._last_change(name, target) for name in self.names}

    def written_after(self, revision: int, target: Source) -> list[str]:
        """Those of these variables and tables that a commit after `revision` may have changed.

        A revert, or a branch that gave up its claims, can also take one back to an earlier change.
        """
        return [
            name
            for name in self.names
            if not self._changed_at[name] <= self._last_change(name, target) <= revision
        ]

    def _last_change(self, name: str, target: Source) -> int:
        stored = self._tables[name].stored_names if name in self._tables else (name,)
        return max((target.changed_at(part) for part in stored if part in target), default=0)

    def differing(self, names: Iterable[str], target: Source) -> list[str]:
        """Those of the variables and tables in `names` that `target` does not hold like this."""
        return [name for name in names if self._differs(name, target)]

    def _differs(self, name: str, target: Source) -> bool:
        if name in self._tables:
            return bool(table_operations(name, self._tables[name].entries, target.read_table(name)))
        copy = as_source({name: self._variables[name].value})
        return name not in target or copy.digest(name) != target.digest(name)

    def unread_that_differ(self, source: Source, target: Source) -> list[str]:
        return [
            name
            for name, variable in self._variables.items()
            if target.variables[name].unread
            and source.digest(variable.origin.name) != target.digest(name)
        ]

    def step_to(self, source: Source) -> Step:
        """The step shares no memory with `source`. Raises if it would bring a wrong value."""
        step = Step()
        for name, variable in self._variables.items():
            step.operations += _operations(name, variable.value, source[variable.origin.name])
        _refuse_non_finite(step.operations)
        changed = {operation.name for operation in step.operations}
        refuse([problem for problem in self._frozen if problem.name in changed])
        for name, table in self._tables.items():
            declared = source.tables.declared.get(table.origin.name, table.origin)
            entries = Entries(*contents_of(source, declared).read())
            if entries.keys is not table.entries.keys or entries.values is not table.entries.values:
                step.operations += table_operations(name, table.entries, entries)
                is_shared = bool(declared.variables)  # With the trainer, which may change it.
                step.tables[name] = Entries(*map(np.copy, entries)) if is_shared else entries
        return step

    def claims(self) -> list[Operation]:
        """Writes that change nothing, which make a branch stop following its main line."""
        writable = [name for name in self._variables if name not in self._read_only]
        return [
            *(claim(name, DType.of(self._variables[name].value.dtype)) for name in writable),
            *(claim_table(name, known.entries) for name, known in self._tables.items()),
        ]

    def advance(self, step: Step, revision: int) -> None:
        """Take a step that the server has committed as `revision`."""
        for operation in step.operations:
            self._changed_at[operation.name] = revision
            if operation.op in ("assign", "append"):
                variable = self._variables[operation.name]
                variable.value = _applied(variable.value, operation)
        for name, entries in step.tables.items():
            self._tables[name].entries = entries


def _outline(source: Source) -> object:
    """All that pairing goes by, but for the number of rows."""
    infos = source.variables.values()
    variables = [(i.keys, i.name, i.dtype, len(i.shape), i.shape[1:], i.identity) for i in infos]
    return variables, list(source.tables)


def _operations(name: str, old: Array, new: Array) -> list[Operation]:
    """The rows or elements that differ and the rows that are new, or the whole if that is less."""
    new = np.asarray(new, order="C")
    if new.shape[1:] != old.shape[1:] or new.ndim != old.ndim or new.shape < old.shape:
        return [Operation("assign", name, new.copy(), validate_shape=False)]
    kept = new[: len(old)] if new.ndim else new
    flat = old.reshape(-1)
    delta = Delta.between(lambda a, b: flat[a:b], old.size, kept, old.shape, budget=old.nbytes)
    if delta is None:
        return [Operation("assign", name, new.copy(), validate_shape=new.shape == old.shape)]
    operations: list[Operation] = []
    if len(delta.indices) and old.ndim and delta.values.shape[1] == math.prod(old.shape[1:]):
        rows = delta.values.reshape(-1, *old.shape[1:])
        operations.append(Operation("assign", name, rows, indices=delta.indices))
    elif len(delta.indices):
        operations.append(Operation("assign", name, delta.values[:, 0], elements=delta.indices))
    if new.shape != old.shape:
        operations.append(Operation("append", name, new[len(old) :].copy(), at=len(old)))
    return operations


def _applied(value: Array, operation: Operation) -> Array:
    if operation.op == "append":
        return np.concatenate([value, operation.value])
    if operation.elements is not None:
        value.reshape(-1)[operation.elements] = operation.value
    elif operation.indices is not None:
        value[operation.indices] = operation.value
    else:
        return operation.value.copy()
    return value


def _refuse_non_finite(operations: list[Operation]) -> None:
    problems: list[tuple[str, str]] = []
    for operation in operations:
        values: Array = operation.value
        if DType.of(values.dtype).kind in ("float", "complex"):
            count = values.size - int(np.count_nonzero(np.isfinite(values)))
            if count:
                problem = (
                    f"{count:,} of its new values are NaN or infinite, so nothing is published"
                )
                problems.append((operation.name, f"{problem}; check the training"))
    if problems:
        raise MismatchError.of(problems)
