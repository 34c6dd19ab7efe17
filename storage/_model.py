"""A model in a store that this process has open."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any, cast

from fastcrc import crc32

from .. import loader
from ..loader.live import source_of
from ..runtime import Changes, Model, Revision, Snapshot
from ..runtime.model import WAIT_SECONDS, part_of
from ..runtime.registry import Registry
from ..runtime.sharing import SharedSnapshot
from ..tensor import DeadlineExceededError, InvalidArgumentError, Operation, OutOfRangeError
from ..tensor.buffers import Hasher, to_buffer
from ..tensor.dtypes import Array
from ..tensor.evaluation import Edit, evaluate
from ..tensor.selection import SliceLike
from ..tensor.source import Progress, about
from ..tensor.values import is_typed, to_array
from . import _names
from ._catalog import Address, Catalog, Head
from ._commit import Committed, Receipt, commit
from ._feed import changes_since
from ._import import Arrival, import_version
from ._version import StoredRevision


class StoredModel(Model):
    """Beyond `Model`, it has the finer steps that the service is built from."""

    def __init__(
        self, catalog: Catalog, registry: Registry, address: Address, max_create_bytes: int
    ) -> None:
        super().__init__(address.model, address.version, address.label)
        self.catalog, self.address = catalog, address
        self._registry, self._max_create_bytes = registry, max_create_bytes

    def reached(self, revision: int | None, min_revision: int | None) -> Head | None:
        """What to read, or None while `min_revision` is yet to come."""
        if revision is not None and min_revision is not None:
            raise InvalidArgumentError("found both revision and min_revision; give one of them")
        head = self.catalog.head(self.address, revision)
        return head if head.revision >= (min_revision or 0) else None

    def too_late(self, min_revision: int | None, timeout: float) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"model {self.name!r} did not reach revision {min_revision} within {timeout:g} s; "
            "check the number, or wait longer with timeout"
        )

    def news(self, since: int, store: str | None) -> Head | None:
        """The newest revision, unless that is what a follower has already."""
        head = self.catalog.head(self.address)
        return None if head.revision == since and store in (None, self.catalog.identity) else head

    def futures(self, source: StoredRevision) -> Snapshot:
        return SharedSnapshot(source, self._registry, self.name)

    def _open(
        self, revision: int | None, min_revision: int | None, timeout: float
    ) -> StoredRevision:
        head = self.catalog.wait(self.name, lambda: self.reached(revision, min_revision), timeout)
        if not head:
            raise self.too_late(min_revision, timeout)
        return self.catalog.open(head)

    def snapshot(
        self,
        revision: int | None = None,
        min_revision: int | None = None,
        *,
        timeout: float = WAIT_SECONDS,
    ) -> Snapshot:
        return self.futures(self._open(revision, min_revision, timeout))

    def read(
        self,
        name: str,
        *,
        slice: SliceLike | None = None,
        indices: Any = None,
        revision: int | None = None,
        min_revision: int | None = None,
        timeout: float = WAIT_SECONDS,
    ) -> Array:
        return self._open(revision, min_revision, timeout).read(name, slice=slice, indices=indices)

    def read_many(
        self,
        reads: Iterable[str | Mapping[str, Any]],
        *,
        revision: int | None = None,
        min_revision: int | None = None,
        timeout: float = WAIT_SECONDS,
    ) -> list[Array]:
        source = self._open(revision, min_revision, timeout)
        return [source.read(n, slice=s.slice, indices=s.indices) for n, s in map(part_of, reads)]

    def commit(
        self,
        operations: Sequence[Operation],
        *,
        if_revision: int | None = None,
        message: str = "",
        set_label: str | None = None,
        idempotency_key: str | None = None,
    ) -> int:
        return self.apply(operations, if_revision, message, set_label, idempotency_key).revision

    def apply(
        self,
        operations: Sequence[Operation],
        if_revision: int | None = None,
        message: str = "",
        set_label: str | None = None,
        idempotency_key: str | None = None,
        precondition: Callable[[StoredRevision], None] | None = None,
    ) -> Committed:
        def plan(parent: StoredRevision) -> Mapping[str, Edit | None]:
            if precondition:
                precondition(parent)
            return evaluate(parent, operations, self._max_create_bytes)

        receipt = None
        if idempotency_key is not None:
            steps = list(map(_summary, operations))
            receipt = self.receipt(idempotency_key, steps, if_revision, message, set_label)
        return commit(
            self.catalog,
            self.address,
            plan,
            if_revision=if_revision,
            message=message,
            set_label=set_label,
            receipt=receipt,
        )

    def receipt(self, key: str, *request: object) -> Receipt:
        text = ascii((astuple(self.address), request))
        return Receipt(key, Hasher().update(text.encode()).hexdigest())

    def revert(self, revision: int, *, if_revision: int | None = None, message: str = "") -> int:
        return self.restore(revision, if_revision, message).revision

    def restore(
        self, revision: int, if_revision: int | None, message: str, key: str | None = None
    ) -> Committed:
        def plan(parent: StoredRevision) -> Mapping[str, Edit | None]:
            old = self.catalog.open(self.catalog.head(self.address, revision))
            if old.version != parent.version:
                raise OutOfRangeError(
                    f"revision {revision} belongs to version {old.version}, not {parent.version}; "
                    "address that version"
                )
            gone = [info.name for info in parent.variables.stored() if info.name not in old]
            return dict.fromkeys(gone) | {
                name: Edit(info, old[name])
                for name, info in ((info.name, info) for info in old.variables.stored())
                if name not in parent or parent.changed_at(name) != old.changed_at(name)
            }

        return commit(
            self.catalog,
            self.address,
            plan,
            if_revision=if_revision,
            message=message or f"revert to revision {revision}",
            receipt=None if key is None else self.receipt(key, revision, if_revision, message),
        )

    def revisions(self, *, before: int | None = None, limit: int = 100) -> list[Revision]:
        return _names.list_revisions(self.catalog, self.address, before, limit)

    def changes(self, since: int, *, store: str | None = None, timeout: float = 0) -> Changes:
        head = self.catalog.wait(self.name, lambda: self.news(since, store), timeout)
        return changes_since(self.catalog, head or self.catalog.head(self.address), since, store)

    def set_label(
        self, label: str, *, version: int | None = None, revision: int | None = None
    ) -> None:
        _names.set_label(self.catalog, self.name, label, version, revision)

    def remove_label(self, label: str) -> None:
        _names.remove_label(self.catalog, self.name, label)

    def add_version(
        self,
        source: str | os.PathLike[str] | Any = None,
        *,
        progress: Progress | None = None,
    ) -> int:
        with ExitStack() as opened:
            if isinstance(source, str | os.PathLike):
                source = opened.enter_context(loader.open(cast(str, source), mmap=False))
            values = source_of({} if source is None else source)
            return import_version(self.catalog, self.address, values, Arrival(), progress).version

    def delete(self) -> None:
        _names.remove(self.catalog, self.address)


def _summary(operation: Operation) -> list[object]:
    """An operation in few bytes. A CRC will do: it only has to notice a key's accidental reuse."""
    fields: list[object] = []
    for value in vars(operation).values():
        if is_typed(value) and not isinstance(value, type):
            with about(operation.name):
                array = to_array(value)
            value = array.dtype.name, array.shape, crc32.iscsi(to_buffer(array))
        fields.append(value)
    return fields
