"""The store's one door for the service and for predictions. Its records are in `records.py`."""

import os
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal, Self, Unpack

from ..base import AlreadyExistsError, MismatchError, Periodic, memory_limit
from ..runtime import Changes, Event, ModelInfo, Revision, Snapshot
from ..runtime.futures import Registry, SharedSnapshot, Waits
from ..runtime.records import VersionState
from ..tensor import Source
from ..tensor.sources import Progress
from ..tensor.variables import is_followed, shown_name
from . import _disk
from ._opening import Opened, is_embedded, open_folder, writable_stand_in
from .catalog import heads, listings
from .catalog.retention import Keeping, as_settings
from .catalog.splits import find_split
from .catalog.waiters import Waiters
from .commits import defaults, labels
from .commits.group import Group
from .commits.imports import Import
from .commits.plans import conflicts
from .commits.queue import Queues
from .commits.receipts import Receipt
from .commits.rules import Rules, check_promotion
from .commits.turn import Turn, Turns
from .gates import Gates
from .history.difference import difference, touched
from .history.feed import History, changes_since
from .history.holds import Holds
from .history.key_changes import changed_keys
from .history.revision import StoredRevision
from .history.versions import Versions
from .history.whole_copy import WholeCopy
from .records import (
    Address,
    Ages,
    Arrival,
    Cleaned,
    Commit,
    Committed,
    Comparison,
    Head,
    Origin,
    Rebase,
    Split,
    Usage,
    Write,
)
from .upkeep.backup import backup
from .upkeep.cleanup import CleanUp
from .upkeep.rewriter import Rewriter
from .upkeep.usage import usage
from .upkeep.verify import verify
from .values.contents import Contents
from .values.memory import Memory

__all__ = [
    "Backend",
    "Opens",
    "StoredRevision",
    "WholeCopy",
    "changed_keys",
    "is_embedded",
    "writable_stand_in",
]

_MAX_CREATE_BYTES = 16 << 30
_MEMORY_SHARE = 8  # Changed rows and whole copies get this part of the process's limit.


class _HeldSnapshot(SharedSnapshot):
    let_go: Callable[[], object]

    def close(self) -> None:
        super().close()
        self.let_go()


class Opens:
    """Gives a `Backend`, and the `Store` that wraps one, the same `open`."""

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        catalog: str | None = None,
        objects: str | None = None,
        keep_revisions: int | None = None,
        keep_seconds: float | None = None,
        gc_interval: float | None = 60,
        cache_bytes: int | None = None,
        max_create_bytes: int = _MAX_CREATE_BYTES,
        max_cache_bytes: int | None = None,
        require_finite: bool | None = None,
        keep: str | None = None,
        keep_bytes: int | Literal["auto"] | None = None,
        keep_versions: int | Literal["all"] | None = None,
        block_cache: str | None = None,
    ) -> Self:
        """Open the store in the folder `path`, creating it if need be.

        With a PostgreSQL URL as `catalog` and an S3 URL as `objects`, the folder is only a cache,
        of at most `max_cache_bytes`. What does not fit is read by ranges, through the Valkey or
        Redis at the URL `block_cache` if one is given.

        Clean-up runs every `gc_interval` seconds, and on closing after writes. Of each version
        it keeps pinned revisions, the newest `keep_revisions` (100), and all that were the newest
        within `keep_seconds` (60). Beyond that window it keeps landmarks and the tiers of `keep`
        ("1m:1h,1h:2d,1d:14d", or "none" if only the window was set), within `keep_bytes`. Of the
        versions that have ended and have no label, it keeps `keep_versions`. The store remembers
        these five for all who open it.

        A write that brings a NaN, or makes a finite value infinite, is refused if a signature reads
        the variable. `require_finite=True` refuses it for every variable, and False for none.
        """
        keeping = Keeping(keep=keep, keep_bytes=keep_bytes, keep_versions=keep_versions)
        keeping.update(keep_revisions=keep_revisions, keep_seconds=keep_seconds)
        folder = Path(path).expanduser().absolute()
        settings = as_settings(keeping)
        opened = open_folder(folder, catalog, objects, settings, max_cache_bytes, block_cache)
        rules = Rules(max_create_bytes, require_finite)
        return cls._from(Backend(folder, opened, rules, gc_interval, cache_bytes))

    @classmethod
    def _from(cls, backend: "Backend") -> Self:
        raise NotImplementedError


