"""One version of a model as this process knows it, and its revisions as Sources."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import orjson

from ..loader.described import DescribedSource
from ..tensor import Attachment, DataLossError, Signature, Source, VariableInfo
from ..tensor.buffers import Buffer
from ..tensor.dtypes import Array
from ..tensor.records import signatures_from_json, signatures_to_json
from ..tensor.selection import WHOLE, Selection
from ..tensor.variables import Variables
from ._cells import Cells
from ._files import Blob
from ._log import Log
from ._manifest import EMPTY, Entry, Manifest

_MANIFESTS_KEPT = 16
_CHUNK = 4 << 20


def describe(source: Source, attachments: Mapping[str, Blob]) -> str:
    """What a version is apart from its variables, as the catalog keeps it."""
    signatures = signatures_to_json(source.signatures)
    files = {path: (blob.digest, blob.size) for path, blob in attachments.items()}
    fields = {"format": source.format, "tags": source.tags, "signatures": signatures}
    return orjson.dumps(fields | {"attachments": files}).decode()


def attachments_of(description: str) -> dict[str, Blob]:
    files = orjson.loads(description)["attachments"]
    return {path: Blob(digest, size, digest) for path, (digest, size) in files.items()}


class Version:
    def __init__(self, log: Log, description: str, uploaded: bool) -> None:
        self.log, self.cells, self.uploaded = log, Cells(log), uploaded
        self.used = time.monotonic()
        self.digests: dict[str, tuple[int, str]] = {}
        self._manifests: OrderedDict[int, Manifest] = OrderedDict()
        self._lock = threading.Lock()
        fields = orjson.loads(description)
        self.format, self.tags = fields["format"], tuple(fields["tags"])
        self.signatures = signatures_from_json(fields["signatures"])
        self.attachments = {
            path: Attachment(blob.size, partial(_attachment, log, path, blob))
            for path, blob in attachments_of(description).items()
        }

    def known(self, revision: int) -> "StoredRevision | None":
        """The revision, if that takes no work."""
        self.used = time.monotonic()
        manifest = self._manifests.get(revision)
        return manifest and StoredRevision(self, manifest)

    def at(self, revision: int) -> "StoredRevision":
        if found := self.known(revision):
            return found
        with self._lock:
            nearest = max((known for known in self._manifests if known <= revision), default=0)
            start = self._manifests.get(nearest, EMPTY)
            entries = self.log.entries_between(nearest, revision) if nearest else None
            if entries is None:
                start, entries = EMPTY, self.log.entries_at(revision)
            return StoredRevision(self, self._keep(start.after(revision, entries)))

    def committed(self, parent: Manifest, revision: int, entries: Sequence[Entry]) -> None:
        with self._lock:
            self._keep(parent.after(revision, entries))

    def trim(self, revision: int) -> None:
        """Free what the newest revision has no use for."""
        used, newest = self.used, self.at(revision).manifest
        self.used = used
        self.cells.trim(newest)
        self.digests = {name: d for name, d in list(self.digests.items()) if name in newest}

    def _keep(self, manifest: Manifest) -> Manifest:
        self._manifests[manifest.revision] = manifest
        if len(self._manifests) > _MANIFESTS_KEPT:
            self._manifests.move_to_end(max(self._manifests))
            self._manifests.popitem(last=False)
        return manifest


def _damaged(log: Log, what: str, error: DataLossError) -> DataLossError:
    return DataLossError(
        f"{what!r} of model {log.model!r}, version {log.version}, is damaged: "
        f"{error}. Assign or import it anew, or restore a backup.",
        [{"name": what}],
    )


def _attachment(log: Log, path: str, blob: Blob) -> Iterator[Buffer]:
    """No method of Version, since that cycle would keep a deleted one's values in memory."""
    try:
        data = log.bytes(blob)
    except DataLossError as error:
        raise _damaged(log, path, error) from None
    for start in range(0, len(data), _CHUNK):
        yield data[start : start + _CHUNK]


class StoredRevision(DescribedSource):
    """One revision of a stored `model`. `uploaded` says that its version came over the network."""

    keeps_values = True

    def __init__(self, owner: Version, manifest: Manifest) -> None:
        self.owner, self.manifest = owner, manifest
        self.format, self.tags = owner.format, owner.tags
        self.version, self.revision = owner.log.version, manifest.revision
        self.model, self.uploaded = owner.log.model, owner.uploaded

    def tag_of(self, name: str) -> str:
        """Text that differs whenever the variable's value does, for an ETag."""
        return f"{self.owner.log.identity[:8]}-{self.changed_at(name)}"

    @property
    def variables(self) -> Variables:
        return self.manifest.variables

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return self.owner.signatures

    @property
    def attachments(self) -> Mapping[str, Attachment]:
        return self.owner.attachments

    def entry(self, name: str) -> Entry:
        return self.manifest.entry(self.variables[name].name)

    def _read(self, info: VariableInfo, selection: Selection) -> Array:
        try:
            return self.owner.cells.read(self.manifest.entry(info.name), selection)
        except DataLossError as error:
            self.owner.log.require(self.revision)  # Cleaned up is not damaged.
            raise _damaged(self.owner.log, info.name, error) from None

    def peek(self, name: str, selection: Selection = WHOLE) -> Array | None:
        return self.owner.cells.peek(self.entry(name), selection)

    def changed_at(self, name: str) -> int:
        return self.entry(name).revision

    def digest(self, name: str) -> str:
        entry = self.entry(name)
        if entry.base and not entry.delta:
            return entry.base.digest
        revision, digest = self.owner.digests.get(entry.name, (0, ""))
        if revision != entry.revision:
            digest = super().digest(name)
            self.owner.digests[entry.name] = entry.revision, digest
        return digest
