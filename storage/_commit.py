"""Commit a new revision.

The writer takes its turn, catches up, computes, stores files, and then appends in one catalog
transaction. Memory changes only after that, so a failure at any step leaves the old state.
Readers never wait for it.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from ..runtime.names import check_name
from ..tensor import (
    ConflictError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    VariableInfo,
)
from ..tensor.buffers import Buffer, Hasher, aligned_empty, to_buffer
from ..tensor.delta import Delta
from ..tensor.dtypes import Array
from ..tensor.evaluation import Edit
from ..tensor.variables import shown_name
from ._catalog import FILES_LOCK, Address, Catalog
from ._files import Blob, Files
from ._manifest import Entry
from ._schema import changes, labels, receipts, revisions, versions
from ._version import StoredRevision
from .records import Committed

INLINE_VALUE = 64 << 10
_INLINE_DELTA = 4 << 20
_WHOLE_DELTA_SHARE = 1 / 4  # A whole assignment that changes more is stored whole.
_CHAIN_SHARE = 1 / 2  # A chain that costs more to replay gets a new base.
_LEAST_DELTA_COST = 8 << 10  # Fetching any delta takes about as long as reading this much.
_MAX_MESSAGE = 10_000
_MAX_KEY = 255
_NAMES_LOGGED = 100

_RECEIPT = select(receipts.c.request, receipts.c.version, receipts.c.revision).where(
    receipts.c.model == bindparam("model"), receipts.c.key == bindparam("key")
)
_ADVANCE = (
    update(versions)
    .where(versions.c.model == bindparam("name"), versions.c.born == bindparam("first"))
    .values(revision=bindparam("newest"))
)
ADD_CHANGES, _ADD_REVISION, _ADD_RECEIPT = insert(changes), insert(revisions), insert(receipts)

Plan = Callable[[StoredRevision], Mapping[str, Edit | None]]


@dataclass(frozen=True)
class Receipt:
    """An idempotency key, and a digest of the request that carried it."""

    key: str
    request: str

    def find(self, catalog: Catalog, model: str) -> Committed | None:
        check_text("an idempotency key", self.key, _MAX_KEY)
        row = catalog.db.first(_RECEIPT, model=model, key=self.key)
        if row and row[0] != self.request:
            raise ConflictError(
                f"idempotency key {self.key!r} was used for another request, which made "
                f"revision {row[2]}; use a new key for each write"
            )
        return row and Committed(*row[1:])

    def add(self, connection: Connection, model: str, result: Committed) -> None:
        row = {"model": model, "key": self.key, "request": self.request, "time": time.time()}
        connection.execute(_ADD_RECEIPT, row | result._asdict())


class Staged(NamedTuple):
    """An entry that lacks only its revision, with the bytes that go into its row."""

    entry: Entry
    base_data: Buffer | None = None
    delta_data: Buffer | None = None
    delta: Delta | None = None

    def at(self, revision: int) -> Entry:
        base_revision = self.entry.base_revision or revision
        return self.entry._replace(revision=revision, base_revision=base_revision)

    def row(self, model: str, version: int, revision: int) -> dict[str, Any]:
        data = {"base_data": self.base_data, "delta_data": self.delta_data}
        return {"model": model, "version": version} | self.at(revision).to_row() | data


def check_text(what: str, text: str, limit: int) -> None:
    if len(text) > limit or "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidArgumentError(
            f"{what} must be text of at most {limit} characters, with no NUL"
        )


def commit(
    catalog: Catalog,
    address: Address,
    plan: Plan,
    *,
    if_revision: int | None = None,
    message: str = "",
    set_label: str | None = None,
    receipt: Receipt | None = None,
) -> Committed:
    model = address.model
    check_text("a message", message, _MAX_MESSAGE)
    if set_label is not None:
        check_name("label", set_label)
    with catalog.turn(model) as connection, ExitStack() as held:
        if receipt and (done := receipt.find(catalog, model)):
            return done
        head = catalog.head(address)
        if head.pinned:
            raise FailedPreconditionError(
                f"label {address.label!r} pins revision {head.revision}, so it is read-only; "
                f"write to version {head.version} instead"
            )
        if if_revision not in (None, head.revision):
            raise ConflictError(
                f"expected model {model!r} at revision {if_revision}, found {head.revision}; "
                "read it again, then retry"
            )
        parent = catalog.open(head)
        stager = _Stager(parent, catalog.files)
        stager.before_first_file = lambda: held.enter_context(
            catalog.db.lock(connection, FILES_LOCK, shared=True)
        )
        staged = [s for name, edit in plan(parent).items() if (s := stager.stage(name, edit))]
        if stager.has_files:
            catalog.files.sync()
        with catalog.write(connection, model, step=1) as revision:
            result = Committed(head.version, revision)
            connection.execute(_ADVANCE, {"name": model, "first": head.born, "newest": revision})
            names = list(dict.fromkeys(shown_name(s.entry.name) for s in staged))
            add_revision(connection, model, result, message, names)
            if staged:
                connection.execute(ADD_CHANGES, [s.row(model, *result) for s in staged])
            if set_label is not None:
                put_label(connection, model, set_label, head.version, revision)
            if receipt:
                receipt.add(connection, model, result)
        entries = [s.at(revision) for s in staged]
        for entry, s in zip(entries, staged, strict=True):
            parent.owner.cells.committed(entry, s.delta, s.base_data)
        parent.owner.committed(parent.manifest, revision, entries)
    return result


def add_revision(
    connection: Connection, model: str, result: Committed, message: str, names: Sequence[str]
) -> None:
    row = {"model": model, "time": time.time(), "message": message, "changed": len(names)}
    row["names"] = orjson.dumps(names[:_NAMES_LOGGED]).decode()
    connection.execute(_ADD_REVISION, row | result._asdict())


def put_label(
    connection: Connection, model: str, label: str, version: int, revision: int | None
) -> None:
    connection.execute(delete(labels).where(labels.c.model == model, labels.c.label == label))
    connection.execute(
        insert(labels).values(model=model, label=label, version=version, revision=revision)
    )


def store_value(
    files: Callable[[], Files], info: VariableInfo, pieces: Iterable[Array]
) -> tuple[Blob, Buffer | None]:
    """Put a large value in a file; return a small one's bytes, for the catalog."""
    chunks: Iterable[Buffer] = map(to_buffer, pieces)
    size = info.nbytes
    if size <= INLINE_VALUE:  # Strings too, whose size shows only now.
        data = b"".join(chunks)
        chunks, size = [data], len(data)
        if size <= INLINE_VALUE:
            return Blob(Hasher(info.dtype, info.shape).update(data).hexdigest(), size), data
    return files().put(chunks, size, info.dtype, info.shape), None


