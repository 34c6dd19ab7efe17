"""The difference between two values of one numeric tensor, and a buffer that takes such changes."""

import math
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .buffers import Buffer, aligned_copy, from_buffer, read_only, to_buffer
from .dtypes import Array, DType
from .spec import Shape

_BLOCK = 1 << 20  # Elements compared at a time.
_HEADER = struct.Struct("<QQQ")  # Runs, elements in a run, bytes in an index.


@dataclass(frozen=True, eq=False)
class Delta:
    """New values for some rows, or for single elements.

    `values` is [count, unit], where a unit is a row's length or 1. `indices` ascend, and
    count units from the start of the flattened tensor.
    """

    indices: Array
    values: Array

    @staticmethod
    def between(
        old: Array, new: Array, shape: Shape, rows: Array | None, budget: float
    ) -> "Delta | None":
        """The smaller of the two forms, comparing bytes; None if that passes `budget` bytes.

        `old` and `new` are tensors of `shape`, or only their ascending `rows`.
        """
        unit = max(math.prod(shape[1:]), 1)
        old, new = old.reshape(-1, unit), new.reshape(-1, unit)
        index = np.dtype(np.uint32 if math.prod(shape) <= 1 << 32 else np.uint64)
        row_bytes = element_bytes = 0
        found: list[tuple[int, Array, Array]] = []
        for start, changed in _compare(old, new):
            if count := int(np.count_nonzero(changed)):
                hit = np.flatnonzero(changed.any(axis=1))
                row_bytes += len(hit) * (index.itemsize + unit * new.itemsize)
                element_bytes += count * (index.itemsize + new.itemsize)
                if min(row_bytes, element_bytes) > budget:
                    return None
                found.append((start, hit, changed[hit]))
        at = np.concatenate([np.empty(0, np.intp), *(start + hit for start, hit, _ in found)])
        targets = at if rows is None else rows[at]
        if row_bytes <= element_bytes:
            return Delta(targets.astype(index), new[at])
        row, column = np.nonzero(np.concatenate([mask for _, _, mask in found]))
        return Delta((targets[row] * unit + column).astype(index), new[at[row], column, None])

    @staticmethod
    def decode(data: Buffer, dtype: DType) -> "Delta":
        count, unit, width = _HEADER.unpack_from(data)
        split = _HEADER.size + count * width
        view = memoryview(data)
        indices = np.frombuffer(view[_HEADER.size : split], f"<u{width}")
        return Delta(indices, from_buffer(view[split:], dtype, (count, unit)))

    def encode(self) -> bytes:
        header = _HEADER.pack(*self.values.shape, self.indices.itemsize)
        return b"".join((header, to_buffer(self.indices), to_buffer(self.values)))

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def apply(self, array: Array) -> None:
        """Change a contiguous tensor in place."""
        array.reshape(-1, self.values.shape[1])[self.indices] = self.values

    def inverse(self, array: Array) -> "Delta":
        """What undoes this delta, once it is applied to `array`."""
        return Delta(self.indices, array.reshape(-1, self.values.shape[1]).take(self.indices, 0))

    def apply_to_rows(self, part: Array, rows: Array) -> None:
        """Change `part`, a contiguous copy of the ascending `rows` of the tensor."""
        if not part.size:
            return
        units_per_row = part.size // len(rows) // self.values.shape[1]
        row, offset = np.divmod(self.indices.astype(np.int64), units_per_row)
        at = np.searchsorted(rows, row).clip(max=len(rows) - 1)
        hit = rows[at] == row
        Delta(at[hit] * units_per_row + offset[hit], self.values[hit]).apply(part)


def _compare(old: Array, new: Array) -> Iterator[tuple[int, Array]]:
    """Masks of the elements whose bytes differ, a block of rows at a time."""
    bits = np.dtype(f"u{new.itemsize}" if new.itemsize <= 8 else f"V{new.itemsize}")
    step = max(_BLOCK // new.shape[1], 1)
    for start in range(0, len(new), step):
        block = slice(start, start + step)
        yield start, old[block].view(bits) != new[block].view(bits)


def distinct(ascending: Array) -> Array:
    """Sorted numbers without their repeats. `np.unique` takes many times as long."""
    is_first = np.ones(len(ascending), bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1:])
    return ascending[is_first]


class SharedArray:
    """A value that takes deltas in place, unless a reader holds it: then it is copied first.

    Not thread-safe: call `lease` and `apply`, and read `array`, under one lock.
    """

    def __init__(self, array: Array) -> None:
        """`array` is contiguous. If it is writable, it becomes this object's alone."""
        self.array = array
        self._lease: weakref.ref[Array] | None = None

    def lease(self) -> Array:
        """The value, read-only and unchanging for as long as any view of it lives."""
        if self.array.dtype.hasobject:
            return read_only(self.array)
        lease = self._lease() if self._lease else None
        if lease is None:
            # numpy points each view at the first array over a buffer. Going through a
            # memoryview makes that the lease, which cannot be made writable either.
            lease = np.frombuffer(to_buffer(self.array).toreadonly(), self.array.dtype)
            self._lease = weakref.ref(lease)
        return lease.reshape(self.array.shape)

    def apply(self, delta: Delta) -> None:
        if not self.array.flags.writeable or (self._lease and self._lease() is not None):
            self.array, self._lease = aligned_copy(self.array), None
        delta.apply(self.array)
