"""The engines of one store: loading them, keeping them current, and letting them go."""

import asyncio
import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from ..storage.backend import Backend
from ..storage.records import Address, Head
from ..tensor import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
    VarhouseError,
)
from ._batching import Answer, Batcher
from ._engine import Engine
from ._options import Options
from ._signature import DEFAULT_SIGNATURE, LoadedSignature, Tensors
from ._warmup import warm_up

T = TypeVar("T")

_log = logging.getLogger("varhouse")
_SWEEP_SECONDS = 1.0
# Loading the same graph again would only fail again.
_LASTING = (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnimplementedError,
)


class _Version(NamedTuple):
    """`born` tells apart imports that had the same version number."""

    model: str
    number: int
    born: int

    @staticmethod
    def of(head: Head) -> "_Version":
        return _Version(head.model, head.version, head.born)


class _Key(NamedTuple):
    """What one engine serves: a version's newest revision, or the one that a label pins."""

    version: _Version
    pinned_revision: int | None

    @staticmethod
    def of(head: Head) -> "_Key":
        return _Key(_Version.of(head), head.revision if head.pinned else None)


@dataclass(eq=False)
class _Slot:
    """An engine that is loading or loaded, or why it did not load. A Predictor owns it.

    One that is `prepared` stays until its version ends. Any thread may set a field.
    """

    loaded: Future[Engine | VarhouseError]
    prepared: bool = False
    last_used: float = field(default_factory=time.monotonic)

    @property
    def engine(self) -> Engine | None:
        found = self.loaded.result() if self.loaded.done() else None
        return found if isinstance(found, Engine) else None

    def failure(self) -> VarhouseError | None:
        """Why it cannot predict. This waits for the load."""
        found = self.loaded.result()
        return found.failure if isinstance(found, Engine) else found


