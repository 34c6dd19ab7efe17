"""Give long chains of deltas a new base, in the background."""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from ...base import UnavailableError, VarhouseError, per_process
from ...tensor.arrays import Array, Hasher
from ..catalog.changes import LogEntry
from ..catalog.database import closed
from ..catalog.schema import changes
from ..values.cache import Values
from ..values.files import Files
from ..values.lease import Lease
from ..values.memory import trim_heap
from ..values.state import State
from ..values.value import Purpose
from ._rows import BASE, ROW_KEY, as_parameters, set_columns

_log = logging.getLogger("varhouse")
_CATCH_UPS = 4
_TRIMMED_FROM = 64 << 20
_PAUSE_AFTER_FAILURE = 2.0
_RESTS_PER_WORK, _LONGEST_REST = 8, 5.0

_c = changes.c
_HOLDER = (
    select(*ROW_KEY)
    .filter_by(model=bindparam("model"), born=bindparam("born"), name=bindparam("name"))
    .where(_c.base_digest == bindparam("digest"), _c.base_segments.is_not(None))
    .order_by(_c.revision.desc())
    .limit(1)
)
# It changes nothing, but clean-up cannot drop that base until the transaction has ended.
_HOLD_BASE = (
    update(changes)
    .filter_by(**{column.name: bindparam(f"its_{column.name}") for column in ROW_KEY})
    .where(_c.base_digest.is_not(None))
    .values(epoch=_c.epoch)
)


class _Variable(NamedTuple):
    values: Values
    line: int
    name: str


class _Wish(NamedTuple):
    may_write: bool
    can_wait: bool


class Rewriter:
    """The rewriter has one thread while there is work. Asking never blocks, and no commit waits.

    A base is added to a row that exists, in a short transaction. It changes no value, so
    it needs no turn, and a failure costs only time.

    Under a flood of commits, bases would have twice the bytes of the commits themselves. So it
    rests up to five seconds after each, unless a variable cannot wait or `finish` is called.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        per_process(self._start_afresh)

    def _start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._wanted: dict[_Variable, _Wish] = {}
        self._thread: threading.Thread | None = None
        self._is_working = False
        self._begun = self._ended = self._awaited = 0
        self._rests_until = 0.0

    def rewrite(self, values: Values, state: State) -> None:
        self._want(values, state, _Wish(may_write=True, can_wait=state.can_wait_for_base))

    def adopt(self, values: Values, state: State) -> None:
        """Move to a newer base if a writer has made one. This lets go of the changed rows."""
        self._want(values, state, _Wish(may_write=False, can_wait=False))

    def finish(self) -> None:
        """Wait for what has been asked so far."""
        with self._changed:
            self._awaited = last = self._begun + len(self._wanted)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended >= last or not self._is_working)

    def stop(self) -> None:
        """Give up what is unfinished. The variable's next writer takes it up."""
        with self._changed:
            self._stop.set()
            self._changed.notify_all()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _want(self, values: Values, state: State, wish: _Wish) -> None:
        variable = _Variable(values, state.entry.line, state.entry.name)
        with self._changed:
            if self._stop.is_set():
                return
            if wish.may_write or variable not in self._wanted:
                self._wanted[variable] = wish
                if not wish.can_wait:
                    self._changed.notify_all()
            if not self._is_working:
                self._thread = threading.Thread(target=self._work, name="varhouse-rewrite")
                self._thread.daemon = True
                self._thread.start()
                self._is_working = True

    def _work(self) -> None:
        while job := self._next():
            variable, may_write = job
            try:
                self._rebase(variable, may_write=may_write)
            except Exception as error:
                if not self._stop.is_set():
                    trace = not isinstance(error, VarhouseError)
                    _log.warning("no new base for %r: %s", variable.name, error, exc_info=trace)
                    self._end_job()
                    self._stop.wait(_PAUSE_AFTER_FAILURE if self._wanted else 0)
            self._end_job()

    def _next(self) -> tuple[_Variable, bool] | None:
        with self._changed:
            while self._wanted and not self._stop.is_set():
                rest = self._rests_until - time.monotonic()
                is_resting = rest > 0 and self._begun >= self._awaited
                for variable, wish in self._wanted.items():
                    if not (is_resting and wish.can_wait):
                        self._begun += 1
                        return variable, self._wanted.pop(variable).may_write
                self._changed.wait(rest)
            self._wanted, self._is_working = {}, False
            self._changed.notify_all()
            return None

    def _end_job(self) -> None:
        with self._changed:
            self._ended = self._begun
            self._changed.notify_all()

    def _rebase(self, variable: _Variable, *, may_write: bool) -> None:
        values, line, name = variable
        began = time.monotonic()
        state = values.newest(line, name)
        if not state or not state.wants_base:
            return
        has_base = values.log.has_base_after(state.since, state.entry)
        if not has_base and not (may_write and self._write_base(values, state)):
            return
        fresh = values.replay(state.entry, lambda _: None)
        fits = fresh.value.nbytes <= values.contents.memory.budget
        if fresh.value.base.bring_near() and fits and fresh.value.dtype.kind != "string":
            purpose = Purpose.PREPARE if may_write else Purpose.READ
            for _ in self._pieces(fresh, purpose):  # So that no request has to verify it.
                pass
        # Whoever next needs the newest value replays what little is left.
        twin = state
        for _ in range(_CATCH_UPS):
            newest = values.newest(line, name)
            if newest and newest.entry.revision > fresh.entry.revision:
                # Reading the log is hardly faster than a busy writer, so it may never catch up.
                fresh = fresh.advanced(twin, newest) or _continued(values, fresh, newest.entry)
                twin = newest
        values.rebased(fresh)
        for old in (state.value, state.value.base):
            old.retire()  # Pinned labels may keep it for long.
        if state.value.nbytes >= _TRIMMED_FROM:
            trim_heap()
        if not has_base:
            now = time.monotonic()
            self._rests_until = now + min((now - began) * _RESTS_PER_WORK, _LONGEST_REST)

    def _write_base(self, values: Values, state: State) -> bool:
        """Store the state's value as a base. Return False if another process is doing so."""
        entry, version, db = state.entry, values.log.version, values.log.db
        variable = Hasher().update(ascii((version, entry.line, entry.name)).encode()).hexdigest()
        session = db.session()
        unlock = db.try_lock(session, f"rewrite-{variable[:16]}")
        if not unlock:
            return False
        try:
            holder = None  # The row that keeps the old base's segments, which the new one shares.
            if state.base.segments:
                wanted = {"name": entry.name, "digest": state.base.digest}
                holder = session.one(_HOLDER, model=version.model, born=version.born, **wanted)
            with Lease(session, self._files, paced=True) as lease:
                pieces = self._pieces(state, Purpose.REUSE)
                shared = state.base.segments if holder else ()
                base, data = lease.put_value(entry.variable, pieces, shared)
                lease.sync()
                with db.transaction(session):
                    if holder and not session.run(_HOLD_BASE, **as_parameters(holder._asdict())):
                        raise UnavailableError("a clean-up has just removed the old base")
                    set_columns(
                        session, replace(entry, base=base).to_row(version, data, None), BASE
                    )
                    lease.record()
        finally:
            unlock()
        return True

    def _pieces(self, state: State, purpose: Purpose) -> Iterator[Array]:
        for piece in state.value.pieces(purpose):
            if self._stop.is_set():
                raise closed()
            yield piece


def _continued(values: Values, start: State, entry: LogEntry) -> State:
    return values.replay(entry, lambda e: start if e.revision == start.entry.revision else None)
