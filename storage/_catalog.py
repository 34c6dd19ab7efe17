"""The catalog as one process uses it: finding what an address means, and taking turns to write."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection, bindparam, insert, null, select, update

from ..runtime.names import check_number
from ..tensor import FailedPreconditionError, NotFoundError, OutOfRangeError
from ..tensor.variables import suggest
from . import _disk
from ._database import Database
from ._files import Files
from ._log import VERSION_OF, Log, expired
from ._schema import labels, models, versions
from ._signals import Signals
from ._version import StoredRevision, Version
from .records import Address, Head

T = TypeVar("T")

FILES_LOCK = "files"
"""Shared by all who are about to make the catalog mention a file; clean-up takes it alone."""

_v = versions.c
_OF_MODEL = _v.model == bindparam("model")
_HEAD = select(_v.version, _v.born, _v.revision, _v.state)
_HIGHEST = (
    _HEAD.add_columns(null())
    .where(_OF_MODEL, _v.state == "AVAILABLE")
    .order_by(_v.version.desc())
    .limit(1)
)
_NUMBERED = _HEAD.add_columns(null()).where(_OF_MODEL, _v.version == bindparam("version"))
_LABELLED = _HEAD.add_columns(labels.c.revision).where(
    _OF_MODEL,
    labels.c.model == _v.model,
    labels.c.version == _v.version,
    labels.c.label == bindparam("label"),
)
_DESCRIPTION = select(_v.description, _v.uploaded).where(_OF_MODEL, _v.born == bindparam("born"))
_COUNTER = select(models.c.revision).where(models.c.model == bindparam("model"))
_COUNT = (
    update(models)
    .where(models.c.model == bindparam("name"))
    .values(revision=models.c.revision + bindparam("step"), writes=models.c.writes + 1)
    .returning(models.c.revision, models.c.writes)
)


class Catalog:
    def __init__(self, folder: Path, db: Database, files: Files, identity: str) -> None:
        self.folder, self.db, self.files, self.identity = folder, db, files, identity
        self.signals = Signals(db)
        self.open_versions: dict[tuple[str, int], Version] = {}
        self.closed = self.written = False
        self._turns = [threading.Lock() for _ in range(64)]

    def find(self, address: Address) -> Head | None:
        if self.closed:
            raise FailedPreconditionError("the store is closed; open it again")
        if address.label is not None:
            row = self.db.first(_LABELLED, model=address.model, label=address.label)
        elif address.version is not None:
            row = self.db.first(_NUMBERED, model=address.model, version=address.version)
        else:
            row = self.db.first(_HIGHEST, model=address.model)
        if not row:
            return None
        version, born, revision, state, pin = row
        return Head(address.model, version, born, pin or revision, state, pin is not None)

    def head(self, address: Address, revision: int | None = None) -> Head:
        """The newest revision at `address`, or `revision`, which identifies its version."""
        check_number("revision", revision)
        head = self.find(address)
        if head and revision in (None, head.revision):
            return head
        model, narrowed = address.model, address != Address(address.model)
        row = revision and self.db.first(VERSION_OF, model=model, revision=revision)
        if revision and row and not narrowed and (found := self.find(Address(model, row[0]))):
            return found._replace(revision=revision)
        if not head or revision is None:
            raise self._not_found(address)
        if not row:
            if 0 < revision <= self.db.first(_COUNTER, model=model)[0]:
                raise expired(model, revision)
            raise OutOfRangeError(
                f"model {model!r} has no revision {revision}; the newest is {head.revision}"
            )
        if row[0] != head.version:
            raise OutOfRangeError(
                f"revision {revision} of model {model!r} belongs to version {row[0]}, not "
                f"{head.version}; address that version"
            )
        return head._replace(revision=revision)

    def known(self, head: Head) -> StoredRevision | None:
        """The revision, if that takes no work."""
        version = self.open_versions.get((head.model, head.born))
        return version and version.known(head.revision)

    def open(self, head: Head) -> StoredRevision:
        key = head.model, head.born
        if not (version := self.open_versions.get(key)):
            if not (row := self.db.first(_DESCRIPTION, model=head.model, born=head.born)):
                raise expired(head.model, head.revision)
            log = Log(self.db, self.files, head.model, head.version, head.born)
            log.identity = self.identity
            version = self.open_versions.setdefault(key, Version(log, row[0], bool(row[1])))
        return version.at(head.revision)

    def wait(self, model: str, probe: Callable[[], T | None], timeout: float) -> T | None:
        """What `probe` finds, trying again after each change of `model` until the timeout."""
        if (found := probe()) is not None or timeout <= 0:
            return found
        deadline = time.monotonic() + min(timeout, threading.TIMEOUT_MAX / 2)
        changed = threading.Event()
        with self.signals.subscribe(model, changed.set):
            while (found := probe()) is None and changed.wait(deadline - time.monotonic()):
                changed.clear()
        return found

    @contextmanager
    def connect(self) -> Generator[Connection]:
        if self.closed:
            raise FailedPreconditionError("the store is closed; open it again")
        with _disk.errors(self.folder), self.db.connect() as connection:
            yield connection

    @contextmanager
    def turn(self, model: str) -> Generator[Connection]:
        """Be the model's only writer, among all processes."""
        # This process's writers queue here first, so that they hold no connection meanwhile.
        with (
            self._turns[hash(model) % len(self._turns)],
            self.connect() as connection,
            self.db.lock(connection, f"model-{model}"),
        ):
            yield connection

    @contextmanager
    def write(self, connection: Connection, model: str, *, step: int = 0) -> Generator[int]:
        """One transaction within a turn. It yields the revision counter, advanced by `step`."""
        self.written = True
        with self.db.transaction(connection):
            row = connection.execute(_COUNT, {"name": model, "step": step}).first()
            revision, writes = row or (step, 1)
            if not row:
                connection.execute(insert(models).values(model=model, revision=step, writes=1))
            yield revision
        self.signals.announce(model, writes)

    def _not_found(self, address: Address) -> NotFoundError:
        model = address.model
        numbers = self.db.all(select(_v.version).where(_v.model == model).order_by(_v.version))
        if not numbers:
            names = [name for (name,) in self.db.all(select(_v.model).distinct())]
            hint = suggest(model, names) or f"there are {len(names)}, listed at /v1/models"
            return NotFoundError(f"no model named {model!r}; {hint}")
        if address.label is not None:
            found = self.db.all(select(labels.c.label).where(labels.c.model == model))
            hint = suggest(address.label, [name for (name,) in found]) or "set it first"
            return NotFoundError(f"model {model!r} has no label {address.label!r}; {hint}")
        what = "available version" if address.version is None else f"version {address.version}"
        stored = ", ".join(str(number) for (number,) in numbers[-20:])
        return NotFoundError(f"model {model!r} has no {what}; its stored versions are {stored}")
