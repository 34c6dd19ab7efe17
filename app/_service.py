"""What all requests share: the store, the threads that may block on it, and the limits' counts."""

import asyncio
from collections import Counter
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..predict.door import Predictor
from ..storage import Store
from ..storage._catalog import Address
from ..storage._model import StoredModel
from ..storage.backend import Backend
from ..tensor import ResourceExhaustedError, UnavailableError
from ._access import Access
from ._metrics import Metrics
from ._serving_config import ConfigPoller, predict_options
from ._settings import Settings
from ._watch import Watcher

# pyright: reportPrivateUsage=false


def open_store(settings: Settings, gc_interval: float | None) -> Store:
    return Store.open(
        settings.store,
        catalog=settings.catalog.get_secret_value() if settings.catalog else None,
        objects=settings.objects.get_secret_value() if settings.objects else None,
        keep_revisions=settings.keep_revisions,
        keep_seconds=settings.keep_seconds,
        gc_interval=gc_interval,
        max_create_bytes=settings.max_create_bytes,
    )


class Service:
    """Unless a method says otherwise, use it on the event loop only."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.access = Access(settings)
        self.store = open_store(settings, settings.gc_interval)
        self.catalog = self.store._catalog
        self.metrics = Metrics(self.store)
        self.watcher = Watcher(self.catalog, settings.poll_seconds)
        self.models = ConfigPoller(settings, self.watcher.watch)
        self.predictor = Predictor(
            Backend(self.store),
            predict_options(settings),
            lambda model, rows: self.metrics.batches.labels(model).observe(rows),
        )
        if settings.preload:
            self.watcher.prepare = self.predictor.prepare
        # Apart, so that neither queued writers nor long jobs can hold up a read.
        self.readers = ThreadPoolExecutor(16, "varhouse-read")
        self.writers = ThreadPoolExecutor(32, "varhouse-write")
        self.jobs = ThreadPoolExecutor(8, "varhouse-job")
        self.uploading = Counter[str]()
        self.shared_answers: dict[object, asyncio.Future[Any]] = {}
        self.stopping = False
        self.model = lru_cache(4096)(self._model)
        self._bytes_in_flight = 0
        self._waiters: set[asyncio.Event] = set()

    def _model(self, name: str, version: int | None, label: str | None) -> StoredModel:
        return self.store._model(Address(name, version, label))

    def expects(self, model: str) -> bool:
        """Whether a version of the model is on its way in."""
        return model in self.uploading or self.watcher.expects(model)

    def take(self, size: int, held: int) -> None:
        """Count `size` more bytes of a request that holds `held`. Give them back with `-size`."""
        limit, others = self.settings.max_bytes_in_flight, self._bytes_in_flight - held
        # Small requests always pass, so that a large one cannot shut everyone out.
        if size > 0 and others and held + size > 1 << 16 and self._bytes_in_flight + size > limit:
            raise ResourceExhaustedError(
                f"requests already hold {others} bytes, and this one would pass the limit of "
                f"{limit} (max_bytes_in_flight); try again shortly"
            )
        self._bytes_in_flight += size

    @contextmanager
    def waiter(self, model: str) -> Generator[asyncio.Event]:
        """An event that is set when the model may have changed, or the server is stopping."""
        if len(self._waiters) >= self.settings.max_waiters:
            raise ResourceExhaustedError(
                f"{len(self._waiters)} requests are waiting, which is the limit (max_waiters); "
                "try again shortly"
            )
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        self._waiters.add(event)
        try:
            with self.catalog.signals.subscribe(
                model, lambda: loop.call_soon_threadsafe(event.set)
            ):
                yield event
        finally:
            self._waiters.discard(event)

    def require_running(self) -> None:
        if self.stopping:
            raise UnavailableError("the server is stopping; try again")

    def stop_waiting(self) -> None:
        self.stopping = True
        for event in self._waiters:
            event.set()

    def close(self) -> None:
        self.models.close()
        self.watcher.close()
        self.predictor.close()
        for pool in (self.readers, self.writers, self.jobs):
            pool.shutdown(cancel_futures=True)
        self.store.close()
