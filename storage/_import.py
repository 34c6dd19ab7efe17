"""Import a Source as a new version, which appears whole and verified, or not at all."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from sqlalchemy import Connection, delete, func, insert, select, update

from ..loader.tensorflow.graph_edits import current_attachments
from ..runtime.names import check_number
from ..runtime.records import VersionState
from ..tensor import AlreadyExistsError, Source, VariableInfo
from ..tensor.buffers import Hasher
from ..tensor.dtypes import Array
from ..tensor.source import Progress
from ..tensor.variables import check_variable_name
from ._catalog import FILES_LOCK, Address, Catalog
from ._commit import (
    ADD_CHANGES,
    INLINE_VALUE,
    Committed,
    Receipt,
    Staged,
    add_revision,
    store_value,
)
from ._files import Blob, Files
from ._manifest import Entry
from ._schema import origins, versions
from ._version import describe

_THREADS = 4  # Enough to overlap one file's sync with the reading and hashing of others.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Arrival:
    """How a version comes in.

    A `stamp` stands for the watched files that it is read from. Files that were imported before
    are not imported again, even if the version was deleted since.
    """

    state: VersionState = "AVAILABLE"
    uploaded: bool = False
    stamp: str | None = None
    receipt: Receipt | None = None


def import_version(
    catalog: Catalog, address: Address, source: Source, arrival: Arrival, progress: Progress | None
) -> Committed:
    model, db = address.model, catalog.db
    for name in source.variables:
        check_variable_name(name)
    with (
        catalog.connect() as connection,
        db.lock(connection, f"import-{model}"),
        db.lock(connection, FILES_LOCK, shared=True),
        catalog.files.temporary() as spool_path,
        spool_path.open("w+b") as spool,
    ):
        if arrival.receipt and (done := arrival.receipt.find(catalog, model)):
            return done
        if arrival.stamp and (done := _imported(catalog, connection, address, source, arrival)):
            return done
        number = _new_number(connection, address)
        blobs = _store_values(catalog.files, source, spool, progress or (lambda _: None))
        attachments = current_attachments(source)
        files = {p: catalog.files.put(a.chunks(), a.size) for p, a in attachments.items()}
        catalog.files.sync()
        with (
            db.lock(connection, f"model-{model}"),
            catalog.write(connection, model, step=1) as born,
        ):
            result, key = Committed(number, born), {"model": model, "version": number}
            row = {"born": born, "revision": born, "horizon": born, "state": arrival.state}
            details = {"uploaded": arrival.uploaded, "description": describe(source, files)}
            connection.execute(insert(versions), key | row | details)
            add_revision(connection, model, result, "import", list(source))
            rows = (s.row(model, *result) for s in _staged(source, blobs, spool))
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                connection.execute(ADD_CHANGES, batch)
            if arrival.stamp:
                digests = [{n: blob.digest for n, blob in part.items()} for part in (blobs, files)]
                origin = {"born": born, "stamp": arrival.stamp, "digest": _digest(*digests)}
                connection.execute(delete(origins).filter_by(**key))
                connection.execute(insert(origins), key | origin)
            if arrival.receipt:
                arrival.receipt.add(connection, model, result)
    return result


def _new_number(connection: Connection, address: Address) -> int:
    model, number = address.model, address.version
    if number is None:
        highest = (
            select(func.max(t.c.version)).where(t.c.model == model) for t in (versions, origins)
        )
        number = 1 + max(connection.scalar(query) or 0 for query in highest)
        check_number("version", number)
    elif connection.scalar(select(versions.c.born).filter_by(model=model, version=number)):
        raise AlreadyExistsError(
            f"model {model!r} already has a version {number}, which is kept as it is; "
            "use a new number"
        )
    return number


def _imported(
    catalog: Catalog, connection: Connection, address: Address, source: Source, arrival: Arrival
) -> Committed | None:
    """The earlier import of these very files, if there was one."""
    query = select(origins).filter_by(model=address.model).order_by(origins.c.born.desc())
    if address.version is not None:
        query = query.filter_by(version=address.version)
    if not (origin := connection.execute(query.limit(1)).first()):
        return None
    if origin.stamp != arrival.stamp:
        # Copying a model changes its stamp, so only the content can tell.
        files = {path: Hasher() for path in source.attachments}
        for path, hasher in files.items():
            for chunk in source.attachments[path].chunks():
                hasher.update(chunk)
        values = {name: source.digest(name) for name in source}
        if origin.digest != _digest(values, {path: h.hexdigest() for path, h in files.items()}):
            return None
        with catalog.db.transaction(connection):
            same = update(origins).filter_by(model=origin.model, version=origin.version)
            connection.execute(same.values(stamp=arrival.stamp))
    return Committed(origin.version, origin.born)


def _digest(values: Mapping[str, str], files: Mapping[str, str]) -> str:
    hasher = Hasher()
    for name, digest in [*sorted(values.items()), *sorted(files.items())]:
        hasher.update(f"{name}\0{digest}\0".encode())
    return hasher.hexdigest()


def _store_values(
    files: Files, source: Source, spool: IO[bytes], progress: Progress
) -> dict[str, Blob]:
    """Put large values in files, and small ones in `spool` until the catalog takes them."""
    blobs: dict[str, Blob] = {}
    lock = threading.Lock()

    def counted(pieces: Iterable[Array]) -> Iterator[Array]:
        for piece in pieces:
            yield piece
            with lock:
                progress(piece.nbytes)

    def store(info: VariableInfo) -> None:
        blob, data = store_value(lambda: files, info, counted(source.pieces(info.name)))
        blobs[info.name] = blob
        if data is not None:
            spool.write(data)

    infos = source.variables.values()
    pool = ThreadPoolExecutor(_THREADS, "varhouse-import")
    try:
        large = pool.map(store, [info for info in infos if info.nbytes > INLINE_VALUE])
        for info in infos:
            if info.nbytes <= INLINE_VALUE:
                store(info)
        list(large)
    finally:
        pool.shutdown(cancel_futures=True)
    return blobs


def _staged(source: Source, blobs: Mapping[str, Blob], spool: IO[bytes]) -> Iterator[Staged]:
    spool.seek(0)
    unread = source.graph.unread if source.graph else ()
    for name, info in source.variables.items():
        info = replace(info, unread=True) if name in unread else info
        blob = blobs[name]
        yield Staged(Entry(name, 0, info, base=blob), None if blob.file else spool.read(blob.size))
