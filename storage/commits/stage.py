"""Turn a plan into what the log holds: results, and no more of them than changed.

A whole assignment is stored as a delta if that takes at most a quarter of the value's size. A
revert or a merge of a large value is a delta if the deltas between the two values have up to 64
MiB, and up to 1 MiB or a 32nd of its size; for a gate's merge, half. Otherwise it is a link. Once
replaying a chain costs more than half the value's size and 512 KiB, counting each delta as at least
8 KiB, its newest row gets a base too, or sooner under `--max-cache-bytes`. A value of strings also
gets one once 262,144 of them, and a 64th, have been written. That happens in the background, but
for values that lie in the catalog. While bases follow each other closely, a chain may grow to four
times that cost.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base import DataLossError
from ...tensor import VariableInfo
from ...tensor.arrays import Array, Buffer, Delta, mostly_differ
from ...tensor.edits import Edit
from ..catalog.changes import LogEntry
from ..history.revision import StoredRevision
from ..records import MAIN, Point
from ..values.lease import INLINE_VALUE, Lease
from ..values.state import State
from ..values.value import Purpose, Value
from .plans import Link, Step

_WHOLE_DELTA_SHARE = 1 / 4  # A whole assignment that changes more is stored whole.
_SAMPLED_FROM, _SAMPLES, _SAMPLED_ROWS = 1 << 20, 64, 8


class Staged(NamedTuple):
    """An entry, with the bytes that go into its row, and its value if it has one."""

    entry: LogEntry
    state: State | None = None
    base_data: Buffer | None = None
    delta_data: Buffer | None = None


class Stager:
    """Stages the steps of the one commit that leads from `parent` to `point`."""

    def __init__(self, parent: StoredRevision, point: Point, lease: Lease) -> None:
        self._parent, self._point, self._lease = parent, point, lease
        self._line = parent.position.line

    def stage(self, name: str, step: Step) -> Staged | None:
        """Return the step's entry for the log, or None if there is nothing to record."""
        old, claim = self._parent.manifest.get(name), self._parent.claims.get(name)
        entry = LogEntry(name, self._line, *self._point, "removed")
        is_new_claim = False
        if self._line != MAIN:
            origin = claim.claimed_from if claim else self._parent.main.changed_at(name)
            origin = origin if step.claimed_from is None else step.claimed_from
            entry = replace(entry, claimed_from=origin)
            is_new_claim = not claim or claim.claimed_from != origin
        change = step.change
        if change == "released":
            return Staged(replace(entry, kind="released"))
        if isinstance(change, Link):
            return self._link(entry, change.target)
        if isinstance(change, Edit):
            delta = self._delta(old, change) if old and not change.fresh else None
            if not old or not delta:
                whole = replace(entry, kind="whole", info=change.info)
                return self._with_base(whole, change.pieces())
            if len(delta.indices) or old.info != change.info:
                return self._with_delta(entry, change.info, delta, old)
        elif change == "removed" or not old:
            return Staged(entry) if old or is_new_claim else None
        if not is_new_claim:
            return None
        return self._with_delta(entry, old.variable, Delta.empty(old.variable.dtype), old)

    def _delta(self, old: LogEntry, edit: Edit) -> Delta | None:
        info, before = edit.info, old.variable
        if edit.rows is not None:
            return self._row_delta(old, edit, edit.rows)
        if not _differs_only_in_length(before, info):
            return None
        try:
            value = self._parent.state(old).value
            if _is_mostly_new(value, edit.value):
                return None
            return Delta.between(
                lambda start, stop: value.span(start, stop, Purpose.REUSE),
                min(value.size, info.size),
                edit.value,
                info.shape,
                budget=edit.value.nbytes * _WHOLE_DELTA_SHARE,
            )
        except DataLossError:
            return None  # Assigning a damaged variable is how it gets repaired.

    def _row_delta(self, old: LogEntry, edit: Edit, rows: Array) -> Delta | None:
        def held(some: Array) -> Array:
            return self._parent.derive(old, lambda state: state.value.rows(some, Purpose.REUSE))

        before, shape = edit.old, edit.info.shape
        if edit.differs:
            return Delta.of_rows(rows, edit.value, shape)
        if before is None:
            kept = rows[: rows.searchsorted(old.variable.shape[0])]
            # Reading a row means verifying its block, which costs more than writing it.
            sample = slice(0, len(kept), max(len(kept) // _SAMPLED_ROWS, _SAMPLED_ROWS))
            if mostly_differ(held(kept[sample]), edit.value[sample]):
                return Delta.of_rows(rows, edit.value, shape)
            before = held(kept)
        flat = before.reshape(-1)
        return Delta.between(
            lambda start, stop: flat[start:stop], flat.size, edit.value, shape, rows=rows
        )

    def _with_delta(
        self, entry: LogEntry, info: VariableInfo, delta: Delta, old: LogEntry
    ) -> Staged:
        blob, data = self._lease.put_delta(delta)
        place = entry.name, entry.line, entry.revision, entry.epoch
        entry = LogEntry(*place, "delta", info, old.revision, entry.claimed_from, delta=blob)
        state = self._parent.derive(old, lambda parent: parent.after(entry, delta))
        if max(state.base.size, state.value.nbytes) <= INLINE_VALUE and state.wants_base:
            return self._with_base(entry, state.value.pieces(Purpose.REUSE))._replace(
                delta_data=data
            )
        return Staged(entry, state, delta_data=data)

    def _with_base(self, entry: LogEntry, pieces: Iterator[Array]) -> Staged:
        info, values = entry.variable, self._parent.owner.values
        blob, data = self._lease.put_value(info, pieces)
        if data is None:
            value = values.opened(blob, info, self._lease.names)
        else:
            value = values.contents.inline(data, info)
        entry = replace(entry, base=blob)
        return Staged(entry, State.of_base(entry, value), base_data=data)

    def _link(self, entry: LogEntry, target: State) -> Staged:
        entry = replace(entry, kind="link", info=target.entry.info, parent=target.entry.revision)
        return Staged(entry, target.after(entry, None))


def _differs_only_in_length(old: VariableInfo, new: VariableInfo) -> bool:
    if len(old.shape) != len(new.shape) or old.shape[1:] != new.shape[1:]:
        return False
    lengths = {"shape": new.shape, "declared_shape": new.declared_shape, "resized": new.resized}
    return replace(old, **lengths) == new


def _is_mostly_new(old: Value, new: Array) -> bool:
    """Whether a sample shows that looking for a delta would be in vain."""
    size = min(old.size, new.size)
    if size < _SAMPLED_FROM or not new.flags.c_contiguous:
        return False
    places = np.sort(np.random.default_rng(0).integers(size, size=_SAMPLES))
    return mostly_differ(old.elements(places, Purpose.READ), new.reshape(-1)[places])
