"""A checksum for each block of a value, so that a partial read verifies only what it touches.

The sums are CRC-32C, and stand at the start of the value's file. Each is XORed with the start of
the value's digest, so that a sound file of other content does not pass.
"""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

import numpy as np
from fastcrc import crc32

from ...base import DataLossError
from ...tensor.arrays import Array, Buffer, distinct
from ._quick_sums import PART, QuickSums

BLOCK = 4096
_PEEKED_BLOCKS = 32
_PREPARED_AT_ONCE = 16 << 20


class Purpose(Enum):
    """Why something is read, which says how far to verify it."""

    READ = "a block is verified the first time"
    REUSE = "it goes into a new value, so it is verified again"
    PREPARE = "commits will reuse its rows, so it is verified and gets quick sums"
    PEEK = "the reader cannot wait, so much work is a NotAtHandError"


class NotAtHandError(Exception):
    """A peek would need more work than its reader can wait for."""


def room_for_sums(size: int) -> int:
    """Return how many bytes precede a file's HDF5 frame, which must start at a power of two."""
    return max(BLOCK, 1 << (4 * _count(size) - 1).bit_length())


def _count(size: int) -> int:
    return -(-size // BLOCK)


def _mask(digest: str) -> np.uint32:
    return np.uint32(int(digest[:8], 16))


class Summer:
    """Makes the sums of bytes that arrive in chunks of any size."""

    def __init__(self) -> None:
        self._sums = array("I")
        self._rest = b""

    def update(self, chunk: Buffer) -> None:
        data = memoryview(self._rest + chunk if self._rest else chunk)
        end = len(data) - len(data) % BLOCK
        self._sums.extend([crc32.iscsi(data[at : at + BLOCK]) for at in range(0, end, BLOCK)])
        self._rest = bytes(data[end:])

    def finish(self, digest: str) -> bytes:
        if self._rest:
            self._sums.append(crc32.iscsi(self._rest))
        return (np.array(self._sums, "<u4") ^ _mask(digest)).tobytes()


def mismatch(name: str) -> DataLossError:
    return DataLossError(f"its file values/{name} does not match its checksum")


def matches_sums(data: Buffer, sums: Buffer, digest: str) -> bool:
    """Whether the blocks of `data` are those whose sums begin `sums`."""
    summer = Summer()
    summer.update(data)
    found = summer.finish(digest)
    return found == bytes(sums[: len(found)])


class SummedFile(NamedTuple):
    """`size` bytes of data, whose sums start `file`. `damaged` gives the error for a wrong one."""

    file: Buffer
    size: int
    digest: str
    damaged: Callable[[], DataLossError]

    def expected(self, blocks: Array) -> Array:
        return np.frombuffer(self.file, "<u4", _count(self.size))[blocks] ^ _mask(self.digest)


class Blocks:
    """Knows which blocks of `data` have been verified. Threads may share it without a lock.

    The data is that of `files`, one after another. All but the last hold whole blocks. Unless it
    `is_mapped` it is a private copy, which no damage to its file can reach.
    """

    def __init__(
        self, data: memoryview, files: Sequence[SummedFile], *, is_mapped: bool = True
    ) -> None:
        self._data, self._files, self._is_mapped = data, files, is_mapped
        self._starts = np.cumsum([0, *(_count(file.size) for file in files)])
        self._is_verified = np.zeros(self._starts[-1], bool)
        self._is_all_verified = False
        self._quick: QuickSums | None = None
        self._reused = 0

    def trust(self) -> None:
        """Mark all blocks as verified, since the caller has just checked them in another way."""
        self._is_all_verified = True

    def retire(self) -> None:
        """Give up the quick sums, since commits have gone on to another base."""
        self._quick = None

    def check_range(self, start: int, stop: int, purpose: Purpose) -> None:
        first, end = start // BLOCK, _count(stop)
        if not self._verifies_again(purpose):
            if not self._is_all_verified:
                self._verify(first + np.flatnonzero(~self._is_verified[first:end]), purpose)
        elif purpose is Purpose.PREPARE:
            self._verify(np.arange(first, end), purpose)
            self._quick = quick = self._quick or QuickSums(self._data)
            quick.learn(first * BLOCK // PART, end * BLOCK // PART)
        elif quick := self._quick:
            parts = quick.doubtful_between(start // PART, -(-stop // PART))
            self._verify(distinct(parts // (BLOCK // PART)), purpose)
        else:
            self._verify(np.arange(first, end), purpose)
        self._is_all_verified |= start == 0 and stop == len(self._data)

    def check_runs(self, indices: Array, length: int, purpose: Purpose, offset: int = 0) -> None:
        """Check the runs of `length` bytes with these numbers. The first begins at `offset`."""
        verifies_again = self._verifies_again(purpose)
        if not length or (self._is_all_verified and not verifies_again):
            return
        if not verifies_again:
            blocks = _touched(indices, length, offset, BLOCK)
            blocks = blocks[~self._is_verified.take(blocks)]
        elif (quick := self._quick) and length < BLOCK:
            blocks = quick.doubtful(_touched(indices, length, offset, PART)) // (BLOCK // PART)
        else:
            blocks = _touched(indices, length, offset, BLOCK)
            if length < BLOCK:
                self._count_reuse(len(blocks))
        if len(blocks):
            self._verify(distinct(np.sort(blocks)), purpose)

    def _verifies_again(self, purpose: Purpose) -> bool:
        return self._is_mapped and (purpose is Purpose.REUSE or purpose is Purpose.PREPARE)

    def _count_reuse(self, blocks: int) -> None:
        """Prepare a small value once its rows have cost more. It may never get a new base."""
        self._reused += blocks
        if self._reused > 2 * len(self._is_verified) and len(self._data) <= _PREPARED_AT_ONCE:
            self._reused = 0
            with suppress(DataLossError):  # Only those who need the damaged rows must fail.
                self.check_range(0, len(self._data), Purpose.PREPARE)

    def _verify(self, blocks: Array, purpose: Purpose) -> None:
        """Verify these ascending blocks."""
        if purpose is Purpose.PEEK and len(blocks) > _PEEKED_BLOCKS:
            raise NotAtHandError
        if len(self._files) == 1:
            self._verify_in(0, blocks)
            return
        cuts = blocks.searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            self._verify_in(number, blocks[cuts[number] : cuts[number + 1]])

    def _verify_in(self, number: int, blocks: Array) -> None:
        data, file = self._data, self._files[number]
        found = [crc32.iscsi(data[at : at + BLOCK]) for at in (blocks * BLOCK).tolist()]
        if found != file.expected(blocks - self._starts[number]).tolist():
            self._is_all_verified = False
            self._is_verified[blocks] = False
            raise file.damaged()
        self._is_verified[blocks] = True


def _touched(indices: Array, length: int, offset: int, unit: int) -> Array:
    """Return the numbers of the pieces of `unit` bytes that these runs reach into."""
    if unit % length == 0 and not offset:
        return indices if unit == length else indices // (unit // length)
    starts = indices * length + offset
    lasts = (starts + (length - 1)) // unit
    reach = (starts // unit)[:, None] + np.arange(-(-length // unit) + 1)
    return reach[reach <= lasts[:, None]]
