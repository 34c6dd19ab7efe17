"""Sums of small parts of a mapped value, so that a commit need not verify a block for each row."""

import hashlib

import numpy as np

from ...tensor.arrays import Array

PART = 256

_WORDS = PART // 4
_FACTORS = np.frombuffer(hashlib.shake_256(b"parts").digest(8 * _WORDS), "<u8") | np.uint64(1)


class QuickSums:
    """Remembers a sum for each part of `data` that it has learnt. Threads may share it.

    It only vouches that a part is as it was then. The sums take a 64th of the data's size.
    """

    def __init__(self, data: memoryview) -> None:
        count = len(data) // PART
        self._parts = np.frombuffer(data, "<u4", count * _WORDS).reshape(count, _WORDS)
        self._sums = np.zeros(count + 1, np.uint32)  # A shorter last part is never learnt.

    def learn(self, first: int, end: int) -> None:
        """Note the parts from `first` up to `end`, which have just been verified."""
        self._sums[:-1][first:end] = _sums_of(self._parts[first:end])

    def doubtful(self, parts: Array) -> Array:
        """Return those of these parts that are not learnt, or that have changed since."""
        found = _sums_of(self._parts.take(parts, axis=0, mode="clip"))
        return parts[found != self._sums.take(parts)]

    def doubtful_between(self, first: int, end: int) -> Array:
        found = _sums_of(self._parts[first:end])
        (changed,) = (found != self._sums[first : first + len(found)]).nonzero()
        return np.append(first + changed, np.arange(first + len(found), end))


def _sums_of(parts: Array) -> Array:
    """Return a multilinear hash of each, which damage passes about once in 2**31. None is 0."""
    sums: Array = np.einsum("ij,j->i", parts, _FACTORS, dtype=np.uint64)
    return (sums >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
