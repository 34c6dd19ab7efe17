"""Import a Source as a new version, which appears whole and verified, or not at all."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

from sqlalchemy import delete, func, insert, select, update

from ...base import AlreadyExistsError
from ...loader.graph import current_attachments
from ...runtime.names import check_number
from ...tensor import Source, VariableInfo
from ...tensor.arrays import Array, Hasher
from ...tensor.sources import Progress
from ...tensor.variables import Variables, check_variable_name, encode_state
from .. import _disk
from ..catalog.changes import Blob, LogEntry
from ..catalog.database import Session
from ..catalog.descriptions import Description
from ..catalog.heads import find
from ..catalog.schema import descriptions, origins, versions
from ..history.versions import Versions
from ..records import MAIN, Address, Arrival, Committed, Position, VersionId
from ..values.files import Files
from ..values.lease import INLINE_VALUE, Lease
from .batch import ADD_CHANGE, ADD_REVISION, revision_row
from .defaults import Takeover, has_had_commits
from .labels import drop_version_rows, require_replaceable, work_on
from .receipts import ADD_RECEIPT, Receipt
from .rules import Rules, Succession
from .turn import Turn, Turns

_THREADS = 4  # Enough to overlap one file's sync with the reading and hashing of others.
_ROWS_AT_ONCE = 256


class Import:
    """One import, on its caller's thread. It takes the model's turn only for the last step."""

    def __init__(
        self,
        address: Address,
        source: Source,
        arrival: Arrival,
        progress: Progress | None,
        rules: Rules,
    ) -> None:
        self._address, self._source, self._arrival = address, source, arrival
        self._progress, self._succession = progress, Succession(rules, source)
        self._reporting = threading.Lock()
        self._values: dict[str, Blob] = {}
        self._attachments: dict[str, Blob] = {}
        state = arrival.trainer_state
        self._state = None if state is None else encode_state(state)
        key, self._receipt = arrival.idempotency_key, None
        if key is not None:
            self._receipt = Receipt.of(Address(address.model), key, address.version, arrival.digest)

    def run(self, turns: Turns, files: Files, stored: Versions) -> Committed:
        model, session = self._address.model, turns.db.session()
        for name in self._source.variables:
            check_variable_name(name)
        with (
            _disk.errors(files.values.parent),
            session.locked(f"import-{model}", f"another import into model {model!r}"),
            Lease(session, files, paced=self._arrival.paced) as lease,
            files.temporary() as spool_path,
            spool_path.open("w+b") as spool,
        ):
            if self._receipt and (done := self._receipt.find(session)):
                return done
            if self._arrival.stamp and (done := self._earlier_import(session, stored)):
                return done
            number = self._number(session)
            self._succession.check_signatures(self._predecessors(session, stored, number))
            self._store_values(lease, spool)
            self._succession.check_values(self._predecessors(session, stored, number))
            for path, attachment in current_attachments(self._source).items():
                self._attachments[path] = lease.put(attachment.chunks(), attachment.size)
            state = self._store_state(lease)
            lease.sync()
            unread = self._source.graph.unread if self._source.graph else ()
            with turns.take(session, model) as turn:
                version = VersionId(model, *turn.advance())
                rows = chain(self._changes(version, spool, set(unread)), state(version))
                takeover = Takeover(turn)
                with turn.write(is_long=True):
                    if self._arrival.replaces:
                        require_replaceable(session, Address(model, number))
                        drop_version_rows(session, model=model, version=number)
                    self._add_version(turn, version, number)
                    takeover.set_state(number, self._arrival.state)
                    action = "upload" if self._arrival.uploaded else "import"
                    takeover.record(action, self._arrival.author, Committed(number, version.born))
                    while batch := list(islice(rows, _ROWS_AT_ONCE)):
                        session.run_many(ADD_CHANGE, batch)
                    lease.record()
        return Committed(number, version.born)

    def _number(self, session: Session) -> int:
        model, number = self._address.model, self._address.version
        if number is None:
            tables = versions, origins
            highest = (select(func.max(t.c.version)).where(t.c.model == model) for t in tables)
            number = 1 + max(session.one(query)[0] or 0 for query in highest)
            check_number("version", number)
        elif not self._arrival.replaces and find(session, Address(model, number)):
            raise AlreadyExistsError(
                f"model {model!r} already has a version {number}, which is kept as it is; "
                "use a new number"
            )
        return number

    def _predecessors(
        self, session: Session, stored: Versions, number: int
    ) -> Iterator[tuple[str, Source]]:
        """Yield the title and source of each version that could serve in place of this one.

        A watched version may end higher ones, when their folders are removed.
        """
        serving = find(session, Address(self._address.model))
        if serving is None:
            yield from self._arrival.alternatives()
        elif serving.version <= number or self._arrival.stamp:
            yield f"version {serving.version}", stored.open(serving)

    def _earlier_import(self, session: Session, stored: Versions) -> Committed | None:
        """Return the result of an earlier import of the same files, if there was one."""
        model, stamp = self._address.model, self._arrival.stamp
        query = select(origins).filter_by(model=model).order_by(origins.c.born.desc())
        if self._address.version is not None:
            query = query.filter_by(version=self._address.version)
        origin = session.one(query.limit(1))
        if not origin:
            return None
        if origin.stamp != stamp:
            # Copying a model changes its stamp, so only the content can tell.
            head = find(session, Address(model, origin.version))
            known = (
                stored.open(head).variables if head and head.born == origin.born else Variables()
            )
            whole, of_values = self._content_digests(known)
            # Earlier releases kept only the weights of such a folder. No work is lost over that.
            was_bare = self._source.format == "huggingface" and origin.digest == of_values
            if origin.digest != whole and not (was_bare and head and work_on(session, head)):
                return None
            with session.db.transaction(session):
                same = update(origins).filter_by(model=model, version=origin.version)
                session.run(same.values(stamp=stamp))
        return Committed(origin.version, origin.born)

    def _content_digests(self, known: Mapping[str, VariableInfo]) -> tuple[str, str]:
        """Hash the source, and its values alone, under the `known` names of an earlier import."""
        files: dict[str, str] = {}
        for path, attachment in self._source.attachments.items():
            hasher = Hasher()
            for chunk in attachment.chunks():
                hasher.update(chunk)
            files[path] = hasher.hexdigest()
        values = {
            known.get(info.keys[0] if info.keys else name, info).name: self._source.digest(name)
            for name, info in self._source.variables.items()
        }
        return _digest(values, files), _digest(values, {})

    def _store_values(self, lease: Lease, spool: IO[bytes]) -> None:
        """Put large values in files, and small ones in `spool` until the catalog takes them."""

        def store(info: VariableInfo) -> None:
            self._values[info.name], data = lease.put_value(info, self._pieces(info))
            if data is not None:
                spool.write(data)

        infos = self._source.variables.values()
        spare_cores = max((os.cpu_count() or 1) // 2, 1)
        threads = min(_THREADS, spare_cores) if self._arrival.paced else _THREADS
        pool = ThreadPoolExecutor(threads, "varhouse-import")
        try:
            large = pool.map(store, [info for info in infos if info.nbytes > INLINE_VALUE])
            for info in infos:
                if info.nbytes <= INLINE_VALUE:
                    store(info)
            list(large)
        finally:
            pool.shutdown(cancel_futures=True)

    def _store_state(self, lease: Lease) -> Callable[[VersionId], list[dict[str, Any]]]:
        """Store the first state, if there is one. What this returns makes its rows of the log."""
        if self._state is None:
            return lambda _: []
        info, value = self._state
        blob, data = lease.put_value(info, iter([value.reshape(-1)]))
        return lambda version: [
            LogEntry(info.name, MAIN, *version.point, "whole", info, base=blob).to_row(
                version, data, None
            )
        ]

    def _pieces(self, info: VariableInfo) -> Iterator[Array]:
        position = 0
        for piece in self._source.pieces(info.name):
            self._succession.watch(info, piece, position)
            yield piece
            position += piece.size
            if self._progress:
                with self._reporting:
                    self._progress(piece.nbytes)

    def _changes(
        self, version: VersionId, spool: IO[bytes], unread: set[str]
    ) -> Iterator[dict[str, Any]]:
        spool.seek(0)
        for name, info in self._source.variables.items():
            blob = self._values[name]
            marked = replace(info, unread=True) if name in unread else info
            entry = LogEntry(name, MAIN, version.born, version.epoch, "whole", marked, base=blob)
            yield entry.to_row(version, spool.read(blob.size) if blob.is_inline else None, None)

    def _add_version(self, turn: Turn, version: VersionId, number: int) -> None:
        source, arrival, session = self._source, self._arrival, turn.session
        key, (_, born, epoch) = {"model": turn.model, "version": number}, version
        row = {"born": born, "born_epoch": epoch, "revision": born, "epoch": epoch, "horizon": born}
        row |= {"commits": 0, "follows_commits": int(has_had_commits(session, turn.model))}
        session.run(insert(versions), **key, **row, state=arrival.state, uploaded=arrival.uploaded)
        text = Description(source.format, source.tags, source.signatures, self._attachments).text()
        session.run(insert(descriptions), **key, description=text)
        position = Position(version.point, MAIN, version.point)
        first = revision_row(turn, number, position, None, list(source), "import", arrival.author)
        session.run(ADD_REVISION, **first)
        if arrival.stamp:
            parts = self._values, self._attachments
            digest = _digest(*({name: b.digest for name, b in part.items()} for part in parts))
            session.run(delete(origins).filter_by(**key))
            session.run(insert(origins), **key, born=born, stamp=arrival.stamp, digest=digest)
        if self._receipt:
            session.run(ADD_RECEIPT, **self._receipt.row(Committed(number, born), turn.now))


def _digest(values: Mapping[str, str], files: Mapping[str, str]) -> str:
    hasher = Hasher()
    for name, digest in [*sorted(values.items()), *sorted(files.items())]:
        hasher.update(f"{name}\0{digest}\0".encode())
    return hasher.hexdigest()
