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
from ..storage.backend import Backend, StoredRevision
from ..storage.records import Address, Commit
from ..tensor import (
    ConflictError,
    DeadlineExceededError,
    InvalidArgumentError,
    Operation,
    UnavailableError,
    UnimplementedError,
    VariableInfo,
)
from ..tensor.buffers import to_buffer
from ..tensor.dtypes import Array
from ._lock import SharedLock
from ._options import Options
from ._session import Session
from ._signature import DEFAULT_SIGNATURE, LoadedSignature, Tensors

_log = logging.getLogger("varhouse")
_QUICK_SECONDS = 0.0004  # About what handing a run to another thread and back costs.
_STALL_SECONDS = 0.01


class StaleEngineError(UnavailableError):
    """No changes lead from the engine's revision to the one wanted; a new engine is needed."""


@dataclass(eq=False)
class _Runner:
    """The ways to run one signature. Its engine owns it, and any thread may set a field.

    `quick` runs on the caller's thread, for inputs of at most `quick_bytes`.
    """

    run: Callable[[Tensors], Tensors]
    may_be_quick: bool
    quick: Callable[[Tensors], Tensors] | None = None
    quick_bytes: int = -1


class Engine:
    """Runs the signatures of the version at `address`, starting from the revision `source`.

    A Predictor owns it, and any thread may call it. Once it is `stale` it serves no more.
    """

    def __init__(
        self, backend: Backend, source: StoredRevision, options: Options, *, screen: bool
    ) -> None:
        self.address = Address(source.model, source.version)
        self.revision = source.revision
        self._backend = backend
        self._session = Session(source, options, screen=screen)
        self.signatures = self._session.signatures
        self._variables = source.variables
        self._timeout = options.timeout
        self._lock = SharedLock()
        self._runners: dict[LoadedSignature, _Runner] = {}
        self.stale = False

    @property
    def failure(self) -> UnimplementedError | None:
        """Why the version cannot predict: its default signature cannot run, or none can."""
        candidates = list(self.signatures.values())
        if DEFAULT_SIGNATURE in self.signatures:
            candidates = [self.signatures[DEFAULT_SIGNATURE]]
        if candidates and all(signature.refusal for signature in candidates):
            return _refused(candidates[0])
        return None

    def signature(self, name: str | None) -> LoadedSignature:
        """The signature of that name, or the default one, if it can run."""
        name = name or DEFAULT_SIGNATURE
        signature = self.signatures.get(name)
        if not signature:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise InvalidArgumentError(
                f'Serving signature name: "{name[:200]}" not found in signature def; '
                f"the model has {known}"
            )
        if signature.refusal:
            raise _refused(signature)
        return signature

    def prepare(self, signature: LoadedSignature) -> _Runner:
        """Have TensorFlow optimize a signature now, and not at its first request."""
        if signature not in self._runners:
            self._runners[signature] = _Runner(
                self._session.runner(signature), not signature.may_linger
            )
        return self._runners[signature]

    def run(
        self, signature: LoadedSignature, requests: Sequence[Tensors]
    ) -> tuple[int, list[Tensors]]:
        """Run a signature that writes nothing on each set of inputs, all on one revision."""
        runner = self.prepare(signature)
        self._lock.acquire_shared()
        try:
            self._check()
            start = time.perf_counter()
            answer = self.revision, [runner.run(inputs) for inputs in requests]
            took = time.perf_counter() - start
        finally:
            self._lock.release_shared()
        if runner.may_be_quick and took < _QUICK_SECONDS:
            if not runner.quick:
                runner.quick = self._session.runner(signature, on_this_thread=True)
            runner.quick_bytes = max(runner.quick_bytes, _bytes(requests))
        return answer

    def run_if_quick(
        self, signature: LoadedSignature, requests: Sequence[Tensors]
    ) -> tuple[int, list[Tensors]] | None:
        """Like `run`, if that takes no waiting and has been seen to take next to no time."""
        runner = self._runners.get(signature)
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
        self, signature: LoadedSignature, inputs: Tensors, idempotency_key: str | None = None
    ) -> tuple[int, Tensors]:
        """Run a signature that writes, on the newest revision, and commit what it changed."""
        run = self.prepare(signature).run
        deadline = time.monotonic() + self._timeout
        while True:
            if idempotency_key is not None:
                # The first answer is not kept, so a repeat can only be refused.
                self._backend.require_unused_key(self.address.model, idempotency_key)
            with self._lock.exclusive():
                self._advance()
                outputs, operations = self._attempt(signature, run, inputs)
                if not operations:
                    return self.revision, outputs
                commit = Commit(
                    operations,
                    if_revision=self.revision,
                    message=f"signature {signature.name}",
                    idempotency_key=idempotency_key,
                )
                try:
                    return self._commit(commit), outputs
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

    def _commit(self, commit: Commit) -> int:
        committed = self._backend.commit(self.address, commit)
        try:
            return committed.result(self._timeout).revision
        except TimeoutError:
            outcome = "were dropped" if committed.cancel() else "may still be committed"
            raise DeadlineExceededError(
                f"the store took over {self._timeout:g} s, and the signature's writes {outcome}"
            ) from None

    def _attempt(
        self, signature: LoadedSignature, run: Callable[[Tensors], Tensors], inputs: Tensors
    ) -> tuple[Tensors, list[Operation]]:
        """Run, note the writes and undo them. If they are committed they come back as changes."""
        session = self._session
        infos = [self._variables[name] for name in signature.writes]
        before = {info: session.read(info, signature.writes[info.name]) for info in infos}
        try:
            outputs = run(inputs)
            after = {info: session.read(info, signature.writes[info.name]) for info in infos}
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
        changes = self._backend.changes(self._backend.head(self.address), self.revision, None)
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
            elif change.info is None:
                self._give_up()  # The graph has lost a variable.
            elif change.delta and at > last_whole.get(change.name, -1):
                deltas.append(change)
            elif change.value is not None and at == last_whole[change.name]:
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
            _log.exception("updating the engine of model %r failed", self.address.model)
            self._give_up()

    def _check(self) -> None:
        if self.stale:
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.stale = True
        raise StaleEngineError(f"model {self.address.model!r} is loading anew; try again")


def _refused(signature: LoadedSignature) -> UnimplementedError:
    return UnimplementedError(f"signature {signature.name!r} cannot be served: {signature.refusal}")


def _bytes(requests: Sequence[Tensors]) -> int:
    return sum(
        value.nbytes + (sum(map(len, value.flat)) if value.dtype.hasobject else 0)
        for inputs in requests
        for value in inputs.values()
    )
