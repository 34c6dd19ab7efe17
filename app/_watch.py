"""Import the models that the server was given, and new versions as they appear in their folders.

A version is imported as LOADING, prepared, and only then made AVAILABLE, so the one before it
serves on until then. One that fails is tried again when its files change, or after a while.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .. import loader
from ..loader.progress import progress_bar
from ..runtime import VersionInfo
from ..runtime.records import VersionState
from ..storage import _names
from ..storage._catalog import Address, Catalog, Head
from ..storage._import import Arrival, import_version
from ..tensor import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    Source,
    UnavailableError,
    VarhouseError,
)
from ._folders import Watched, by_name, lacks_graph, stamp

_log = logging.getLogger("varhouse")
_RETRY_SECONDS = 60
_OUTAGE_RETRY_SECONDS = 2


@dataclass(frozen=True)
class _Attempt:
    """The last go at one folder. With no error, `version` is what it is stored as."""

    stamp: str
    version: int | None
    error: str | None = None
    retry_at: float = 0


class Watcher:
    """One thread does the work; the questions may come from any.

    `prepare` is called with each version before it goes live. If it raises, the version does not.
    """

    def __init__(self, catalog: Catalog, poll_seconds: float) -> None:
        self.prepare: Callable[[Head], object] = lambda head: None
        self._catalog, self._poll_seconds = catalog, poll_seconds
        self._models: dict[str, Watched] = {}
        self._settled: dict[str, Watched] = {}
        self._attempts: dict[tuple[str, int | None], _Attempt] = {}
        self._sightings: dict[tuple[str, int | None], str] = {}
        self._loading: tuple[str, int | None] | None = None
        self._starting: frozenset[str] = frozenset()
        self._unserved: set[str] = set()
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="varhouse-watch", daemon=True)

    def watch(self, models: Sequence[Watched]) -> None:
        """Serve these from now on. The watched versions of one that is left out come to an END."""
        self._models = by_name(models)
        self._wake.set()
        if not self._thread.ident:
            self._starting = frozenset(self._models)
            self._thread.start()

    def is_ready(self) -> bool:
        return not self._starting and not self._unserved

    def expects(self, model: str) -> bool:
        return model in self._starting or (self._loading or [None])[0] == model

    def unstored(self) -> list[tuple[str, VersionInfo]]:
        """The versions that are being imported, or failed to be. An unnumbered one shows as 0."""
        found = {
            key: VersionInfo(key[1] or 0, "END", None, attempt.error)
            for key, attempt in list(self._attempts.items())
            if attempt.error
        }
        if loading := self._loading:
            found[loading] = VersionInfo(loading[1] or 0, "LOADING", None)
        return [(model, info) for (model, _), info in found.items()]

    def explained(self, model: str, error: NotFoundError) -> NotFoundError:
        """Add why the model is missing, if that is known."""
        if model not in self._unserved:
            return error
        return NotFoundError(f"model {model!r} could not be imported; /v1/models has the reason")

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        if self._thread.ident:
            self._thread.join()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            models, unfinished = self._models, False
            for name in [*models, *(self._settled.keys() - models.keys())]:
                try:
                    self._sync(models[name]) if name in models else self._retire(name)
                except (VarhouseError, OSError) as error:
                    _log.warning("cannot look after model %r now: %s", name, error)
                    unfinished = True
                except Exception:
                    _log.exception("cannot look after model %r", name)
                else:
                    if name in self._starting:
                        self._starting -= {name}
                        self._catalog.signals.announce(name)
            retry = _OUTAGE_RETRY_SECONDS if unfinished or self._unserved else None
            self._wake.wait(self._poll_seconds or retry)

    def _retire(self, name: str) -> None:
        self._end_others(name, [])
        self._attempts = {key: a for key, a in self._attempts.items() if key[0] != name}
        self._unserved.discard(name)
        del self._settled[name]

    def _sync(self, model: Watched) -> None:
        name, is_new = model.name, self._settled.get(model.name) != model
        if not is_new and not model.is_base and name not in self._unserved:
            return
        origins = _names.list_origins(self._catalog, name)
        deleted = max((v for v, origin in origins.items() if not origin.state), default=-1)
        candidates = model.candidates()
        live: list[int] = []
        for number, path in candidates.items():
            if len(live) == model.policy.latest:
                break
            stored = number in origins and origins[number].state
            # What was deleted stays so, and neither does an older folder take its place.
            if stored or number is None or number > deleted:
                live += self._bring_up(name, number, path, is_new)
        self._attempts = {
            key: a for key, a in self._attempts.items() if key[0] != name or key[1] in candidates
        }
        failed = any(key[0] == name and a.error for key, a in self._attempts.items())
        if failed and not self._catalog.find(Address(name)):
            self._unserved.add(name)
        else:
            self._unserved.discard(name)
        if (
            is_new
            or live != sorted((v for v, o in origins.items() if o.state == "AVAILABLE"))[::-1]
        ):
            self._move_labels(model, live, is_new)  # First, so that none leads to an ended version.
        if live:  # With nothing to take over, say when a mount is gone, the old one serves on.
            self._end_others(name, live)
        self._settled[name] = model

    def _move_labels(self, model: Watched, live: list[int], is_new: bool) -> None:
        for label, version in model.labels.items():
            if version in live:
                _names.set_label(self._catalog, model.name, label, version, None)
            elif is_new:
                _log.warning(
                    "label %r of model %r waits for version %d", label, model.name, version
                )
        for label in self._settled.get(model.name, model).labels.keys() - model.labels.keys():
            with suppress(NotFoundError):
                _names.remove_label(self._catalog, model.name, label)

    def _end_others(self, name: str, live: list[int]) -> None:
        origins = _names.list_origins(self._catalog, name)
        ended: dict[int, VersionState] = {
            v: "END"
            for v, origin in origins.items()
            if origin.state == "AVAILABLE" and v not in live
        }
        if ended:
            _names.set_states(self._catalog, name, ended)
            _log.info("model %r no longer serves versions %s", name, sorted(ended))

    def _bring_up(self, name: str, number: int | None, path: Path, at_once: bool) -> list[int]:
        """The version that the folder serves as, if it does."""
        key, mark = (name, number), stamp(path, self._catalog.folder)
        last = self._attempts.get(key)
        head = (
            self._catalog.find(Address(name, last.version))
            if last and last.version is not None
            else None
        )
        serving = [head.version] if head and head.state == "AVAILABLE" else []
        if last and last.stamp == mark:
            if serving or not (head or last.error) or time.monotonic() < last.retry_at:
                return serving
        elif not at_once and self._sightings.get(key) != mark:
            self._sightings[key] = mark  # It may still be being copied: see if it stays so.
            return serving
        self._loading = key
        try:
            version = self._import(name, number, path, mark)
            self._attempts[key] = _Attempt(mark, version)
            return self._go_live(name, version)
        except Exception as error:
            if self._closing.is_set():
                return serving
            known = isinstance(error, VarhouseError | OSError)
            _log.error("cannot serve %s as model %r: %s", path, name, error, exc_info=not known)
            pause = _OUTAGE_RETRY_SECONDS if isinstance(error, UnavailableError) else _RETRY_SECONDS
            self._attempts[key] = _Attempt(mark, None, str(error), time.monotonic() + pause)
            return []
        finally:
            self._loading = None
            self._catalog.signals.announce(name)

    def _import(self, name: str, number: int | None, path: Path, mark: str) -> int:
        origins = _names.list_origins(self._catalog, name)
        newest = max(origins, key=lambda version: origins[version].born, default=None)
        version = newest if number is None else number
        origin = origins.get(version) if version is not None else None
        if version is not None and origin and origin.stamp == mark:
            return version

        address, arrival = Address(name, number), Arrival("LOADING", stamp=mark)
        try:
            if lacks_graph(path):
                raise FailedPreconditionError(f"{path} has variables/ but no saved_model.pb yet")
            with loader.open(path, mmap=False) as source:
                try:
                    return self._store(address, source, arrival)
                except AlreadyExistsError:
                    if not origin or origin.state != "LOADING":
                        raise
                    _names.remove(self._catalog, address)  # It never went live.
                    return self._store(address, source, arrival)
        except (VarhouseError, OSError) as error:
            if number is None or not origin or origin.state == "LOADING":
                raise
            changed = isinstance(error, AlreadyExistsError)
            _log.error(
                "%s has changed since it became version %d of model %r, which is kept as it is; "
                "give new files a new version number%s",
                *(path, number, name, "" if changed else f" ({error})"),
            )
            return number

    def _store(self, address: Address, source: Source, arrival: Arrival) -> int:
        with progress_bar(f"Importing {address.model}", source.variables.nbytes) as advance:

            def progress(done: int) -> None:
                if self._closing.is_set():
                    raise UnavailableError("the server is stopping")
                advance(done)

            return import_version(self._catalog, address, source, arrival, progress).version

    def _go_live(self, name: str, version: int) -> list[int]:
        if not (head := self._catalog.find(Address(name, version))):
            return []
        if head.state == "AVAILABLE":
            self._loading = None  # Reads need not wait for this.
            try:
                self.prepare(head)
            except VarhouseError as error:
                _log.error("%s", error)
        else:
            self.prepare(head)
            _names.set_states(self._catalog, name, {version: "AVAILABLE"})
        _log.info("model %r serves version %d at revision %d", name, version, head.revision)
        return [version]
