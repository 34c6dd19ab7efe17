"""The arithmetic of operations, which is that of TensorFlow's scatter ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._errors import InvalidArgumentError
from .dtypes import Array, DType


def _divide(held: Array, update: Array) -> Array:
    if held.dtype.kind not in "iu":
        return held / update
    # TensorFlow truncates toward zero, where numpy floors.
    return held // update + ((held % update != 0) & ((held < 0) != (update < 0)))


KERNELS: dict[str, Callable[[Array, Array], Array]] = {
    "assign": lambda _, update: update,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    # A NaN that is held stays, and a NaN update is ignored.
    "min": lambda held, update: np.where(update < held, update, held),
    "max": lambda held, update: np.where(held < update, update, held),
}


def check_arithmetic(op: str, dtype: DType, update: Array) -> None:
    if op == "assign":
        return
    kinds = ("int", "float") if op in ("min", "max") else ("int", "float", "complex")
    if dtype.kind not in kinds or (dtype.is_extended and dtype.itemsize == 1):
        raise InvalidArgumentError(f"{op} is not defined for {dtype}; assign the new value instead")
    if op == "div" and (update == 0).any():
        raise InvalidArgumentError("the divisor holds a zero; remove it")


def update(op: str, target: Array, index: tuple[Any, ...], value: Array) -> None:
    """Apply `op` to `target[index]`, where `index` picks no element twice."""
    with np.errstate(all="ignore"):
        target[index] = value if op == "assign" else KERNELS[op](target[index], value)


def scatter(op: str, target: Array, rows: Array, value: Array) -> None:
    """Apply `op` to `rows` of `target`. Repeated rows take each update, in order."""
    rows = rows.reshape(-1)
    if value.ndim:
        value = value.reshape(rows.shape + target.shape[1:])
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    # Round n takes each row's nth update, so rounding happens as in a loop over the updates.
    rounds = np.arange(len(rows)) - np.searchsorted(ordered, ordered)
    if not rounds.any():
        return update(op, target, (rows,), value)
    by_round = order[np.argsort(rounds, kind="stable")]
    for picked in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        update(op, target, (rows[picked],), value[picked] if value.ndim else value)
    return None
