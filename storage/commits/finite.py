"""Refuse what brings a NaN, or makes a finite value infinite."""

import numpy as np

from ...tensor import FailedPreconditionError, VariableInfo
from ...tensor.dtypes import Array
from ..values.value import Purpose, Value


def require_finite(
    info: VariableInfo, new: Array, positions: int | Array, old: Value | None
) -> None:
    """Check flat values. They lie from one position of the variable on, or at ascending ones.

    What `old` already had in the same place passes. So does an infinity where there was nothing,
    since models bring those as masks and bounds.
    """
    if info.dtype.kind not in ("float", "complex") or np.isfinite(new).all():
        return
    at = np.flatnonzero(~np.isfinite(new))
    places = at + positions if isinstance(positions, int) else positions[at]
    is_bad = np.isnan(new[at])
    if old and old.dtype is info.dtype and old.shape[1:] == info.shape[1:]:
        known = int(places.searchsorted(old.size))
        before = old.elements(places[:known], Purpose.READ)
        is_bad[:known] = np.where(is_bad[:known], ~np.isnan(before), np.isfinite(before))
        is_bad[known:] = True  # Appended rows are updates like any other.
    if is_bad.any():
        first = int(is_bad.argmax())
        index = np.array(np.unravel_index(int(places[first]), info.shape), int).tolist()
        raise FailedPreconditionError(
            f"expected finite values in {info.name!r}, found {new[at[first]]} at {index}; nothing "
            "was written, since this store requires finite values, so mend their source",
            [{"name": info.name}],
        )
