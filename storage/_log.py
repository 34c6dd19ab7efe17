"""Reading one version's log of changes: its entries, and their verified bytes."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import and_, bindparam, func, select

from ..tensor import DataLossError, DType, OutOfRangeError, from_buffer
from ..tensor.buffers import Buffer
from ..tensor.delta import Delta
from ..tensor.dtypes import Array
from ..tensor.spec import Shape
from ._database import Database
from ._files import Blob, Files, checked
from ._manifest import ENTRY_COLUMNS, Entry
from ._schema import changes, revisions, versions

_c = changes.c
_OF_VERSION = and_(_c.model == bindparam("model"), _c.version == bindparam("version"))
_IN_RANGE = and_(_c.revision > bindparam("after"), _c.revision <= bindparam("upto"))
_OF_NAME = _c.name == bindparam("name")

_newest = (
    select(_c.name, func.max(_c.revision).label("revision"))
    .where(_OF_VERSION, _c.revision <= bindparam("upto"))
    .group_by(_c.name)
    .subquery()
)
_AT = (
    select(*ENTRY_COLUMNS)
    .join(_newest, and_(_c.name == _newest.c.name, _c.revision == _newest.c.revision))
    .where(_OF_VERSION)
)
# "+ 0" keeps SQLite from choosing the primary key, which would scan the version's whole log.
_BETWEEN = (
    select(*ENTRY_COLUMNS)
    .where(_c.model == bindparam("model"), _IN_RANGE, _c.version + 0 == bindparam("version"))
    .order_by(_c.revision)
)
_STEPS_AT_ONCE = 16  # Bounds the memory that a long chain takes, and no cursor stays open.
_STEPS = (
    select(_c.revision, _c.parent, _c.delta_digest, _c.delta_size, _c.delta_file, _c.delta_data)
    .where(_OF_VERSION, _OF_NAME, _IN_RANGE)
    .order_by(_c.revision)
    .limit(_STEPS_AT_ONCE)
)
_BASE = select(_c.base_data).where(_OF_VERSION, _OF_NAME, _c.revision == bindparam("revision"))
_HORIZON = select(versions.c.horizon).where(
    versions.c.model == bindparam("model"), versions.c.born == bindparam("born")
)
VERSION_OF = select(revisions.c.version).where(
    revisions.c.model == bindparam("model"), revisions.c.revision == bindparam("revision")
)


def expired(model: str, revision: int) -> OutOfRangeError:
    return OutOfRangeError(
        f"revision {revision} of model {model!r} has expired or was deleted; read a newer one, "
        "and pin with a label those that you need for long"
    )


class Log:
    """Clean-up may remove rows at any time, so each read checks afterwards that it had them all."""

    def __init__(self, db: Database, files: Files, model: str, version: int, born: int) -> None:
        self._db, self._files, self._born = db, files, born
        self.model, self.version, self.identity = model, version, ""
        self._key = {"model": model, "version": version}

    def has(self, revision: int) -> bool:
        """Whether `revision` is one of this version's, and still kept."""
        row = self._db.first(VERSION_OF, model=self.model, revision=revision)
        return bool(row) and row[0] == self.version and revision >= self._born

    def require(self, revision: int) -> None:
        if not self.has(revision):
            raise expired(self.model, revision)

    def entries_at(self, revision: int) -> list[Entry]:
        rows = self._db.all(_AT, **self._key, upto=revision)
        self.require(revision)
        return list(map(Entry.from_row, rows))

    def entries_between(self, after: int, upto: int) -> list[Entry] | None:
        """All changes after one revision up to another, or None if some are no longer kept."""
        rows = self._db.all(_BETWEEN, **self._key, after=after, upto=upto)
        horizon = self._db.first(_HORIZON, model=self.model, born=self._born)
        return list(map(Entry.from_row, rows)) if horizon and horizon[0] <= after else None

    def base(self, entry: Entry) -> Array:
        """The whole value that `entry`'s chain starts from, read-only."""
        assert entry.info
        assert entry.base
        dtype, shape = entry.info.dtype, entry.info.shape
        row = None
        if not entry.base.file:
            row = self._db.first(_BASE, **self._key, name=entry.name, revision=entry.base_revision)
        return from_buffer(self.bytes(entry.base, row and row[0], dtype, shape), dtype, shape)

    def chain(self, entry: Entry) -> Iterator[Delta]:
        """Every delta that leads from `entry`'s base to its value."""
        assert entry.info
        reached = 0
        for row in self._steps(entry, entry.base_revision - 1):
            follows = row.parent == reached if reached else row.revision == entry.base_revision
            if not follows:
                break
            if row.delta_digest:
                yield self._delta(row, entry.info.dtype)
            reached = row.revision
        if reached != entry.revision:
            raise DataLossError("some of its changes are missing from the catalog")

    def deltas(self, entry: Entry, after: int, dtype: DType) -> Iterator[tuple[int, Delta]]:
        """Revisions and deltas towards `entry`, from the value of `dtype` that `after` made.

        They end early at a whole value, and where clean-up has been.
        """
        for row in self._steps(entry, after):
            if row.parent != after:
                return
            yield row.revision, self._delta(row, dtype)
            after = row.revision

    def bytes(
        self, blob: Blob, inline: Any = None, dtype: DType | None = None, shape: Shape = ()
    ) -> Buffer:
        if blob.file:
            return self._files.get(blob, dtype, shape)
        if inline is None:
            raise DataLossError("its entry in the catalog is missing")
        return checked(inline, blob, dtype, shape)

    def _steps(self, entry: Entry, after: int) -> Iterator[Any]:
        key = self._key | {"name": entry.name, "upto": entry.revision}
        while after < entry.revision and (rows := self._db.all(_STEPS, **key, after=after)):
            yield from rows
            after = rows[-1].revision

    def _delta(self, row: Any, dtype: DType) -> Delta:
        blob = Blob(row.delta_digest, row.delta_size, row.delta_file)
        return Delta.decode(self.bytes(blob, row.delta_data), dtype)
