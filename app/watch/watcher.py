"""Import the models that the server was given, and new versions as they appear in their folders.

A version is imported as LOADING, prepared, and only then made AVAILABLE, so the one before it
serves on until then. One that fails is tried again when its files change, or after a while.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...runtime import VersionInfo
from ...runtime.records import VersionState
from ...storage.backend import Backend
from ...storage.records import Address, Head
from ...tensor import NotFoundError, UnavailableError, VarhouseError
from ._importing import import_folder
from .folders import Watched, by_name, stamp

_log = logging.getLogger("varhouse")
_RETRY_SECONDS = 60
_OUTAGE_RETRY_SECONDS = 2


class _Imported(NamedTuple):
    """The files that had this `stamp` are stored as `version`."""

    stamp: str
    version: int


class _Failed(NamedTuple):
    stamp: str
    error: str
    retry_at: float


class Watcher:
    """Keeps the store in step with watched folders. The service owns it.

    One thread of its own does the work and changes its state; the questions may come from any.
    A folder is known by the address that it is imported at, which has no version if the folder
    has no number. `prepare` gets each version before it goes live. If it raises, that does not.
    """

    def __init__(
        self, backend: Backend, poll_seconds: float, prepare: Callable[[Head], object] | None
    ) -> None:
        self._backend, self._poll_seconds, self._prepare = backend, poll_seconds, prepare
        self._wanted: dict[str, Watched] = {}
        self._synced: dict[str, Watched] = {}
        """Each model as it was configured when it was last looked after."""
        self._outcomes: dict[Address, _Imported | _Failed] = {}
        self._stamps_seen: dict[Address, str] = {}
        self._loading: Address | None = None
        self._starting: frozenset[str] = frozenset()
        self._unserved: set[str] = set()
        """Models whose imports have failed, and that have no version to serve."""
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="varhouse-watch", daemon=True)

    def watch(self, models: Sequence[Watched]) -> None:
        """Serve these from now on. The watched versions of one that is left out come to an END."""
        self._wanted = by_name(models)
        self._wake.set()
        if not self._thread.ident:
            self._starting = frozenset(self._wanted)
            self._thread.start()

    def is_ready(self) -> bool:
        return not self._starting and not self._unserved

    def expects(self, model: str) -> bool:
        loading = self._loading
        return model in self._starting or (loading is not None and loading.model == model)

    def has_failed(self, model: str) -> bool:
        return model in self._unserved

    def pending(self) -> list[tuple[str, VersionInfo]]:
        """The versions that are being imported, or failed to be. An unnumbered one shows as 0."""
        found = {
            folder: VersionInfo(folder.version or 0, "END", None, outcome.error)
            for folder, outcome in self._outcomes.copy().items()
            if isinstance(outcome, _Failed)
        }
        loading = self._loading
        if loading is not None:
            found[loading] = VersionInfo(loading.version or 0, "LOADING", None)
        return [(folder.model, info) for folder, info in found.items()]

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            wanted, is_unfinished = self._wanted, False
            for name in [*wanted, *(self._synced.keys() - wanted.keys())]:
                try:
                    self._look_after(name, wanted.get(name))
                except (VarhouseError, OSError) as error:
                    _log.warning("cannot look after model %r now: %s", name, error)
                    is_unfinished = True
                except Exception:
                    _log.exception("cannot look after model %r", name)
            retry = _OUTAGE_RETRY_SECONDS if is_unfinished or self._unserved else None
            self._wake.wait(self._poll_seconds or retry)

    def _look_after(self, name: str, model: Watched | None) -> None:
        if model is None:
            self._retire(name)
        else:
            self._sync(model)
        if name in self._starting:
            self._starting -= {name}
            self._backend.wake(name)

    def _retire(self, name: str) -> None:
        self._end_others(name, [])
        self._forget_folders(name, but=[])
        self._unserved.discard(name)
        del self._synced[name]

    def _sync(self, model: Watched) -> None:
        name, is_new = model.name, self._synced.get(model.name) != model
        if not is_new and not model.is_base and name not in self._unserved:
            return
        origins = self._backend.origins(name)
        stored = {version for version, origin in origins.items() if origin.state is not None}
        highest_deleted = max(origins.keys() - stored, default=-1)
        candidates = model.candidates()
        live: list[int] = []
        for number, path in candidates.items():
            if len(live) == model.policy.latest:
                break
            # What was deleted stays so, and neither does an older folder take its place.
            if number is None or number in stored or number > highest_deleted:
                version = self._bring_up(Address(name, number), path, at_once=is_new)
                if version is not None:
                    live.append(version)
        self._forget_folders(name, but=list(candidates))
        self._note_failures(name)
        served = {version for version, origin in origins.items() if origin.state == "AVAILABLE"}
        if is_new or set(live) != served:
            self._move_labels(model, live, is_new)  # First, so that none leads to an ended version.
        if live:  # With nothing to take over, say when a mount is gone, the old one serves on.
            self._end_others(name, live)
        self._synced[name] = model

    def _forget_folders(self, name: str, *, but: Sequence[int | None]) -> None:
        kept = set(but)
        for folder in list(self._outcomes):
            if folder.model == name and folder.version not in kept:
                del self._outcomes[folder]

    def _note_failures(self, name: str) -> None:
        outcomes = (outcome for folder, outcome in self._outcomes.items() if folder.model == name)
        any_failed = any(isinstance(outcome, _Failed) for outcome in outcomes)
        if any_failed and self._backend.find(Address(name)) is None:
            self._unserved.add(name)
        else:
            self._unserved.discard(name)

    def _move_labels(self, model: Watched, live: list[int], is_new: bool) -> None:
        for label, version in model.labels.items():
            if version in live:
                self._backend.set_label(model.name, label, version=version, revision=None).result()
            elif is_new:
                _log.warning(
                    "label %r of model %r waits for version %d", label, model.name, version
                )
        for label in self._synced.get(model.name, model).labels.keys() - model.labels.keys():
            with suppress(NotFoundError):
                self._backend.remove_label(model.name, label).result()

    def _end_others(self, name: str, live: list[int]) -> None:
        ended: dict[int, VersionState] = {
            version: "END"
            for version, origin in self._backend.origins(name).items()
            if origin.state == "AVAILABLE" and version not in live
        }
        if ended:
            self._backend.set_states(name, ended).result()
            _log.info("model %r no longer serves versions %s", name, sorted(ended))

    def _bring_up(self, folder: Address, path: Path, *, at_once: bool) -> int | None:
        """The version that the folder serves as, if it does."""
        current = stamp(path, self._backend.folder)
        last = self._outcomes.get(folder)
        head = None
        if isinstance(last, _Imported):
            head = self._backend.find(Address(folder.model, last.version))
        serving = head.version if head is not None and head.state == "AVAILABLE" else None

        if last is None or last.stamp != current:
            # It may still be being copied, so see whether it stays as it is.
            is_due = at_once or self._stamps_seen.get(folder) == current
            self._stamps_seen[folder] = current
        elif isinstance(last, _Failed):
            is_due = time.monotonic() >= last.retry_at
        else:
            # One that has ended is wanted again. One that was deleted is not.
            is_due = head is not None and serving is None
        if not is_due:
            return serving
        return self._load(folder, path, current, serving)

    def _load(self, folder: Address, path: Path, current: str, serving: int | None) -> int | None:
        self._loading = folder
        try:
            version = import_folder(self._backend, folder, path, current, self._closing)
            self._outcomes[folder] = _Imported(current, version)
            return self._go_live(folder.model, version)
        except Exception as error:
            if self._closing.is_set():
                return serving
            is_bug = not isinstance(error, VarhouseError | OSError)
            _log.error(
                "cannot serve %s as model %r: %s", path, folder.model, error, exc_info=is_bug
            )
            pause = _OUTAGE_RETRY_SECONDS if isinstance(error, UnavailableError) else _RETRY_SECONDS
            self._outcomes[folder] = _Failed(current, str(error), time.monotonic() + pause)
            return None
        finally:
            self._loading = None
            self._backend.wake(folder.model)

    def _go_live(self, name: str, version: int) -> int | None:
        head = self._backend.find(Address(name, version))
        if head is None:
            return None
        is_live = head.state == "AVAILABLE"
        if is_live:
            self._loading = None  # Reads need not wait for it to be prepared.
        try:
            if self._prepare is not None:
                self._prepare(head)
        except VarhouseError as error:
            if not is_live:
                raise
            _log.error("%s", error)
        if not is_live:
            self._backend.set_states(name, {version: "AVAILABLE"}).result()
        _log.info("model %r serves version %d at revision %d", name, version, head.revision)
        return version
