"""Operations, and what a list of them makes of a Source's variables. Nothing is written here."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ._arithmetic import KERNELS, check_arithmetic, scatter, update
from ._errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    TooLargeError,
    VarhouseError,
)
from .buffers import check_shape
from .dtypes import Array, DType
from .selection import Selection, SliceLike
from .source import Source
from .spec import Shape, TensorSpec, format_shape
from .values import is_typed, to_array
from .variables import VariableInfo, check_variable_name

Op = Literal["assign", "add", "sub", "mul", "div", "min", "max", "create", "destroy"]


@dataclass(frozen=True, eq=False)
class Operation:
    """One step of a commit, on a whole variable, on rows (`indices`) or on a `slice`.

    `from_` names a variable to use in place of `value`. `dtype` and `shape` belong to
    `create`, and `validate_shape=False` lets a whole assignment change the shape.
    """

    op: Op
    name: str
    value: Any = None
    _: KW_ONLY
    from_: str | None = None
    indices: Any = None
    slice: SliceLike | None = None
    dtype: DType | npt.DTypeLike | None = None
    shape: Sequence[int | None] | None = None
    validate_shape: bool = True


_NAMES_SUGGESTED_FOR = 5


@dataclass(eq=False)
class Edit:
    """A variable's new state: all of its `value`, or only ascending `rows` of it.

    With `rows`, `old` is what those rows held.
    """

    info: VariableInfo
    value: Array
    rows: Array | None = None
    old: Array | None = None
    owned: bool = False


def evaluate(
    source: Source, operations: Sequence[Operation], max_create_bytes: float = math.inf
) -> dict[str, Edit | None]:
    """Run `operations` in order. None is a destroyed variable. One error lists every problem."""
    run = _Run(source, max_create_bytes)
    run.gather(operations)
    failures: list[tuple[str, VarhouseError]] = []
    for operation in operations:
        try:
            run.step(operation)
        except (InvalidArgumentError, NotFoundError, AlreadyExistsError) as error:
            failures.append((operation.name, error))
    if not failures:
        return {name: edit for name, edit in run.edits.items() if edit or name in source}
    joined = MismatchError.of([(name, str(error)) for name, error in failures])
    first = failures[0][1]
    if isinstance(first, InvalidArgumentError) or len({type(e) for _, e in failures}) > 1:
        raise joined
    raise type(first)(str(joined if len(failures) > 1 else first), joined.details)


class _Run:
    def __init__(self, source: Source, max_create_bytes: float) -> None:
        self._source = source
        self._max_create_bytes = max_create_bytes
        self._created_bytes = self._unknown_names = 0
        self._selections: dict[Operation, Selection] = {}
        self.edits: dict[str, Edit | None] = {}

    def gather(self, operations: Sequence[Operation]) -> None:
        """Where a variable is only changed in part, work on just those rows of it."""
        variables = self._source.variables
        touched: dict[str, list[Array]] = defaultdict(list)
        whole = {variables[o.from_].name for o in operations if o.from_ and o.from_ in variables}
        for operation in operations:
            if operation.name not in variables:
                continue
            info = variables[operation.name]
            with suppress(InvalidArgumentError):  # `step` reports it.
                selection = self._selection(operation)
                if selection.is_whole or not info.shape or info.dtype.kind == "string":
                    whole.add(info.name)
                else:
                    selection.shape_in(info.shape)
                    touched[info.name].append(selection.rows(info.shape))
        for name in touched.keys() - whole:
            parts = touched[name]
            rows = parts[0] if len(parts) == 1 else np.unique(np.concatenate(parts))
            old = self._source.read(name, indices=rows)
            self.edits[name] = Edit(variables[name], old.copy(), rows, old, owned=True)

    def step(self, operation: Operation) -> None:
        _check_fields(operation)
        if operation.op == "create":
            return self._create(operation)
        info = self._info(operation.name)
        if info.read_only:
            raise InvalidArgumentError(
                "this stored entry is no variable (a lookup table's data, say), so it is read-only"
            )
        if operation.op == "destroy":
            if info.in_graph:
                raise InvalidArgumentError("the model's graph uses it, so it cannot be destroyed")
            self.edits[info.name] = None
        elif operation.op == "assign" and self._selection(operation).is_whole:
            self._assign(info, operation)
        else:
            self._update(info, operation)
        return None

    def _selection(self, operation: Operation) -> Selection:
        if operation not in self._selections:
            self._selections[operation] = Selection.of(operation.slice, operation.indices)
        return self._selections[operation]

    def _info(self, name: str) -> VariableInfo:
        if name in self._source or name not in self.edits:
            stored = self._source.variables.get(name)
            if stored is None:
                self._unknown_names += 1
                suggesting = self._unknown_names <= _NAMES_SUGGESTED_FOR
                raise self._source.variables.not_found(name, suggesting=suggesting)
            if stored.name not in self.edits:
                return stored
            name = stored.name
        if edit := self.edits[name]:
            return edit.info
        raise NotFoundError(f"{name!r} was destroyed earlier in this commit")

    def _operand(self, operation: Operation, dtype: DType | None, shape: Shape) -> Array:
        if operation.from_ is not None:
            name = self._info(operation.from_).name
            if edit := self.edits.get(name):
                edit.owned = False
                return edit.value
            return self._source.read(name)
        value = to_array(operation.value, dtype)
        if not is_typed(operation.value) and not value.size and value.shape == shape[: value.ndim]:
            return value.reshape(shape)  # An empty list cannot spell the axes inside it.
        return value

    def _assign(self, info: VariableInfo, operation: Operation) -> None:
        value = self._operand(operation, info.dtype, info.shape)
        declared = info.declared_shape
        if not operation.validate_shape and TensorSpec(None, declared).mismatches(
            info.dtype, value.shape
        ):
            if info.in_graph:
                raise InvalidArgumentError(
                    f"the model's graph declares shape {format_shape(declared)}, found "
                    f"{format_shape(value.shape)}; validate_shape cannot override a graph"
                )
            declared = value.shape
        _require(TensorSpec(info.dtype, declared), value)
        self.edits[info.name] = Edit(
            replace(info, shape=value.shape, declared_shape=declared), value
        )

    def _update(self, info: VariableInfo, operation: Operation) -> None:
        selection = self._selection(operation)
        shape = selection.shape_in(info.shape)
        value = self._operand(operation, info.dtype, shape)
        _require(TensorSpec(info.dtype, shape if value.ndim else ()), value)
        check_arithmetic(operation.op, info.dtype, value)
        edit = self.edits.get(info.name) or Edit(info, self._source.read(info.name))
        if not edit.owned:
            edit = self.edits[info.name] = Edit(info, edit.value.copy(), owned=True)
        index = selection.index if edit.rows is None else selection.within(info.shape, edit.rows)
        if selection.indices is None:
            update(operation.op, edit.value, index, value)
        else:
            scatter(operation.op, edit.value, np.asarray(index[0]), value)

    def _create(self, operation: Operation) -> None:
        name = operation.name
        check_variable_name(name)
        if self.edits.get(name, name in self._source):
            raise AlreadyExistsError(
                f"variable {name!r} already exists; assign to it, or destroy it first"
            )
        spec = TensorSpec(operation.dtype, operation.shape)
        sizes = tuple(1 if size is None else size for size in spec.shape or ())
        check_shape(sizes)
        if operation.value is not None or operation.from_ is not None:
            value = self._operand(operation, spec.dtype, sizes)
            _require(spec, value)
        elif spec.dtype and spec.shape == sizes:
            filler = b"" if spec.dtype.kind == "string" else 0
            value = np.broadcast_to(np.array(filler, spec.dtype.numpy), sizes)
        else:
            raise InvalidArgumentError("create needs a value, or a dtype and a fully known shape")
        self._created_bytes += value.nbytes
        if self._created_bytes > self._max_create_bytes:
            raise TooLargeError(
                f"creating {name!r} brings this commit to {self._created_bytes} new bytes, past "
                f"the limit of {self._max_create_bytes}; raise max_create_bytes"
            )
        origin = self._info(operation.from_).dtype if operation.from_ else DType.of(value.dtype)
        declared = value.shape if operation.shape is None else spec.shape
        info = VariableInfo(
            name, (name,), spec.dtype or origin, value.shape, declared, created=True
        )
        self.edits[name] = Edit(info, value)


def _require(spec: TensorSpec, value: Array) -> None:
    check_shape(value.shape)
    if problems := spec.mismatches(DType.of(value.dtype), value.shape):
        raise InvalidArgumentError(". Also ".join(problems))


def _check_fields(operation: Operation) -> None:
    op = operation.op
    if op not in (*KERNELS, "create", "destroy"):
        raise InvalidArgumentError(
            f"unknown op {op!r}; use {', '.join(KERNELS)}, create or destroy"
        )
    fields = ("value", "from_", "indices", "slice", "dtype", "shape")
    given = {field for field in fields if getattr(operation, field) is not None}
    allowed = {"destroy": (), "create": fields[:2] + fields[4:]}.get(op, fields[:4])
    if extra := given.difference(allowed):
        raise InvalidArgumentError(f"{op} takes no {min(extra).rstrip('_')}; leave it out")
    operands = len(given & {"value", "from_"})
    if operands > 1 or (op in KERNELS and not operands):
        raise InvalidArgumentError(f"{op} needs exactly one of value and from")
    if not operation.validate_shape and (op != "assign" or given & {"indices", "slice"}):
        raise InvalidArgumentError("validate_shape applies only to assigning a whole variable")