class Backend(Opens):
    """An open store. Whoever opens it closes it, and any thread may call it meanwhile.

    `find`, `head` and `split` may run on an event loop if `answers_at_once`. A method that returns
    a future or has `cached` in its name never blocks. All others may wait for I/O.

    A write waits in its model's queue and takes no thread meanwhile. Cancelling its future drops
    it, unless it has begun. A forked child may go on using all of it.
    """

    def __init__(
        self,
        folder: Path,
        opened: Opened,
        rules: Rules,
        gc_interval: float | None,
        cache_bytes: int | None,
    ) -> None:
        """Use `Backend.open`."""
        self.folder, self._rules = folder, rules
        self._db, self._files, self.identity = opened
        self.answers_at_once = self._db.is_local
        memory = Memory(folder / "tmp", memory_limit() // _MEMORY_SHARE, self._files.bound)
        self._contents = Contents(self._db, self._files, memory, self.identity)
        self._rewriter = Rewriter(self._files)
        self._versions = Versions(self._db, self.identity, self._contents, self._rewriter.adopt)
        self._waiters = Waiters(self._db)
        self._turns = Turns(self._db, self._waiters.wake)
        new_group = partial(
            Group, versions=self._versions, rules=rules, on_long_chain=self._rewriter.rewrite
        )
        self._queues = Queues(self._turns, self._files, new_group)
        self.gates = Gates(self._db, self._queues, self._files, new_group)
        self._registry, self.waits = Registry(cache_bytes), Waits()
        self.holds = Holds(self._db)
        self.on_clean_up: Callable[[bool], object] = lambda has_failed: None
        """Told of each round in the background."""
        self._janitor = Periodic("clean-up", self._clean_up_in_background, gc_interval or 0)
        self._cleans_up = bool(gc_interval)
        if self._cleans_up:
            self._janitor.start()
        self._is_closing = False

    @classmethod
    def _from(cls, backend: "Backend") -> "Backend":
        return backend

    def close(self, *, tidily: bool = False) -> None:
        """Writes that have begun end first. If `tidily`, so does the upkeep that they call for."""
        if self._is_closing:
            return
        self._is_closing = True
        self._queues.close()
        self._janitor.close(timeout=0)
        if tidily:
            self._rewriter.finish()
            if self._cleans_up and self._turns.has_written:
                self._janitor.close()
                self._janitor.step_now()
        self.holds.close(timeout=0)
        self.waits.close()
        self._registry.abandon()
        self._rewriter.stop()
        with _disk.errors(self.folder):
            self._db.close()  # Which ends whatever still waits for it.
        self._waiters.close()
        self._rewriter.join()
        self._janitor.close()
        self.holds.close()
        self._versions.forget()
        self._files.close()
        self._contents.close()

    def find(self, address: Address) -> Head | None:
        """The newest revision at `address`, if there is such a model, version or label."""
        return heads.find(self._db.session(), address)

    def head(self, address: Address, revision: int | None = None) -> Head:
        """The newest revision at `address`, or `revision`. The error says why there is none.

        That must be a revision of the main line, or of the branch that is addressed.
        """
        return heads.head_at(self._db.session(), address, revision)

    def split(self, address: Address) -> Split | None:
        """The split that `address` names, if it names one. `head` refuses such an address."""
        return find_split(self._db.session(), address)

    def write_counts(self, models: Collection[str]) -> Mapping[str, object]:
        """For these models of a shared store, what changes whenever `find`'s answers may."""
        return heads.write_counts(self._db.session(), models)

    def when(
        self, address: Address, is_wanted: Callable[[Head | None], bool]
    ) -> Future[Head | None]:
        """A future of what `find` gives, once that `is_wanted`. Cancel it to stop waiting.

        The store's own thread asks `is_wanted` soon, and again after each change of the model by
        any process, so it must be quick. If the catalog fails, so does the future.
        """
        return self._waiters.when(address, is_wanted)

    def wake(self, model: str) -> None:
        """Have the model's waiters asked again, as what they want has changed. Never blocks."""
        self._waiters.wake(model)

    def models(self, only: str | None = None, label: str | None = None) -> list[ModelInfo]:
        return listings.list_models(self._db.session(), only, label)

    def revisions(
        self, head: Head, *, before: int | None, limit: int, as_of: datetime | None = None
    ) -> list[Revision]:
        """The kept revisions up to `head`, newest first. A branch has the main line's among its."""
        session = self._db.session()
        if as_of is not None:
            end = listings.revision_as_of(session, head, as_of) + 1
            before = end if before is None else min(before, end)
        return listings.list_revisions(session, head, before, limit)

    def events(self, model: str, *, before: int | None, limit: int) -> list[Event]:
        """Newest first. They outlive the model."""
        session = self._db.session()
        if not listings.list_events(session, model, None, 1) and not self.models(model):
            self.head(Address(model))
        return listings.list_events(session, model, before, limit)

    def origins(self, model: str) -> dict[int, Origin]:
        """The versions that came from watched files."""
        return listings.list_origins(self._db.session(), model)

    def source(self, head: Head) -> StoredRevision:
        return self._versions.open(head)

    def cached_source(self, head: Head) -> StoredRevision | None:
        """The same, if that takes no work."""
        return self._versions.known(head)

    def snapshot(self, source: StoredRevision) -> Snapshot:
        """Futures over a revision, which share their loads with all others of this store."""
        return SharedSnapshot(source, self._registry, (source.model, source.position.point.epoch))

    def held_snapshot(self, head: Head) -> Snapshot:
        """The same, of a revision that cannot expire until the snapshot is closed or dropped."""
        with self.holds.during(head):
            held = _HeldSnapshot(self.source(head), self._registry, (head.model, head.point.epoch))
            held.let_go = weakref.finalize(held, self.holds.release, self.holds.take(head))
        return held

    def changes(
        self,
        head: Head,
        since: int,
        store: str | None,
        *,
        state: bool = False,
        optimizer: bool = False,
    ) -> Changes:
        """What leads to `head` from revision `since`, of which `store` was the history.

        A trainer's `state` and `optimizer` are left out, unless they are asked for.
        """
        is_wanted = partial(is_followed, state=state, optimizer=optimizer)
        return changes_since(self._db.session(), self._versions, head, since, store, is_wanted)

    def is_news(self, since: int, store: str | None, head: Head) -> bool:
        """Whether a follower at revision `since` of `store` lacks anything. Never blocks."""
        return head.revision != since or store not in (None, self.history_of(head))

    def history_of(self, head: Head) -> str:
        """What a listing or a feed at `head` gives as its `store`. Never blocks.

        It also changes when a process first commits, so only a feed can tell that history broke.
        """
        return str(History.of(self.identity, head))

    def compare(
        self, head: Head, *, against: Head | None = None, after: str, limit: int
    ) -> Comparison:
        """What the revision changed, for up to `limit` variables whose names follow `after`.

        That is since the nearest earlier one that is kept, or `against` another of its version.
        """
        session, history = self._db.session(), self.revisions(head, before=None, limit=2)
        if not history or history[0].revision != head.revision:
            raise heads.expired(head.model, head.revision)
        if not against and history[1:]:
            against = heads.at_revision(session, head, history[1].revision)
        old, new = self.source(against) if against else None, self.source(head)
        names = touched(old, new)
        rest = [name for name in names if name > after]
        page = [difference(old, new, name) for name in rest[:limit]]
        last = page[-1].name if len(page) < len(rest) else None
        previous = against.revision if against else None
        return Comparison(history[0], previous, len(names), page, last)

    def claims(self, head: Head) -> dict[str, bool]:
        """What a branch has claimed, and for each whether the main line has changed it since."""
        found: dict[str, bool] = {}
        for name, has_changed in conflicts(self.source(head)).items():
            found[shown_name(name)] = has_changed or found.get(shown_name(name), False)
        return found

    def commit(self, address: Address, request: Write | Rebase) -> Future[Committed]:
        """The future ends once the revision is durable."""
        return self._queues.commit(address, request)

    def require_unused_key(self, address: Address, commit: Commit) -> None:
        """Raise ConflictError if a write to the model has carried the commit's idempotency key."""
        if receipt := Receipt.of_write(address, commit, None):
            receipt._replace(request="").find(self._db.session())

    def require_replaceable(self, address: Address) -> None:
        """Raise AlreadyExistsError if other files under the version's number would lose work."""
        labels.require_replaceable(self._db.session(), address)

    def set_label(
        self,
        model: str,
        label: str,
        *,
        version: int | None,
        revision: int | None,
        author: str | None = None,
    ) -> Future[Committed]:
        return self._queues.run(
            model, lambda t: labels.set_label(t, label, version, revision, author)
        )

    def set_split(
        self, model: str, label: str, shares: Mapping[str, float], *, author: str | None = None
    ) -> Future[Committed]:
        return self._queues.run(model, lambda turn: labels.set_split(turn, label, shares, author))

    def branch(
        self,
        model: str,
        label: str,
        *,
        version: int | None = None,
        follow: bool = True,
        author: str | None = None,
    ) -> Future[Committed]:
        """Make `label` a branch of `version`, or of the default, unless it is one already."""
        return self._queues.run(
            model, lambda t: labels.add_branch(t, label, version, author, follow=follow)
        )

    def freeze(
        self,
        address: Address,
        frozen: bool,
        *,
        author: str | None = None,
        branch_only: bool = False,
    ) -> Future[Committed]:
        change = partial(labels.freeze, frozen=frozen, branch_only=branch_only)
        return self._queues.run(address.model, lambda turn: change(turn, address, author))

    def remove_label(self, model: str, label: str, *, author: str | None = None) -> Future[None]:
        return self._queues.run(model, lambda turn: labels.remove_label(turn, label, author))

    def set_state(self, head: Head, state: VersionState, author: str | None = None) -> Future[None]:
        """Stage a version, or make it available. One that is available stays so."""
        return self._queues.run(
            head.model, lambda t: defaults.set_state(t, head.version, state, author)
        )

    def end_versions(
        self, model: str, versions: Collection[int], successors: Collection[int]
    ) -> list[int]:
        """End `versions`, and return those that did. The default outlasts higher `successors`."""
        if not defaults.to_end(self._db.session(), model, versions, successors):
            return []
        return self._queues.run(model, lambda t: defaults.end(t, versions, successors)).result()

    def promote(self, head: Head, *, author: str | None = None) -> Future[Committed]:
        """Make the version the default. This blocks while it is judged as a new one would be."""
        defaults.require_promotable(head)
        default = self.find(Address(head.model))
        if default and default.version != head.version:
            check_promotion(self._rules, self.source(head), self.source(default))
        return self._queues.run(head.model, lambda turn: defaults.promote(turn, head, author))

    def delete(self, address: Address, *, author: str | None = None) -> Future[None]:
        """Remove a version that has no label, or a whole model."""

        def delete(turn: Turn) -> None:
            labels.remove(turn, address, author)
            self._versions.forget(address.model, address.version)

        return self._queues.run(address.model, delete)

    def import_version(
        self, address: Address, source: Source, arrival: Arrival, progress: Progress | None = None
    ) -> Committed:
        """Store `source` as a new version, which appears whole or not at all."""
        if source.unreadable:
            remedy = "; leave it out with `varhouse export --skip`, and import the result"
            raise MismatchError.of([(n, why + remedy) for n, why in source.unreadable.items()])
        job = Import(address, source, arrival, progress, self._rules)
        return job.run(self._turns, self._files, self._versions)

    @contextmanager
    def scratch_folder(self) -> Generator[Path]:
        """An empty folder on the store's disk, removed at the end or after a crash.

        Errors of the disk within the block become ours.
        """
        with _disk.errors(self.folder), self._files.temporary() as unused:
            folder = unused.with_suffix(".upload")
            folder.mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def clean_up(self, **keeping: Unpack[Keeping]) -> Cleaned:
        """The arguments take the place of the store's own settings, for this run alone."""
        overrides = as_settings(keeping)
        self._rewriter.finish()
        return self._clean_up(overrides, None)

    def _clean_up_in_background(self) -> None:
        # The last round comes after `closing` is set, and has no commits to make way for.
        has_failed = True
        try:
            self._clean_up({}, None if self._is_closing else self._janitor.closing)
            has_failed = False
        finally:
            self.on_clean_up(has_failed)

    def _clean_up(self, overrides: Mapping[str, str], closing: threading.Event | None) -> Cleaned:
        job = CleanUp(self._turns, self._files, self._contents, self.holds, overrides, closing)
        return job.run(self._versions)

    def usage(self) -> list[Usage]:
        return usage(self._db.session())

    def ages(self) -> dict[tuple[str, int], Ages]:
        """How old each available version's revisions are, by model and version."""
        return listings.ages(self._db.session())

    def squeezed_at(self) -> dict[str, float]:
        """When the byte budget last took revisions from each model, in seconds since 1970."""
        return listings.squeezed_at(self._db.session())

    def verify(self) -> list[str]:
        return verify(self._db.session(), self._contents)

    def backup(self, destination: "Backend", progress: Progress | None = None) -> None:
        if destination.identity == self.identity:
            raise AlreadyExistsError("the destination is this very store; choose an empty one")
        reading, writing = self._db.session(), destination._db.session()
        backup(reading, self._contents, writing, destination._files, progress)
