"""A variable's value in memory: an immutable base, and the cells that have changed since.

A cell is a row or, of a wide row, an equal part. A value never changes, so any number of
revisions, branches and readers share what they have in common.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from ...tensor import DType
from ...tensor.arrays import (
    Array,
    Delta,
    Selection,
    Shape,
    as_index,
    distinct,
    read_only,
    row_length,
)
from ...tensor.sources import piece_length
from ..records import MAIN
from ._journal import Journal
from ._sums import Blocks, NotAtHandError, Purpose
from .memory import Memory

__all__ = ["Composite", "NotAtHandError", "Purpose", "Value", "Whole"]

_CELL_BYTES = 16 << 10
_KEPT_WHOLE_BYTES = 64 << 10  # Copying this much takes less than looking cells up.
_JOURNAL_BYTES = 4 << 10  # About what an empty one takes.
_PEEKED_BYTES = 4 << 20
_LAYERS = 4
_LONGEST_JOURNAL = 4  # Times its value. A new base is begun at half of that, at the latest.
_HELD_STRINGS, _HELD_SHARE = 1 << 18, 64


@lru_cache(1024)
def _cell_length(row: int, itemsize: int) -> int:
    return next(n for n in range(min(row, _CELL_BYTES // itemsize), 0, -1) if row % n == 0)


class Value(ABC):
    """An immutable tensor. A read may raise DataLossError, and gives a copy or a read-only view."""

    def __init__(self, dtype: DType, shape: Shape, memory: Memory) -> None:
        self.dtype, self.shape, self._memory = dtype, shape, memory
        self.size, self._itemsize = math.prod(shape), dtype.numpy.itemsize
        self._row = row_length(shape)
        self._cell = _cell_length(self._row, self._itemsize)

    @property
    def nbytes(self) -> int:
        """The size in memory, in which a string counts only as its reference."""
        return self.size * self._itemsize

    @property
    def changed_share(self) -> float:
        return self._memory.changed_share

    @property
    def may_journal_more(self) -> bool:
        """Whether its changed rows have room to grow while a new base is put off."""
        if self.dtype.kind == "string" or self._memory.room_for_changes < math.inf:
            return False
        return 2 * self._journalled * self._cell < _LONGEST_JOURNAL * self.size

    @property
    def base(self) -> "Value":
        """The value that lies under all changes."""
        return self

    def bring_near(self) -> bool:
        """Wait until a base is in the folder, if it fits there. Return whether it is."""
        return True

    @property
    def holds_many_strings(self) -> bool:
        """Whether its journal has too many. Those are Python's objects, which no file can take."""
        most = max(_HELD_STRINGS, self.size // _HELD_SHARE)
        return self.dtype.kind == "string" and self._journalled * self._cell > most

    @abstractmethod
    def _cells(self, indices: Array, purpose: Purpose) -> Array:
        """Return a copy of these cells, one to a row."""

    @abstractmethod
    def span(self, start: int, stop: int, purpose: Purpose) -> Array:
        """Return the flattened elements from `start` up to `stop`."""

    @abstractmethod
    def _slice(self, selection: Selection, purpose: Purpose) -> Array: ...

    def select(self, selection: Selection, purpose: Purpose) -> Array:
        if selection.indices is None:
            return self._slice(selection, purpose)
        rows = self.rows(selection.indices.reshape(-1), purpose)
        return read_only(rows.reshape(selection.indices.shape + self.shape[1:]))

    def rows(self, indices: Array, purpose: Purpose) -> Array:
        self._allow_copy(len(indices) * self._row, purpose)
        shape = (len(indices), *self.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, self.dtype.numpy)
        return self._cells(self._cells_of(indices, self._row), purpose).reshape(shape)

    def elements(self, places: Array, purpose: Purpose) -> Array:
        """Return the flattened elements at these ascending places."""
        cell, offset = np.divmod(places, self._cell)
        cells = distinct(cell)
        return self._cells(cells, purpose)[cells.searchsorted(cell), offset]

    def pieces(self, purpose: Purpose) -> Iterator[Array]:
        step = piece_length(self.dtype)
        for start in range(0, self.size, step):
            yield self.span(start, min(start + step, self.size), purpose)

    def after(self, delta: Delta, shape: Shape, line: int) -> tuple["Value", int]:
        """Return this value with a delta of `line` applied, and how many bytes that copied."""
        if shape == self.shape and not len(delta.indices):
            return self, 0
        size = math.prod(shape)
        # A copy for each of thousands of branches would cost more than their journals.
        if size * self._itemsize > (_KEPT_WHOLE_BYTES if line == MAIN else _JOURNAL_BYTES):
            cells = self._cells_of(delta.indices.astype(np.int64), delta.unit)
            cell_count = size // self._cell
            has_room = self._journalled + len(cells) < _LONGEST_JOURNAL * cell_count
            if 2 * len(cells) < cell_count and has_room:  # Or else a copy costs less.
                values = self._filled(cells, delta)
                return self._with(cells, values, shape, line), values.nbytes
        whole = self._copy(size, Purpose.REUSE)
        delta.apply(whole)
        return Whole(whole.reshape(shape), self.dtype, self._memory), whole.nbytes

    def moved_onto(self, twin: "Value", ancestor: "Value", line: int) -> "Value | None":
        """Rebuild this value on `twin`, a copy of `ancestor`, if one journal leads from there."""
        return None

    def rows_written_apart(self, other: "Value") -> Array | None:
        """Return the rows that were written since the two values parted, in no order.

        Return None if they do not lie on one base, or if comparing them would be quicker.
        """
        (base, mine), (other_base, theirs) = self._journals(), other._journals()
        if base is not other_base:
            return None
        parts = [np.empty(0, np.int64)]
        for a, b in zip_longest(mine, theirs):
            if a and b and a[0] is b[0]:
                parts.append(a[0].written(*sorted((a[1], b[1]))))
            else:
                parts += (journal.written(0, count) for journal, count in filter(None, (a, b)))
        if sum(map(len, parts)) > self.size // self._cell // 4:
            return None
        return np.concatenate(parts) // (self._row // self._cell)

    def _journals(self) -> tuple["Value", list[tuple[Journal, int]]]:
        """Return what lies below all journals, and from there up each one with its count."""
        return self, []

    def retire(self) -> None:  # noqa: B027
        """Give up private memory, since its line has gone on from another value."""

    @property
    def _journalled(self) -> int:
        return 0

    def _with(self, cells: Array, values: Array, shape: Shape, line: int) -> "Value":
        """Return this value with these cells written in a new journal on top."""
        journal = Journal(line, self._cell, self.dtype.numpy, self._memory)
        journal.append(0, cells, values, math.prod(shape) // self._cell)
        return Patched(self, journal, len(cells), shape)

    def _cells_of(self, indices: Array, unit: int) -> Array:
        """Return the cells that hold these runs of `unit` elements. Shorter runs must ascend."""
        if unit == self._cell:
            return indices
        if unit < self._cell:
            return distinct(indices // self._cell)
        parts = unit // self._cell
        return (indices[:, None] * parts + np.arange(parts)).reshape(-1)

    def _filled(self, cells: Array, delta: Delta) -> Array:
        if delta.unit >= self._cell:
            return delta.values.reshape(-1, self._cell)
        values = np.empty((len(cells), self._cell), self.dtype.numpy)
        old = cells[: cells.searchsorted(self.size // self._cell)]
        values[: len(old)] = self._cells(old, Purpose.REUSE)
        cell, offset = np.divmod(delta.indices.astype(np.int64), self._cell)
        values[cells.searchsorted(cell), offset] = delta.values[:, 0]
        return values

    def _copy(self, size: int, purpose: Purpose) -> Array:
        """Return a flat array of `size` elements that starts with this value's."""
        whole, step = self._memory.empty((size,), self.dtype.numpy), piece_length(self.dtype)
        kept = min(size, self.size)
        for start in range(0, kept, step):
            stop = min(start + step, kept)
            whole[start:stop] = self.span(start, stop, purpose)
        return whole

    def _allow_copy(self, elements: int, purpose: Purpose) -> None:
        if purpose is Purpose.PEEK and elements * self._itemsize > _PEEKED_BYTES:
            raise NotAtHandError


class Whole(Value):
    """One contiguous array. If it lies in a file, `blocks` verifies what is read of it."""

    def __init__(
        self, array: Array, dtype: DType, memory: Memory, blocks: Blocks | None = None
    ) -> None:
        super().__init__(dtype, array.shape, memory)
        if not array.dtype.hasobject and array.size:
            # Over a read-only buffer, no reader can make a view writable again.
            data = array.reshape(-1).view(np.uint8).data.toreadonly()
            array = np.frombuffer(data, array.dtype).reshape(array.shape)
        self._array, self._blocks = read_only(array), blocks

    def retire(self) -> None:
        if self._blocks:
            self._blocks.retire()

    def _cells(self, indices: Array, purpose: Purpose) -> Array:
        if self._blocks:
            self._blocks.check_runs(indices, self._cell * self._itemsize, purpose)
        return self._array.reshape(-1, self._cell).take(indices, axis=0)

    def span(self, start: int, stop: int, purpose: Purpose) -> Array:
        if self._blocks:
            self._blocks.check_range(start * self._itemsize, stop * self._itemsize, purpose)
        return self._array.reshape(-1)[start:stop]

    def _slice(self, selection: Selection, purpose: Purpose) -> Array:
        if self._blocks:
            first, row_bytes = selection.axes(self.shape)[0], self._row * self._itemsize
            if isinstance(first, range) and first.step == 1:
                self._blocks.check_range(first.start * row_bytes, first.stop * row_bytes, purpose)
            else:
                self._blocks.check_runs(selection.rows(self.shape), row_bytes, purpose)
        return selection.take(self._array.view())


class Composite(Value):
    """A value that lies in several places, so a slice of it is a copy."""

    _flattened: weakref.ref[Array] | None = None

    def _cells_over(self, below: Value, first: int, end: int, purpose: Purpose) -> Array:
        """Return room for the cells from `first` up to `end`, filled as far as `below` reaches."""
        out, offset = np.empty((end - first, self._cell), self.dtype.numpy), first * self._cell
        if offset < below.size:
            known = below.span(offset, min(end * self._cell, below.size), purpose)
            out.reshape(-1)[: len(known)] = known
        return out

    def _slice(self, selection: Selection, purpose: Purpose) -> Array:
        whole = self._flattened() if self._flattened and purpose is not Purpose.REUSE else None
        shape = selection.shape_in(self.shape)
        if whole is None and math.prod(shape) == self.size:
            self._allow_copy(self.size, purpose)
            whole = read_only(self._copy(self.size, purpose).reshape(self.shape))
            self._flattened = weakref.ref(whole)  # Shared by all who read it at the same time.
        if whole is not None:
            return selection.take(whole)
        first, *rest = selection.axes(self.shape)
        picked = range(first, first + 1) if isinstance(first, int) else first
        self._allow_copy(len(picked) * self._row, purpose)
        within = Selection((slice(None), *map(as_index, rest)))
        out = self._memory.empty(within.shape_in((len(picked), *self.shape[1:])), self.dtype.numpy)
        step = max(piece_length(self.dtype) // self._row, 1)
        for at in range(0, len(picked), step):
            part = picked[at : at + step]
            rows = self.rows(np.arange(part.start, part.stop, part.step), purpose)
            out[at : at + step] = within.take(rows)
        return read_only(out.reshape(shape))


class Patched(Composite):
    """The value `below`, with the first `count` slots of a journal over it."""

    def __init__(self, below: Value, journal: Journal, count: int, shape: Shape) -> None:
        super().__init__(below.dtype, shape, below._memory)
        self._below, self._journal, self._count = below, journal, count
        self._layers: int = below._layers + 1 if isinstance(below, Patched) else 1
        self._far_back: dict[int, int] = {}

    @property
    def base(self) -> Value:
        return self._below.base

    def moved_onto(self, twin: Value, ancestor: Value, line: int) -> Value | None:
        if not isinstance(ancestor, Patched) or ancestor._journal is not self._journal:
            return None
        cells = distinct(np.sort(self._journal.written(ancestor._count, self._count)))
        kept, end = cells.searchsorted(
            np.array([min(twin.size, self.size), self.size]) // self._cell
        )
        # In pieces, to bound memory. Growth comes last and at once, since it must leave no hole.
        step = max(piece_length(self.dtype) // self._cell, 1)
        pieces = [(part, twin.shape) for part in np.split(cells[:kept], range(step, kept, step))]
        for part, shape in [*pieces, (cells[kept:end], self.shape)]:
            values = np.empty((0, self._cell), self.dtype.numpy)
            if len(part):
                values = self._cells(part, Purpose.REUSE)
            twin, _ = twin.after(Delta(part, values), shape, line)
        return twin

    def _journals(self) -> tuple[Value, list[tuple[Journal, int]]]:
        base, journals = self._below._journals()
        return base, [*journals, (self._journal, self._count)]

    def retire(self) -> None:
        self._journal.retire()

    @property
    def _journalled(self) -> int:
        return self._count

    def _with(self, cells: Array, values: Array, shape: Shape, line: int) -> Value:
        journal, cell_count = self._journal, math.prod(shape) // self._cell
        if journal.line == line and journal.append(self._count, cells, values, cell_count):
            return Patched(self._below, journal, self._count + len(cells), shape)
        below = self._merged(line) if self._layers >= _LAYERS else self
        return Value._with(below, cells, values, shape, line)

    def _merged(self, line: int) -> Value:
        """Return the same value with its journals merged, except the lowest, which is largest."""
        layer, parts = self, list[Array]()
        while isinstance(layer._below, Patched):
            parts.append(layer._journal.visible(layer._count).cells)
            layer = layer._below
        cells = distinct(np.sort(np.concatenate(parts)))
        cells = cells[cells < self.size // self._cell]
        return Value._with(layer, cells, self._cells(cells, Purpose.REUSE), self.shape, line)

    def _cells(self, indices: Array, purpose: Purpose) -> Array:
        if not self._count:
            return self._below._cells(indices, purpose)
        slots = self._journal.slots(self._count, indices, self._far_back, purpose)
        (changed,) = (slots >= 0).nonzero()
        if len(changed) == len(indices):
            out = np.empty((len(indices), self._cell), self.dtype.numpy)
        else:
            # A changed cell may lie past the end of what is below, so another stands in for it.
            unchanged = indices.copy()
            unchanged[changed] = indices[slots.argmin()]
            out = self._below._cells(unchanged, purpose)
        if len(changed):
            self._journal.copy(slots[changed], out, changed)
        return out

    def span(self, start: int, stop: int, purpose: Purpose) -> Array:
        first, end = start // self._cell, -(-stop // self._cell)
        visible = self._journal.visible(self._count)
        low, high = visible.cells.searchsorted([first, end])
        if low == high:
            return self._below.span(start, stop, purpose)
        out, offset = self._cells_over(self._below, first, end, purpose), first * self._cell
        self._journal.copy(visible.slots[low:high], out, visible.cells[low:high] - first)
        return read_only(out.reshape(-1)[start - offset : stop - offset])
