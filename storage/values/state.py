"""A variable's value at one entry of the log, and what it would cost to replay."""

from dataclasses import dataclass, replace

from ...tensor.arrays import Delta
from ..catalog.changes import Blob, LogEntry
from .stack import MappedDelta, Stacked
from .strings import ShelvedStrings
from .value import Value

LEAST_DELTA_COST = 8 << 10
"""Fetching any delta takes about as long as reading this many bytes."""
LEAST_CHAIN_COST = 512 << 10
"""No chain that is cheaper gets a new base."""

_LONGEST_CHAIN = 4  # Times the cost at which a new base is wanted.
_COPYING_SPEED = 16  # How much faster memory is copied than deltas are replayed.


@dataclass(slots=True)  # It never changes, but frozen it is slow to make.
class State:
    """A variable's value at one entry, with the cost in bytes of replaying it from its base.

    `since` is the revision of its line's last base, link or claim. A branch took over the part
    `inherited` of the cost. `added` is the memory that this state holds beyond its parent.
    """

    entry: LogEntry
    value: Value
    since: int
    base: Blob
    cost: int = 0
    inherited: int = 0
    added: int = 0

    @staticmethod
    def of_base(entry: LogEntry, value: Value) -> "State":
        assert entry.base, "only an entry with a base has one"
        is_mapped = not entry.base.is_inline and value.dtype.kind != "string"
        is_mapped |= isinstance(value, ShelvedStrings)
        added = 0 if is_mapped else entry.base.size
        return State(entry, value, entry.revision, entry.base, added=added)

    def after(self, entry: LogEntry, delta: Delta | None) -> "State":
        """Return the state of `entry`, a child of this state's entry. A link has no delta."""
        value, copied = self.value, 0
        if delta:
            value, copied = value.after(delta, entry.variable.shape, entry.line)
        return self._child(entry, value, copied)

    def under(self, entry: LogEntry, change: Delta | MappedDelta) -> "State":
        """Return the state of the child `entry` as a layer on this one, with nothing copied."""
        value = Stacked(self.value, change, entry.variable.shape)
        return self._child(entry, value, change.nbytes if isinstance(change, Delta) else 0)

    def _child(self, entry: LogEntry, value: Value, copied: int) -> "State":
        size = entry.delta.size if entry.delta else 0
        cost = self.cost + max(LEAST_DELTA_COST, size, copied // _COPYING_SPEED)
        since, inherited = self.since, self.inherited
        if not entry.delta:
            since, inherited = entry.revision, 0
        elif entry.line != self.entry.line:
            since, inherited = entry.revision, self.cost
        return State(entry, value, since, self.base, cost, inherited, added=copied)

    def advanced(self, twin: "State", later: "State") -> "State | None":
        """Repeat on this state the changes that made `later` of `twin`, its equal on an old base.

        Return None if the journal cannot tell those changes, so that the log must be replayed.
        """
        if later.since != twin.since:
            return None
        value = later.value.moved_onto(self.value, twin.value, later.entry.line)
        if value is None:
            return None
        return replace(
            self, entry=later.entry, value=value, cost=self.cost + later.cost - twin.cost
        )

    @property
    def wants_base(self) -> bool:
        """Whether replaying its own chain costs over half as much as reading a new base.

        In a bounded folder, a chain must end sooner if the changed rows would not fit.
        """
        return self.value.holds_many_strings or self.cost - self.inherited > self._usual_cost

    @property
    def can_wait_for_base(self) -> bool:
        is_short = self.cost - self.inherited < _LONGEST_CHAIN * self._usual_cost
        return is_short and self.value.may_journal_more

    @property
    def _usual_cost(self) -> float:
        size = max(self.base.size, self.value.nbytes)
        return max(size * self.value.changed_share, LEAST_CHAIN_COST)
