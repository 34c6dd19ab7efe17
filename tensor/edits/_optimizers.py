"""Turn gradients into new values, as Keras's optimizers do.

Keras 3 differs if it is given slices with a repeated row, since it squares each. Half-precision
variables are worked in float32. A row's state is cleared when the row gets another key.
"""

import math
from typing import Any, Literal, get_args

import numpy as np

from ...base import InvalidArgumentError
from ..arrays import Array, DType, Shape, TensorSpec, distinct, format_shape, is_typed, to_array
from ..variables import VariableInfo, private_name
from ._arithmetic import scatter
from ._draft import Draft
from ._edit import Edit, NewBytes, require
from ._operations import Operation, check_number

Optimizer = Literal["sgd", "adagrad", "rowwise_adagrad"]

_INITIAL_ACCUMULATOR, _EPSILON = 0.1, 1e-7


class Update:
    """One `apply` to the variable `info`. Making it checks the optimizer's arguments."""

    def __init__(self, info: VariableInfo, operation: Operation) -> None:
        if info.dtype.kind != "float" or info.dtype.itemsize < 2:
            raise InvalidArgumentError(f"apply is not defined for {info.dtype}; use assign or add")
        if operation.optimizer not in get_args(Optimizer):
            known = ", ".join(map(repr, get_args(Optimizer)))
            raise InvalidArgumentError(
                f"expected optimizer to be one of {known}, found {operation.optimizer!r}"
            )
        initial, epsilon = operation.initial_accumulator, operation.epsilon
        if operation.optimizer == "sgd" and (initial, epsilon) != (None, None):
            raise InvalidArgumentError("sgd takes only a rate; leave the other settings out")
        self._info, self._operation, self._optimizer = info, operation, str(operation.optimizer)
        self._dtype = DType.of("float64" if info.dtype.itemsize == 8 else "float32")
        self._rate = check_number("rate", operation.rate, 0)
        initial = _INITIAL_ACCUMULATOR if initial is None else initial
        self._initial = check_number("initial_accumulator", initial, 0)
        self._epsilon = check_number("epsilon", _EPSILON if epsilon is None else epsilon, 0)

    def gradients(self, shape: Shape) -> Array:
        """Return the checked gradients. Half precision takes float32 too, and works in that."""
        given = self._operation.value
        values = to_array(given, self._dtype)
        if not is_typed(given) and not values.size and not math.prod(shape):
            values = values.reshape(shape)
        if values.dtype == self._info.dtype.numpy:
            values = values.astype(self._dtype.numpy, copy=False)
        require(TensorSpec(self._dtype, shape), values)
        if not np.isfinite(values).all():
            place = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
            raise InvalidArgumentError(
                f"expected finite gradients, found {values[place]} at {format_shape(place)}; "
                "skip this batch, or clip them"
            )
        return values

    def to_rows(self, draft: Draft, ids: Array, gradients: Array, new_bytes: NewBytes) -> None:
        """Take one step, with a gradient for each of the flat `ids`. Repeats are summed."""
        name, order = self._info.name, ids.argsort()
        rows = distinct(ids[order])
        if len(rows) == len(ids):
            summed = gradients.take(order, axis=0)
        else:
            summed = np.zeros((len(rows), *gradients.shape[1:]), gradients.dtype)
            scatter("add", summed, rows.searchsorted(ids), gradients)
        held, sums = draft.read(name, indices=rows), None
        state = self._state(draft, new_bytes) if len(rows) else None
        if state:
            sums = self._accumulated(draft.read_padded(state, rows), summed)
            draft.write(state, rows, sums)
        draft.write(name, rows, self._stepped(held, summed, sums))

    def to_whole(self, draft: Draft, gradients: Array, new_bytes: NewBytes) -> None:
        info = self._info
        if info.shape:
            self.to_rows(draft, np.arange(info.shape[0]), gradients, new_bytes)
            return
        gradients, sums = gradients.reshape(1).copy(), None
        if state := self._state(draft, new_bytes):
            sums = self._accumulated(draft.read(state), gradients)
            draft.put(state, sums)
        value = self._stepped(draft.read(info.name).reshape(1), gradients, sums)
        draft.fold(info.name, Edit(info, value.reshape(())))

    def _state(self, draft: Draft, new_bytes: NewBytes) -> str | None:
        """Return the name of the accumulator, which the first step makes."""
        if self._optimizer == "sgd":
            return None
        name = private_name(self._info.name, self._optimizer)
        if name not in draft:
            shape = draft.variables[self._info.name].shape or (1,)
            shape = shape if self._optimizer == "adagrad" else shape[:1]
            new_bytes.add(self._info.name, math.prod(shape) * self._dtype.itemsize)
            draft.put_zeros(name, self._dtype.numpy, shape)
        return name

    def _accumulated(self, held: Array, gradients: Array) -> Array:
        with np.errstate(all="ignore"):
            sums = np.square(gradients)
            if self._optimizer == "rowwise_adagrad":
                sums = sums.reshape(len(sums), -1).mean(axis=1)
            # A row with no step yet holds zeros. `np.maximum` would take five times as long.
            sums += held.clip(self._initial, np.inf)
        _require_finite(sums)
        return sums

    def _stepped(self, held: Array, gradients: Array, sums: Array | None) -> Array:
        """Return the new values. This overwrites `gradients`."""
        step: Any = gradients
        with np.errstate(all="ignore"):
            step *= self._rate
            if sums is not None:
                roots = sums + self._epsilon
                step /= np.sqrt(roots, out=roots).reshape(
                    sums.shape + (1,) * (step.ndim - sums.ndim)
                )
            new = np.subtract(held, step, out=step).astype(held.dtype, copy=False)
        if not np.isfinite(new).all():
            _require_finite(new[np.isfinite(held)])
        return new


def _require_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise InvalidArgumentError(
            "expected a finite step, found one that overflows or divides by zero; lower the rate, "
            "clip the gradients, or give an epsilon above 0"
        )
