"""The store's one door for the service and for predictions. Its records are in `records.py`."""

# pyright: reportPrivateUsage=false
import os
import shutil
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from ..runtime import Changes, Model, ModelInfo, Revision, Snapshot
from ..runtime.records import VersionState
from ..tensor import Source, VarhouseError
from ..tensor.source import Progress
from . import _disk, _import, _names
from ._difference import difference, touched
from ._feed import changes_since
from ._log import expired
from ._store import Store
from ._version import StoredRevision
from .records import Address, Arrival, Commit, Committed, Comparison, Head, Origin, Revert

__all__ = ["Backend", "StoredRevision"]


class Backend:
    """An open store. Whoever opens it closes it, and any thread may call it meanwhile.

    `find` and `head` may run on an event loop if `answers_at_once`. A method that returns a future
    or has `cached` in its name never blocks. All others may wait for a disk or a network.

    A write waits in its model's queue and takes no thread meanwhile. Cancelling its future drops
    it, unless it has begun.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._catalog = store, store._catalog
        self.identity, self.folder = self._catalog.identity, self._catalog.folder
        self.answers_at_once = self._catalog.db.is_local
        self._writers = ThreadPoolExecutor(32, "varhouse-write")

    @classmethod
    def open(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Takes the arguments of `Store.open`."""
        return cls(Store.open(path, **options))

    def close(self) -> None:
        self._writers.shutdown(cancel_futures=True)
        self._store.close()

    def find(self, address: Address) -> Head | None:
        """The newest revision at `address`, if there is such a model, version or label."""
        return self._catalog.find(address)

    def head(self, address: Address, revision: int | None = None) -> Head:
        """The newest revision at `address`, or `revision`. The error says why there is none."""
        return self._catalog.head(address, revision)

    def when(
        self, address: Address, is_wanted: Callable[[Head | None], bool]
    ) -> Future[Head | None]:
        """A future of what `find` gives, once that `is_wanted`. Cancel it to stop waiting.

        The store's own thread asks `is_wanted` soon, and again after each change of the model by
        any process, so it must be quick. If the catalog fails, so does the future.
        """
        future: Future[Head | None] = Future()

        def look(_: object = None) -> None:
            with suppress(InvalidStateError):
                try:
                    head = self.find(address)
                    if is_wanted(head):
                        future.set_result(head)
                except VarhouseError as error:
                    future.set_exception(error)

        subscription = ExitStack()
        subscription.enter_context(self._catalog.signals.subscribe(address.model, look))
        future.add_done_callback(lambda _: subscription.close())
        self._writers.submit(look)
        return future

    def wake(self, model: str) -> None:
        """Have the model's waiters asked again, as what they want has changed. Never blocks."""
        self._catalog.signals.announce(model)

    def models(self, only: str | None = None) -> list[ModelInfo]:
        return _names.list_models(self._catalog, only)

    def revisions(self, head: Head, *, before: int | None, limit: int) -> list[Revision]:
        """The kept revisions up to `head`, newest first."""
        before = head.revision + 1 if before is None else min(before, head.revision + 1)
        return self.model(Address(head.model, head.version)).revisions(before=before, limit=limit)

    def origins(self, model: str) -> dict[int, Origin]:
        """The versions that came from watched files."""
        return _names.list_origins(self._catalog, model)

    def source(self, head: Head) -> StoredRevision:
        return self._catalog.open(head)

    def cached_source(self, head: Head) -> StoredRevision | None:
        """The same, if that takes no work."""
        return self._catalog.known(head)

    def snapshot(self, source: StoredRevision) -> Snapshot:
        """Futures over a revision, which share their loads with all others of this store."""
        return self._store._model(Address(source.model)).futures(source)

    def changes(self, head: Head, since: int, store: str | None) -> Changes:
        """What leads to `head` from revision `since`, of which `store` was the history."""
        return changes_since(self._catalog, head, since, store)

    def history_of(self, head: Head) -> str:
        """What a listing or a feed at `head` gives as its `store`. Never blocks."""
        return self.identity

    def compare(self, head: Head, *, after: str, limit: int) -> Comparison:
        """What the revision changed, for up to `limit` variables whose names follow `after`."""
        history = self.revisions(head, before=None, limit=2)
        if not history or history[0].revision != head.revision:
            raise expired(head.model, head.revision)
        previous = history[1].revision if history[1:] else None
        old = self.source(head._replace(revision=previous)) if previous else None
        new = self.source(head)
        names = touched(old, new)
        rest = [name for name in names if name > after]
        page = [difference(old, new, name) for name in rest[:limit]]
        last = page[-1].name if len(page) < len(rest) else None
        return Comparison(history[0], previous, len(names), page, last)

    def commit(self, address: Address, request: Commit | Revert) -> Future[Committed]:
        """The future ends once the revision is durable."""
        model = self._store._model(address)
        if isinstance(request, Revert):
            return self._writers.submit(
                model.restore,
                *(request.revision, request.if_revision, request.message, request.idempotency_key),
            )
        check = request.precondition
        return self._writers.submit(
            model.apply,
            request.operations,
            *(request.if_revision, request.message, request.set_label, request.idempotency_key),
            check and (lambda parent: check(parent.tag_of)),
        )

    def require_unused_key(self, model: str, key: str) -> None:
        """Raise ConflictError if a write to the model has carried this idempotency key."""
        self._store._model(Address(model)).receipt(key).find(self._catalog, model)

    def set_label(
        self, model: str, label: str, *, version: int | None, revision: int | None
    ) -> Future[Committed]:
        return self._writers.submit(
            _names.set_label, self._catalog, model, label, version, revision
        )

    def remove_label(self, model: str, label: str) -> Future[None]:
        return self._writers.submit(_names.remove_label, self._catalog, model, label)

    def set_states(self, model: str, states: Mapping[int, VersionState]) -> Future[None]:
        return self._writers.submit(_names.set_states, self._catalog, model, states)

    def delete(self, address: Address) -> Future[None]:
        """Remove a version that has no label, or a whole model."""
        return self._writers.submit(_names.remove, self._catalog, address)

    def import_version(
        self, address: Address, source: Source, arrival: Arrival, progress: Progress | None = None
    ) -> Committed:
        """Store `source` as a new version, which appears whole or not at all."""
        receipt = None
        if arrival.idempotency_key is not None:
            model = self._store._model(Address(address.model))
            receipt = model.receipt(arrival.idempotency_key, address.version, arrival.digest)
        how = _import.Arrival(arrival.state, arrival.uploaded, arrival.stamp, receipt)
        return _import.import_version(self._catalog, address, source, how, progress)

    @contextmanager
    def scratch_folder(self) -> Generator[Path]:
        """An empty folder on the store's disk, removed at the end or after a crash.

        Errors of the disk within the block become ours.
        """
        with _disk.errors(self.folder), self._catalog.files.temporary() as unused:
            folder = unused.with_suffix(".upload")
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def model(self, address: Address) -> Model:
        """The blocking handle that a `Store` gives its users."""
        return self._store._model(address)
