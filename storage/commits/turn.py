"""Be a model's only writer, among all processes."""

import secrets
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, bindparam, insert, select, update

from ...base import UnavailableError
from ...runtime.records import Action
from ..catalog.database import Database, Session, clock
from ..catalog.schema import counters, events
from ..records import Point

_c = counters.c
_ADVANCE = (
    update(counters)
    .where(_c.model == bindparam("name"))
    .where(_c.writes == bindparam("seen_writes"), _c.epoch == bindparam("seen_epoch"))
    .values(revision=bindparam("new_revision"), epoch=bindparam("new_epoch"), writes=_c.writes + 1)
)
_RECOUNT = update(counters).filter_by(model=bindparam("name")).values(writes=bindparam("number"))
_ADD_COUNTER, _ADD_EVENT = insert(counters), insert(events)


@lru_cache
def _counter(now: ColumnElement[float]) -> Any:
    return select(_c.revision, _c.epoch, _c.writes, now.label("now")).filter_by(
        model=bindparam("model")
    )


class Turns:
    """Hands out turns, and remembers what this process has written. Thread-safe.

    An epoch names a stretch of one history. A catalog may be replaced by an older copy whenever
    this process is not looking, so its first commit begins a new epoch. So does the first after
    the database has restarted, or once the counter is seen to have gone back.
    """

    def __init__(self, db: Database, on_write: Callable[[str], None]) -> None:
        self.db, self._on_write = db, on_write
        self._last_commits: dict[str, tuple[object, int]] = {}
        self.has_written = False
        self.busy_seconds = 0.0
        """About how long this process's queues of writes have had turns, in all."""

    @contextmanager
    def take(self, session: Session, model: str) -> Generator["Turn"]:
        with session.locked(f"model-{model}", f"model {model!r}"):
            yield Turn(self, session, model)

    @contextmanager
    def try_take(self, model: str, seconds: float) -> Generator["Turn | None"]:
        session = self.db.session()
        unlock = self.db.try_lock(session, f"model-{model}", seconds)
        began = time.monotonic()
        try:
            yield Turn(self, session, model) if unlock else None
        finally:
            self.busy_seconds += time.monotonic() - began
            if unlock:
                unlock()

    def may_continue(self, model: str, era: object, writes: int) -> bool:
        last = self._last_commits.get(model)
        return last is not None and last[0] == era and last[1] <= writes

    def wrote(self, model: str, era: object, writes: int, *, has_committed: bool) -> None:
        if has_committed:
            self._last_commits[model] = era, writes
        self.has_written = True
        self._on_write(model)


class Turn:
    """A turn makes its holder the model's only writer, so what it reads holds until its `write`.

    That write also checks the model's counter, so a lost lock cannot lose a commit.
    `now` is the catalog's clock. `number` counts the model's writes, this one included.
    """

    def __init__(self, turns: Turns, session: Session, model: str) -> None:
        self.session, self.model, self._turns = session, model, turns
        self._era = session.db.era(session)
        self._seen = seen = session.one(_counter(session.db.now), model=model)
        self.now: float = (seen or session.one(clock(session.db.now))).now
        self.number: int = seen.writes + 1 if seen else 1
        self._last = self._first = Point(seen.revision, seen.epoch) if seen else Point(0, 0)
        if seen and turns.may_continue(model, self._era, seen.writes):
            self._epoch: int = seen.epoch
        else:
            self._epoch = 1 + secrets.randbits(48)
        self._has_event = False
        self._on_success: list[Callable[[], object]] = []

    def on_success(self, call: Callable[[], object]) -> None:
        """Have `call` run once the turn's `write` is durable."""
        self._on_success.append(call)

    @property
    def next(self) -> Point:
        return Point(self._last.revision + 1, self._epoch)

    def advance(self) -> Point:
        """Use up the `next` revision."""
        self._last = self.next
        return self._last

    @contextmanager
    def write(self, *, frees_space: bool = False, is_long: bool = False) -> Generator[Session]:
        session = self.session
        with session.db.transaction(session, frees_space=frees_space, is_long=is_long):
            self._count()
            yield session
        has_committed = self._last != self._first
        self._turns.wrote(self.model, self._era, self.number, has_committed=has_committed)
        for call in self._on_success:
            call()

    def _count(self) -> None:
        revision, epoch = self._last
        if not self._seen:
            self.session.run(
                _ADD_COUNTER, model=self.model, revision=revision, epoch=epoch, writes=1
            )
            return
        seen = {
            "name": self.model,
            "seen_writes": self._seen.writes,
            "seen_epoch": self._seen.epoch,
        }
        if not self.session.run(_ADVANCE, **seen, new_revision=revision, new_epoch=epoch):
            raise UnavailableError(
                f"another process wrote to model {self.model!r} out of turn, so the lock was lost; "
                "nothing was written, so try again"
            )

    def add_event(
        self,
        action: Action,
        author: str | None,
        *,
        label: str | None = None,
        version: int | None = None,
        revision: int | None = None,
        previous_version: int | None = None,
        left_behind: int | None = None,
    ) -> None:
        """Log an event. Call this inside `write`. Each further one counts as another write."""
        if self._has_event:
            self.number += 1
            self.session.run(_RECOUNT, name=self.model, number=self.number)
        self._has_event = True
        row = {"model": self.model, "number": self.number, "time": self.now, "author": author}
        row |= {"previous_version": previous_version, "left_behind": left_behind}
        self.session.run(
            _ADD_EVENT, **row, action=action, label=label, version=version, revision=revision
        )