class Predictor:
    """Gives each version of a store an engine. The service owns it, and closes it.

    Its coroutines belong to one event loop, and never block it for longer than a quick run. Its
    other methods block, and any thread may call them.

    Each model's highest version keeps its engine, and so does any that was `prepare`d. Those of
    pinned labels and of other versions are spare: only the most recently used are kept.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        observe_batch: Callable[[str, int], object] = lambda model, rows: None,
    ) -> None:
        self._backend = backend
        self._options = options
        self._observe_batch = observe_batch
        self._lock = threading.Lock()  # Guards the next three. No other is taken under it.
        self._slots: dict[_Key, _Slot] = {}
        self._verdicts: dict[_Version, VarhouseError | None] = {}  # They outlive spare engines.
        self._dropped_an_engine = False
        self._batcher = Batcher(options.batching) if options.batching else None
        threads = options.threads or max(4 * (os.cpu_count() or 1), 16)
        self._runs = ThreadPoolExecutor(threads, "varhouse-predict")
        self._loads = ThreadPoolExecutor(2, "varhouse-load")
        self._closing = threading.Event()
        self._sweeper = threading.Thread(
            target=self._keep_sweeping, name="varhouse-engines", daemon=True
        )
        self._sweeper.start()

    def prepare(self, head: Head) -> None:
        """Load and warm up a version, and keep its engine until the version ends.

        A graph that this installation cannot run is no error, since its variables can still be
        served, unless it would take over from a version that does predict.
        """
        if not self._backend.source(head).signatures:
            return
        slot = self._slot(head)
        slot.prepared = True
        try:
            failure = self._engine_in(slot, head).failure
            if failure:
                raise _cannot_predict(head, failure)
        except UnimplementedError as error:
            serving = self._backend.find(Address(head.model))
            if serving and not self._slot(serving).failure():
                raise
            _log.warning("%s", error)

    async def failure(self, head: Head, *, load: bool) -> VarhouseError | None:
        """Why a version that has signatures cannot predict, or None.

        With `load`, a version that was never loaded is loaded to find out. Without, it gets None.
        """
        with self._lock:
            if _Version.of(head) in self._verdicts:
                return self._verdicts[_Version.of(head)]
        if not load:
            return None
        try:
            source = await self._in_thread(partial(self._backend.source, head))
            if not source.signatures:
                return None
            return (await self.engine(head)).failure
        except VarhouseError as error:
            return error

    async def engine(self, head: Head) -> Engine:
        """An engine at the revision of `head` or, unless that is pinned, at a later one."""
        slot = self._slot(head)
        if not slot.loaded.done():
            await asyncio.wait([asyncio.wrap_future(slot.loaded)], timeout=self._options.timeout)
        if not slot.loaded.done():
            raise DeadlineExceededError(
                f"TensorFlow is still loading version {head.version} of model {head.model!r} "
                f"after {self._options.timeout:g} s; try again"
            )
        engine = self._engine_in(slot, head)
        if engine.revision < head.revision:
            await self._in_thread(partial(engine.catch_up, head.revision))
        return engine

    async def run(self, engine: Engine, signature: LoadedSignature, inputs: Tensors) -> Answer:
        """Run a signature that writes nothing, on inputs that have been checked."""
        run = partial(self._run, engine, signature)
        if self._batcher and signature.has_batch_axis and _has_rows(inputs):
            observe = partial(self._observe_batch, engine.address.model)
            return await self._batcher.submit(signature, inputs, run, observe)
        revision, (outputs,) = await run([inputs])
        return revision, outputs

    async def run_and_commit(
        self,
        engine: Engine,
        signature: LoadedSignature,
        inputs: Tensors,
        idempotency_key: str | None,
    ) -> Answer:
        """Run a signature that writes. The answer names the revision that holds its writes."""
        work = partial(engine.run_and_commit, signature, inputs, idempotency_key)
        return await self._in_thread(work)

    def sweep(self) -> None:
        """Free engines that nothing leads to, and keep idle ones from falling far behind."""
        with self._lock:
            slots = {key: slot for key, slot in self._slots.items() if slot.loaded.done()}
            judged = list(self._verdicts)
        if not slots:
            return
        models = self._backend.models()
        existing = {(model.name, info.version) for model in models for info in model.versions}
        for version in judged:
            if (version.model, version.number) not in existing:
                with self._lock:
                    self._verdicts.pop(version, None)
        pins = {(model.name, label.revision) for model in models for label in model.labels.values()}
        spare: list[_Key] = []
        for key, slot in slots.items():
            head = self._backend.find(Address(key.version.model, key.version.number))
            if key.pinned_revision:
                is_in_use = (key.version.model, key.pinned_revision) in pins
            else:
                is_in_use = head and head.born == key.version.born and head.state != "END"
            if not head or not is_in_use:
                self._drop(key, slot)
            elif slot.engine and key.pinned_revision:
                spare.append(key)
            elif slot.engine:
                if not slot.prepared and self._backend.find(Address(head.model)) != head:
                    spare.append(key)
                if slot.engine.revision < head.revision:
                    with suppress(VarhouseError):
                        slot.engine.catch_up(head.revision)
        spare.sort(key=lambda key: slots[key].last_used, reverse=True)
        for key in spare[self._options.max_spare_engines :]:
            self._drop(key, slots[key])

    def close(self) -> None:
        self._closing.set()
        self._sweeper.join()
        self._runs.shutdown(cancel_futures=True)
        self._loads.shutdown()
        self._slots.clear()

    async def _run(
        self, engine: Engine, signature: LoadedSignature, requests: Sequence[Tensors]
    ) -> tuple[int, list[Tensors]]:
        answer = engine.run_if_quick(signature, requests)
        if answer is None:
            answer = await self._in_thread(partial(engine.run, signature, requests))
        return answer

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._runs, work)

    def _slot(self, head: Head) -> _Slot:
        """The slot for `head`, which starts to load if it has no usable engine."""
        key = _Key.of(head)
        with self._lock:
            slot = self._slots.get(key)
            engine = slot.engine if slot else None
            if slot is None or (engine and engine.stale):
                loading = self._loads.submit(self._load, head)
                slot = self._slots[key] = _Slot(loading, prepared=bool(slot and slot.prepared))
        slot.last_used = time.monotonic()
        return slot

    def _engine_in(self, slot: _Slot, head: Head) -> Engine:
        found = slot.loaded.result()
        if isinstance(found, Engine):
            return found
        if not isinstance(found, _LASTING):
            self._drop(_Key.of(head), slot)
        raise _cannot_predict(head, found)

    def _load(self, head: Head) -> Engine | VarhouseError:
        """A failure is returned bare, so that no traceback keeps half a session alive."""
        try:
            found = self._new_engine(head)
        except VarhouseError as error:
            found = type(error)(str(error), error.details)
        except Exception as error:
            _log.exception("loading %s/%d failed", head.model, head.version)
            found = UnavailableError(f"loading it failed: {error!r}")
        with self._lock:
            if isinstance(found, Engine):
                self._verdicts[_Version.of(head)] = found.failure
            elif isinstance(found, _LASTING):
                self._verdicts[_Version.of(head)] = found
        return found

    def _new_engine(self, head: Head) -> Engine:
        source = self._backend.source(head)
        screen = source.uploaded and not self._options.allow_unsafe_ops
        engine = Engine(self._backend, source, self._options, screen=screen)
        replayed = warm_up(engine, source, self._options.warmup_iterations)
        if replayed:
            _log.info("warmed up %s/%d with %d requests", head.model, head.version, replayed)
        default = engine.signatures.get(DEFAULT_SIGNATURE)
        if default and not default.refusal:
            engine.prepare(default)
        return engine

    def _drop(self, key: _Key, slot: _Slot) -> None:
        """Requests in flight keep the engine until they end."""
        with self._lock:
            if self._slots.get(key) is slot:
                del self._slots[key]
                self._dropped_an_engine = True

    def _keep_sweeping(self) -> None:
        while not self._closing.wait(_SWEEP_SECONDS):
            if self._dropped_an_engine:
                self._dropped_an_engine = False
                gc.collect()  # TensorFlow's graphs are cycles, and far larger than they look.
            with suppress(VarhouseError):  # Requests meet the same trouble, and report it.
                self.sweep()


def _has_rows(inputs: Tensors) -> bool:
    return all(value.ndim and len(value) for value in inputs.values())


def _cannot_predict(head: Head, why: VarhouseError) -> VarhouseError:
    where = f"version {head.version} of model {head.model!r}"
    return type(why)(f"{where} cannot predict: {why}", why.details)
