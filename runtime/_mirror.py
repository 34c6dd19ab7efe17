"""A local copy of a model's variables, which a thread keeps current by deltas."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from ..tensor import (
    DeadlineExceededError,
    FailedPreconditionError,
    NotFoundError,
    OutOfRangeError,
    ResourceExhaustedError,
    Source,
    UnavailableError,
    VariableInfo,
)
from ..tensor.buffers import read_only
from ..tensor.delta import SharedArray
from ..tensor.dtypes import Array
from ..tensor.selection import Selection
from ..tensor.variables import Variables
from .records import Change, Changes

_log = logging.getLogger("varhouse")
_POLL_SECONDS = 1.0  # Also the longest that `close` waits for an idle poll.
_LONGEST_PAUSE = 2.0
_PASSING = (
    UnavailableError,
    DeadlineExceededError,
    ResourceExhaustedError,
    OutOfRangeError,
    NotFoundError,
)


class Mirror:
    """Follows a model, and only ever shows a whole revision.

    It reconnects by itself. When no deltas lead to the newest revision, it starts over
    from whole values, logs why, and counts that in `resets`.
    """

    def __init__(self, snapshot: Callable[[int], Source], changes: Callable[..., Changes]) -> None:
        self._snapshot, self._changes = snapshot, changes
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._values: dict[str, SharedArray] = {}
        self._changed_at: dict[str, int] = {}
        self._variables = Variables()
        self._store: str | None = None
        self._version = self.revision = self.resets = 0
        self._setback: Exception | None = None
        self._fatal: Exception | None = None
        self._advance(changes(0))  # Here, so that a wrong name or token raises at once.
        self._thread = threading.Thread(target=self._follow, name="varhouse-follow", daemon=True)
        self._thread.start()

    def wait(self, revision: int = 0, timeout: float = 30.0) -> Source:
        """The mirror's state, once that is `revision` or later. What it returns never changes.

        While you hold the result, a variable is copied before it is updated.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self.revision >= revision or self._closed.is_set(), timeout
            )
            if self._closed.is_set():
                raise self._fatal or FailedPreconditionError("the mirror is closed")
            if self.revision < revision:
                cause = f"; the last attempt failed: {self._setback}" if self._setback else ""
                raise DeadlineExceededError(
                    f"after {timeout:g} s the mirror is at revision {self.revision}, "
                    f"not {revision}{cause}"
                )
            values = {name: value.lease() for name, value in self._values.items()}
            view = _View(self._variables, values, dict(self._changed_at))
            view.version, view.revision = self._version, self.revision
            return view

    def close(self) -> None:
        self._stop(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self, error: Exception | None) -> None:
        with self._changed:
            if not self._closed.is_set():
                self._fatal = error
                self._closed.set()
                self._changed.notify_all()

    def _follow(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            try:
                self._advance(
                    self._changes(self.revision, store=self._store, timeout=_POLL_SECONDS)
                )
                pause, self._setback = 0.0, None
            except _PASSING as error:
                pause, self._setback = min(pause * 2 + 0.05, _LONGEST_PAUSE), error
            except Exception as error:
                self._stop(error)

    def _advance(self, changes: Changes) -> None:
        steps = self._start_over(changes) if changes.reset else changes.changes
        with self._changed:
            try:
                self._apply(steps)
            except BaseException as error:  # Out of memory, say: let nobody see half of it.
                self._stop(FailedPreconditionError(f"the mirror could not be updated: {error!r}"))
                raise
            if changes.reset and self._store:
                self.resets += 1
                _log.warning("the mirror started over: %s", changes.reset)
            self._store, self._version = changes.store, changes.version
            self.revision = changes.revision
            self._changed.notify_all()

    def _start_over(self, changes: Changes) -> list[Change]:
        """The steps to `changes.revision`, read whole. What is known to be unchanged stays."""
        is_later = changes.store == self._store and changes.revision > self.revision
        with self._snapshot(changes.revision) as source:
            gone = set(self._values).difference(source.variables)
            steps = [Change(name, changes.revision, None) for name in gone]
            for name, info in source.variables.items():
                if self._closed.is_set():
                    raise FailedPreconditionError("the mirror is closed")
                if not is_later or source.changed_at(name) != self._changed_at.get(name):
                    steps.append(Change(name, source.changed_at(name), info, value=source[name]))
        return steps

    def _apply(self, steps: list[Change]) -> None:
        for step in steps:
            self._changed_at[step.name] = step.revision
            if step.delta:
                self._values[step.name].apply(step.delta)
            elif step.value is not None:
                self._values[step.name] = SharedArray(read_only(step.value))
            else:
                self._values.pop(step.name, None)
                del self._changed_at[step.name]
        self._variables = self._variables.updated({s.name: s.info for s in steps if not s.delta})


class _View(Source):
    def __init__(
        self, variables: Variables, values: dict[str, Array], changed_at: dict[str, int]
    ) -> None:
        self._variables, self._values, self._changed_at = variables, values, changed_at

    @property
    def variables(self) -> Variables:
        return self._variables

    def _read(self, info: VariableInfo, selection: Selection) -> Array:
        return read_only(selection.take(self._values[info.name]))

    def changed_at(self, name: str) -> int:
        return self._changed_at[self._variables[name].name]
