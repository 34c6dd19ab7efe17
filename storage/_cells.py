"""The values of one version's variables in memory.

A variable's cell holds the newest value that was asked for: first its mapped file and then, once
it takes deltas, a buffer of its own. Each cell has its own lock, and an array handed out never
changes.
"""

import math
import threading
from collections import OrderedDict, deque
from contextlib import suppress

import numpy as np

from ..tensor import DataLossError, DType, from_buffer
from ..tensor.buffers import Buffer, aligned_copy, read_only
from ..tensor.delta import Delta, SharedArray
from ..tensor.dtypes import Array
from ..tensor.selection import Selection
from ._log import Log
from ._manifest import Entry, Manifest

_COPY_OUT = 256 << 10  # Smaller reads are copied, so that they never make a writer copy.
_INSTANT_GATHER = 4 << 20
_UNDO_BYTES = 8 << 20
_PAST_BYTES = 1 << 30


class _Cell:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reset(0, np.empty(0))

    def reset(self, revision: int, value: Array) -> None:
        self.revision, self.value = revision, SharedArray(read_only(value))
        self.undo: deque[tuple[int, Delta]] | None = None
        self.undo_bytes = 0

    def apply(self, revision: int, delta: Delta) -> None:
        # A reader that chose its revision just before this commit is served by undoing it.
        undo = self.undo = self.undo or deque()
        inverse = delta.inverse(self.value.array)
        self.value.apply(delta)
        undo.append((self.revision, inverse))
        self.revision = revision
        self.undo_bytes += inverse.nbytes + 512
        while undo and self.undo_bytes > min(_UNDO_BYTES, self.value.array.nbytes // 4):
            self.undo_bytes -= undo.popleft()[1].nbytes + 512

    def select(self, selection: Selection) -> Array:
        part = selection.take(self.value.array)
        if selection.indices is not None:
            return read_only(part)
        if part.nbytes <= _COPY_OUT:
            return read_only(part.copy())
        return selection.take(self.value.lease())

    def select_at(self, revision: int, selection: Selection) -> Array | None:
        if not self.undo or self.undo[0][0] > revision:
            return None
        array = self.value.array
        undos = [delta for before, delta in reversed(self.undo) if before >= revision]
        if selection.is_whole:
            whole = aligned_copy(array)
            for delta in undos:
                delta.apply(whole)
            return read_only(whole)
        rows = selection.rows(array.shape)
        part = array.take(rows, axis=0)
        for delta in undos:
            delta.apply_to_rows(part, rows)
        return read_only(part[selection.within(array.shape, rows)])


class Cells:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._newest: dict[str, _Cell] = {}
        self._past: OrderedDict[tuple[str, int], tuple[_Cell, int]] = OrderedDict()
        self._past_bytes = 0
        self._past_lock = threading.Lock()

    def read(self, entry: Entry, selection: Selection) -> Array:
        cell = self._newest.get(entry.name) or self._newest.setdefault(entry.name, _Cell())
        with cell.lock:
            if cell.revision <= entry.revision:
                return self._current(cell, entry).select(selection)
            if (undone := cell.select_at(entry.revision, selection)) is not None:
                return undone
        cell = self._past_cell(entry)
        with cell.lock:
            return self._current(cell, entry).select(selection)

    def peek(self, entry: Entry, selection: Selection) -> Array | None:
        cell = self._newest.get(entry.name)
        if not cell or not cell.lock.acquire(blocking=False):
            return None
        try:
            array = cell.value.array
            rows = 0 if selection.indices is None else selection.indices.size
            gathered = rows * math.prod(array.shape[1:]) * array.itemsize
            ready = cell.revision == entry.revision and gathered <= _INSTANT_GATHER
            return cell.select(selection) if ready else None
        finally:
            cell.lock.release()

    def committed(self, entry: Entry, delta: Delta | None, value: Buffer | None) -> None:
        """Take a change that this process just committed, without reading it back."""
        if not delta and entry.info and value is not None:
            cell = _Cell()
            cell.reset(entry.revision, from_buffer(value, entry.info.dtype, entry.info.shape))
            self._newest[entry.name] = cell
        elif not delta:
            self._newest.pop(entry.name, None)
        elif cell := self._newest.get(entry.name):
            # The commit stands even if there is no memory to copy a held value into.
            with cell.lock, suppress(MemoryError):
                if cell.revision == entry.parent:
                    cell.apply(entry.revision, delta)

    def _current(self, cell: _Cell, entry: Entry) -> _Cell:
        if cell.revision and cell.revision != entry.revision and entry.delta:
            with suppress(DataLossError):  # The value may not depend on what is damaged.
                self._catch_up(cell, entry)
        if cell.revision != entry.revision:
            cell.reset(0, np.empty(0))  # Frees the old value before the new one is built.
            value = SharedArray(self._log.base(entry))
            for delta in self._log.chain(entry) if entry.delta else ():
                value.apply(delta)
            cell.revision, cell.value = entry.revision, value
        return cell

    def _catch_up(self, cell: _Cell, entry: Entry) -> None:
        """Apply the deltas that the cell missed, until starting from the base would cost less."""
        budget, dtype = cell.value.array.nbytes, DType.of(cell.value.array.dtype)
        for revision, delta in self._log.deltas(entry, cell.revision, dtype):
            cell.apply(revision, delta)
            budget -= delta.nbytes
            if budget < 0 and revision < entry.base_revision:
                return

    def _past_cell(self, entry: Entry) -> _Cell:
        """A cell for an older value, kept a while: a pinned label reads it again and again."""
        key = entry.name, entry.revision
        with self._past_lock:
            if key not in self._past:
                size = (entry.base.size if entry.base else 0) + 1024
                while self._past and self._past_bytes + size > _PAST_BYTES:
                    self._past_bytes -= self._past.popitem(last=False)[1][1]
                self._past[key] = _Cell(), size
                self._past_bytes += size
            self._past.move_to_end(key)
            return self._past[key][0]

    def trim(self, newest: Manifest) -> None:
        """Forget older values, and those that another process has replaced or destroyed."""
        with self._past_lock:
            self._past.clear()
            self._past_bytes = 0
        for name, cell in list(self._newest.items()):
            entry = newest.entry(name) if name in newest else None
            if not entry or (cell.revision < entry.revision and not entry.delta):
                self._newest.pop(name, None)
