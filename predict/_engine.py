"""One version's graph on TensorFlow, holding exactly one revision at a time.

Predictions share a lock that an update holds alone, so none sees part of a commit. The engine
only ever moves forward, and only by what the store reports.
"""

import logging
import random
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from ..runtime import Change
from ..storage._model import StoredModel
from ..tensor import (
    ConflictError,
    InvalidArgumentError,
    Operation,
    Source,
    UnavailableError,
    UnimplementedError,
    VariableInfo,
)
from ..tensor.buffers import to_buffer
from ..tensor.dtypes import Array
from ._graph import Entry, Tensors
from ._lock import SharedLock
from ._options import Options
from ._session import Session

DEFAULT_SIGNATURE = "serving_default"

_log = logging.getLogger("varhouse")
_QUICK_SECONDS = 0.0004  # About what handing a run to another thread and back costs.
_STALL_SECONDS = 0.01


class StaleEngineError(UnavailableError):
    """No changes lead from the engine's revision to the one wanted; a new engine is needed."""


@dataclass(eq=False)
class _Runner:
    """`quick` runs on the caller's thread, for inputs of at most `quick_bytes`."""

    run: Callable[[Tensors], Tensors]
    may_be_quick: bool
    quick: Callable[[Tensors], Tensors] | None = None
    quick_bytes: int = -1


class Engine:
    """Runs the signatures of `model`, which is narrowed to a version, starting from `source`."""

    def __init__(
        self, model: StoredModel, source: Source, options: Options, *, screen: bool
    ) -> None:
        self.model, self.version, self.revision = model, source.version, source.revision
        self._session = Session(source, options, screen=screen)
        self.entries, self._variables = self._session.entries, source.variables
        self._timeout = options.timeout
        self._lock = SharedLock()
        self._runners: dict[Entry, _Runner] = {}
        self.stale = False

    def entry(self, signature: str | None) -> Entry:
        name = signature or DEFAULT_SIGNATURE
        if not (entry := self.entries.get(name)):
            known = ", ".join(map(repr, self.entries)) or "none"
            raise InvalidArgumentError(
                f'Serving signature name: "{name[:200]}" not found in signature def; '
                f"the model has {known}"
            )
        if entry.refusal:
            raise UnimplementedError(f"signature {name!r} cannot be served: {entry.refusal}")
        return entry

    def prepare(self, entry: Entry) -> _Runner:
        """Have TensorFlow optimize a signature now, and not at its first request."""
        if entry not in self._runners:
            self._runners[entry] = _Runner(self._session.runner(entry), not entry.may_linger)
        return self._runners[entry]

    def run(self, entry: Entry, requests: Sequence[Tensors]) -> tuple[int, list[Tensors]]:
        """Run a signature that writes nothing on each set of inputs, all on one revision."""
        runner = self.prepare(entry)
        self._lock.acquire_shared()
        try:
            self._check()
            start = time.perf_counter()
            answer = self.revision, [runner.run(inputs) for inputs in requests]
            took = time.perf_counter() - start
        finally:
            self._lock.release_shared()
        if runner.may_be_quick and took < _QUICK_SECONDS:
            runner.quick = runner.quick or self._session.runner(entry, on_this_thread=True)
            runner.quick_bytes = max(runner.quick_bytes, _bytes(requests))
        return answer

    def run_if_quick(
        self, entry: Entry, requests: Sequence[Tensors]
    ) -> tuple[int, list[Tensors]] | None:
        """Like `run`, if that takes no waiting and has been seen to take next to no time."""
        runner = self._runners.get(entry)
        if not (runner and runner.quick and runner.may_be_quick):
            return None
        if _bytes(requests) > runner.quick_bytes or not self._lock.acquire_shared(blocking=False):
            return None
        start = time.thread_time()
        try:
            self._check()
            return self.revision, [runner.quick(inputs) for inputs in requests]
        finally:
            self._lock.release_shared()
            if time.thread_time() - start > _STALL_SECONDS:  # Its cost depends on the values.
                runner.may_be_quick = False

    def run_and_commit(
        self, entry: Entry, inputs: Tensors, idempotency_key: str | None = None
    ) -> tuple[int, Tensors]:
        """Run a signature that writes, on the newest revision, and commit what it changed."""
        run, deadline = self.prepare(entry).run, time.monotonic() + self._timeout
        while True:
            if idempotency_key is not None:
                # The first answer is not kept, so a repeat can only be refused.
                self.model.receipt(idempotency_key).find(self.model.catalog, self.model.name)
            with self._lock.exclusive():
                self._advance()
                outputs, operations = self._attempt(entry, run, inputs)
                if not operations:
                    return self.revision, outputs
                try:
                    return self.model.commit(
                        operations,
                        if_revision=self.revision,
                        message=f"signature {entry.name}",
                        idempotency_key=idempotency_key,
                    ), outputs
                except ConflictError:
                    if time.monotonic() > deadline:
                        raise
            time.sleep(random.random() * 0.005)

    def catch_up(self, revision: int) -> None:
        """Move to `revision`, which exists, or past it."""
        with self._lock.exclusive():
            while self.revision < revision:
                before = self.revision
                self._advance()
                if self.revision == before:
                    self._give_up()

    def _attempt(
        self, entry: Entry, run: Callable[[Tensors], Tensors], inputs: Tensors
    ) -> tuple[Tensors, list[Operation]]:
        """Run, note the writes and undo them. If they are committed they come back as changes."""
        session = self._session
        infos = [self._variables[name] for name in entry.writes]
        before = {info: session.read(info, entry.writes[info.name]) for info in infos}
        try:
            outputs = run(inputs)
            after = {info: session.read(info, entry.writes[info.name]) for info in infos}
        finally:
            with self._changing():
                session.assign(before)
        return outputs, [
            Operation("assign", info.name, value)
            for info, value in after.items()
            if value.shape != before[info].shape or to_buffer(value) != to_buffer(before[info])
        ]

    def _advance(self) -> None:
        self._check()
        changes = self.model.changes(self.revision)
        if changes.reset:
            self._give_up()
        with self._changing():
            self._apply(changes.changes)
        self.revision = changes.revision

    def _apply(self, changes: list[Change]) -> None:
        last_whole = {c.name: at for at, c in enumerate(changes) if c.value is not None}
        values: dict[VariableInfo, Array] = {}
        deltas: list[Change] = []
        for at, change in enumerate(changes):
            if change.name not in self._session.targets:
                if change.info and change.info.in_graph:
                    self._give_up()  # Only the graph's own restore op knows where it goes.
            elif change.delta and at > last_whole.get(change.name, -1):
                deltas.append(change)
            elif change.info and change.value is not None and at == last_whole[change.name]:
                values[change.info] = change.value
        self._session.assign(values)
        self._variables = self._variables.updated({info.name: info for info in values})
        for change in deltas:
            assert change.delta
            self._session.apply(self._variables[change.name], change.delta)

    @contextmanager
    def _changing(self) -> Generator[None]:
        """A change that fails halfway leaves the session at no revision at all."""
        try:
            yield
        except Exception:
            _log.exception("updating the engine of model %r failed", self.model.name)
            self._give_up()

    def _check(self) -> None:
        if self.stale:
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.stale = True
        raise StaleEngineError(f"model {self.model.name!r} is loading anew; try again")


def _bytes(requests: Sequence[Tensors]) -> int:
    return sum(
        value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0)
        for inputs in requests
        for value in inputs.values()
    )
