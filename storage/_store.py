"""Open a store, and look after it as a whole."""

import logging
import os
import threading
import uuid
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from sqlalchemy import delete, insert, inspect, select

from ..runtime import Model, ModelInfo
from ..runtime.registry import Registry
from ..tensor import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
    VarhouseError,
)
from ..tensor.source import Progress
from . import _disk
from ._backup import backup
from ._catalog import Address, Catalog
from ._cleanup import Cleaned, clean_up
from ._database import Database
from ._files import Files
from ._model import StoredModel
from ._names import list_models
from ._schema import FORMAT, changes, settings, tables
from ._sqlite import CATALOG_FILE, SQLite
from ._verify import verify

if TYPE_CHECKING:
    from ._objects import Objects

_log = logging.getLogger("varhouse")
_DEFAULT_WINDOW = {"keep_revisions": "100", "keep_seconds": "60"}
MAX_CREATE_BYTES = 16 << 30


class Store:
    """Models, their versions and their history. Threads and processes may share a store."""

    def __init__(
        self, catalog: Catalog, gc_interval: float | None, cache_bytes: int | None, limit: int
    ) -> None:
        """Use `Store.open`."""
        self._catalog, self._max_create_bytes = catalog, limit
        self._registry = Registry(cache_bytes)
        self._closing = threading.Event()
        self._janitor = None
        if gc_interval:
            self._janitor = threading.Thread(
                target=self._tidy, args=[gc_interval], name="varhouse-gc", daemon=True
            )
            self._janitor.start()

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
        max_create_bytes: int = MAX_CREATE_BYTES,
    ) -> Self:
        """Open the store in the folder `path`, creating it if need be.

        With a PostgreSQL URL as `catalog` and an S3 URL as `objects`, the folder is only a cache.

        Clean-up runs every `gc_interval` seconds, and on closing after writes. Of each version
        it keeps pinned revisions, the newest `keep_revisions` (100), and all that were the newest
        within `keep_seconds` (60). The store remembers those two for all who open it.
        """
        if bool(catalog) != bool(objects):
            raise InvalidArgumentError("a shared store needs both catalog and objects; give both")
        if keep_revisions is not None and not 1 <= keep_revisions < 1 << 31:
            raise InvalidArgumentError(
                f"expected keep_revisions from 1 to 2^31 - 1, found {keep_revisions}"
            )
        if keep_seconds is not None and not keep_seconds >= 0:
            raise InvalidArgumentError(f"expected keep_seconds of 0 or more, found {keep_seconds}")
        window = {"keep_revisions": keep_revisions, "keep_seconds": keep_seconds}
        folder = Path(path).expanduser().absolute()
        with _disk.errors(folder):
            created = [parent for parent in (folder, *folder.parents) if not parent.exists()]
            db = _database(folder, catalog)
            try:
                identity = _prepare(db, {k: str(v) for k, v in window.items() if v is not None})
                files = Files(folder, _objects(objects, identity, db) if objects else None)
                for parent in created:
                    _disk.sync(parent.parent)
                _disk.sync(folder)
            except BaseException:
                db.close()
                raise
        return cls(Catalog(folder, db, files, identity), gc_interval, cache_bytes, max_create_bytes)

    def model(self, name: str, *, version: int | None = None, label: str | None = None) -> Model:
        """A handle on a model. It need not exist until it is used."""
        return self._model(Address(name, version, label))

    def _model(self, address: Address) -> StoredModel:
        return StoredModel(self._catalog, self._registry, address, self._max_create_bytes)

    def models(self) -> list[ModelInfo]:
        return list_models(self._catalog)

    def gc(self) -> Cleaned:
        """Clean up now. Files that a running import or backup may need wait for the next time."""
        return clean_up(self._catalog)

    def verify(self) -> list[str]:
        """Read every stored byte, and describe each damaged value or file."""
        return verify(self._catalog)

    def backup(
        self, destination: "str | os.PathLike[str] | Store", *, progress: Progress | None = None
    ) -> None:
        """Copy everything, as of one moment, into a new folder or an empty open store."""
        if isinstance(destination, Store):
            return backup(self._catalog, destination._catalog, progress)
        with Store.open(destination, gc_interval=None) as copy:
            return self.backup(copy, progress=progress)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        if self._janitor:
            self._janitor.join()
        self._registry.abandon()
        self._catalog.closed = True
        self._catalog.signals.close()
        self._catalog.open_versions.clear()
        self._catalog.files.close()
        with _disk.errors(self._catalog.folder):
            self._catalog.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tidy(self, interval: float) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(interval)
            try:
                if not closing or self._catalog.written:
                    self.gc()
            except Exception as error:
                trace = not isinstance(error, VarhouseError)
                _log.warning("clean-up failed, and will be tried again: %s", error, exc_info=trace)


def _objects(url: str, identity: str, db: Database) -> "Objects":
    """Refuse a wrong place, where this process would put files that no other could find."""
    from ._objects import Objects

    objects, file = Objects(url, identity), changes.c.base_file
    with suppress(UnavailableError):  # An outage is no reason not to start.
        if db.all(select(file).where(file.is_not(None)).limit(1)) and objects.is_empty():
            raise FailedPreconditionError(
                f"expected the catalog's files under {objects.url}/{identity}, found none; "
                "give the objects URL that this store's other users have"
            )
    return objects


def _database(folder: Path, catalog: str | None) -> Database:
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / "cache-only"
    # Clean-up removes the files that its catalog does not know, so the two must never be mixed.
    if catalog:
        if (folder / CATALOG_FILE).exists():
            raise FailedPreconditionError(
                f"{folder} is an embedded store, so it cannot be a shared store's cache; choose "
                "another folder, and move its models with `varhouse store backup`"
            )
        if not (find_spec("psycopg") and find_spec("obstore")):
            raise UnimplementedError("a shared store needs varhouse[cluster]; install it")
        from ._postgres import PostgreSQL

        marker.touch()
        return PostgreSQL(catalog)
    if marker.exists():
        raise FailedPreconditionError(
            f"{folder} is only the cache of a shared store; give its catalog and objects too"
        )
    if not (folder / CATALOG_FILE).exists() and any(
        any((folder / name).glob("*")) for name in ("values", "tmp")
    ):
        raise FailedPreconditionError(
            f"{folder} has values/ or tmp/ but no {CATALOG_FILE}; restore that file, or choose "
            "another folder"
        )
    return SQLite(folder)


def _prepare(db: Database, window: dict[str, str]) -> str:
    """Create the tables or check their format, record the window, and return the store's id."""
    with db.connect() as connection, db.lock(connection, "schema"):
        known: dict[str, str] = {}
        if inspect(connection).has_table(settings.name):
            known = dict[str, str](db.all(select(settings)))
            if known.get("format") != str(FORMAT):
                raise FailedPreconditionError(
                    f"the store has format {known.get('format')}, and this varhouse reads format "
                    f"{FORMAT}; upgrade varhouse"
                )
        new = {"format": str(FORMAT), "id": uuid.uuid4().hex} | _DEFAULT_WINDOW
        if (wanted := new | known | window) != known:
            with db.transaction(connection):
                if not known:
                    tables.create_all(connection, checkfirst=False)
                connection.execute(delete(settings))
                rows = [{"name": name, "value": value} for name, value in wanted.items()]
                connection.execute(insert(settings), rows)
    return wanted["id"]
