"""Check every stored byte against its digest."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, select

from ..tensor import DataLossError, DType
from ..tensor.spec import Shape
from ._catalog import FILES_LOCK, Catalog
from ._database import Database
from ._files import Blob, checked
from ._manifest import ENTRY_COLUMNS, Entry
from ._schema import changes, versions
from ._version import attachments_of


class StoredBlob(NamedTuple):
    owner: str
    blob: Blob
    inline: bytes | None = None
    dtype: DType | None = None
    shape: Shape = ()


def blobs(db: Database, connection: Connection) -> Iterator[StoredBlob]:
    """Every value, delta and attachment that the catalog mentions. Use it within a transaction."""
    c = changes.c
    query = select(*ENTRY_COLUMNS, c.model, c.version, c.base_data, c.delta_data)
    for row in chain.from_iterable(db.stream(connection, query)):
        entry, owner = Entry.from_row(row), _owner(row)
        if entry.info and entry.base and entry.base_revision == entry.revision:
            yield StoredBlob(owner, entry.base, row.base_data, entry.info.dtype, entry.info.shape)
        if entry.delta:
            yield StoredBlob(owner, entry.delta, row.delta_data)
    for row in chain.from_iterable(db.stream(connection, select(versions))):
        for path, blob in attachments_of(row.description).items():
            yield StoredBlob(f"model {row.model!r}, version {row.version}, file {path!r}", blob)


def broken_chains(connection: Connection) -> list[str]:
    """Deltas that build on a change which the catalog does not have."""
    c, p = changes.c, changes.alias().c
    same = p.model == c.model, p.version == c.version, p.name == c.name, p.revision == c.parent
    query = select(c.model, c.version, c.name, c.revision, c.parent)
    query = query.where(c.delta_digest.is_not(None), c.base_revision != c.revision)
    return [
        f"{_owner(row)}: the change that it builds on, of revision {row.parent}, is missing"
        for row in connection.execute(query.where(~exists().where(*same))).all()
    ]


def _owner(row: Any) -> str:
    version = f"model {row.model!r}, version {row.version}"
    return f"{version}, variable {row.name!r}, revision {row.revision}"


def verify(catalog: Catalog) -> list[str]:
    db, filed = catalog.db, dict[Blob, list[StoredBlob]]()
    with catalog.connect() as connection, db.lock(connection, FILES_LOCK, shared=True):
        problems = db.damage()
        # Files come second, so that the catalog's log can be checkpointed while they are read.
        with db.frozen(connection):
            problems += broken_chains(connection)
            for stored in blobs(db, connection):
                try:
                    if stored.blob.file:
                        filed.setdefault(stored.blob, []).append(stored)
                    else:
                        checked(stored.inline or b"", stored.blob, stored.dtype, stored.shape)
                except DataLossError as error:
                    problems.append(f"{stored.owner}: {error}")
        for blob, users in filed.items():
            try:
                catalog.files.get(blob, users[0].dtype, users[0].shape, cached=False)
            except DataLossError as error:
                problems += [f"{user.owner}: {error}" for user in users]
    return sorted(problems)