class _Stager:
    """Turns edits into what the log holds: results, and no more of them than changed."""

    def __init__(self, parent: StoredRevision, files: Files) -> None:
        self._parent, self._files = parent, files
        self.before_first_file: Callable[[], object] = lambda: None
        self.has_files = False

    def files(self) -> Files:
        if not self.has_files:
            self.before_first_file()
            self.has_files = True
        return self._files

    def stage(self, name: str, edit: Edit | None) -> Staged | None:
        if edit is None:
            return Staged(Entry(name, 0, None))
        old = self._parent.manifest.entry(name) if name in self._parent else None
        if old and old.info == edit.info and (delta := self._delta(edit)):
            if not delta.indices.size:
                return None
            return self._stage_delta(old, edit.info, delta)
        value = edit.value
        if edit.rows is not None:
            before = self._parent.read(name)[: edit.info.shape[0]]
            value = aligned_empty(edit.info.shape, before.dtype)
            value[: len(before)] = before
            value[edit.rows] = edit.value
        blob, data = store_value(self.files, edit.info, [value])
        if old and (old.info, old.base, old.delta) == (edit.info, blob, None) and self._sound(name):
            return None
        return Staged(Entry(name, 0, edit.info, base=blob), data)

    def _sound(self, name: str) -> bool:
        try:
            self._parent.read(name)
        except DataLossError:
            return False  # Assigning a damaged variable is how it gets repaired.
        return True

    def _delta(self, edit: Edit) -> Delta | None:
        info = edit.info
        if edit.old is not None and info.dtype.kind == "string":
            return None
        if edit.old is not None:
            return Delta.between(edit.old, edit.value, info.shape, edit.rows, float("inf"))
        if info.dtype.kind == "string" or not self._sound(info.name):
            return None
        budget = info.nbytes * _WHOLE_DELTA_SHARE
        return Delta.between(self._parent.read(info.name), edit.value, info.shape, None, budget)

    def _stage_delta(self, old: Entry, info: VariableInfo, delta: Delta) -> Staged:
        data = delta.encode()
        if len(data) > _INLINE_DELTA:
            blob = self.files().put([data], len(data))
        else:
            blob = Blob(Hasher().update(data).hexdigest(), len(data))
        cost = max(len(data), _LEAST_DELTA_COST)
        entry = old._replace(parent=old.revision, chain=old.chain + cost, delta=blob)
        base_data = None
        if old.chain and entry.chain > max(info.nbytes * _CHAIN_SHARE, INLINE_VALUE):
            # The new base is the value before this delta: that is in memory as it stands,
            # and followers still get only the delta.
            base, base_data = store_value(self.files, info, self._parent.pieces(info.name))
            entry = entry._replace(chain=cost, base_revision=0, base=base)
        return Staged(entry, base_data, None if blob.file else data, delta)
