"""Verified bytes and values, for the blobs that the catalog names."""

import logging
import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from ...base import DataLossError, ResourceExhaustedError
from ...tensor import DType, VariableInfo, from_buffer
from ...tensor.arrays import Buffer, Delta, Hasher, Shape, aligned_copy
from .. import _disk
from ..catalog.changes import Blob
from ..catalog.database import Database
from ..catalog.file_names import file_names
from ._pages import unit_of
from ._sums import Blocks, Purpose, SummedFile, Summer, mismatch, room_for_sums
from .distant import Distant, Prefetcher
from .files import Files
from .memory import Memory
from .ranges import Ranges, Remote, RemoteFile
from .shelves import Shelves
from .stack import MappedDelta
from .value import Value, Whole

T = TypeVar("T")

_log = logging.getLogger("varhouse")
BYTES = DType.of("uint8")
_DOWNLOADS = 4
_FETCHED_AT_ONCE = 4 << 20  # This takes no longer than the two requests of a first range.
_LAYER_UNIT = 1024


def is_layer(delta: Blob | None) -> bool:
    """Whether the delta is stored as a value of `BYTES`, with a sum for each block."""
    return delta is not None and str(delta.file).endswith(".h5")


def spec_of_delta(delta: Blob) -> tuple[DType | None, Shape]:
    """Return the dtype and shape that the delta's digest covers."""
    return (BYTES, (delta.size,)) if is_layer(delta) else (None, ())


def _matches(data: Buffer, blob: Blob, dtype: DType | None, shape: Shape) -> bool:
    """Whether `data` has the blob's digest. A whole value's also covers its dtype and shape."""
    return Hasher(dtype, shape, len(data)).update(data).hexdigest() == blob.digest


def checked(
    data: Buffer | None, blob: Blob, dtype: DType | None = None, shape: Shape = ()
) -> Buffer:
    """Return bytes from the catalog, after checking them against the digest of `blob`."""
    if data is None:
        raise DataLossError("its entry in the catalog is missing")
    if not _matches(data, blob, dtype, shape):
        raise DataLossError("its entry in the catalog does not match its checksum")
    return data


def _blocks_of(file: memoryview, summed: SummedFile) -> Blocks:
    return Blocks(file[-summed.size :], [summed], is_mapped=len(file) >= _disk.MAPPED_FROM)


class Contents:
    """This reads blobs, and raises DataLossError for a damaged one. Threads may share it.

    A file is mapped once for all who use it at the same time. A large one that is not in a shared
    store's folder is read by ranges.
    """

    def __init__(self, db: Database, files: Files, memory: Memory, store: str) -> None:
        self._db, self._files, self.memory = db, files, memory
        self.shelves = Shelves(files, memory, store)
        self._open = weakref.WeakValueDictionary[str, Value]()
        self._remote = files.objects and Remote(files.objects, files.block_cache)
        self._prefetcher = Prefetcher()
        self._too_large: set[str] = set()

    def close(self) -> None:
        self._prefetcher.close()
        if self._remote:
            self._remote.close()

    def read(
        self, blob: Blob, dtype: DType | None = None, shape: Shape = (), new: str | None = None
    ) -> memoryview:
        """Return a file's whole payload, verified now. `new` is an uncommitted file's name."""

        def read(name: str) -> memoryview:
            file = self._files.view(name)
            data = self._verified(name, file, blob, dtype, shape)
            if dtype and name != blob.file:
                self._blocks(name, file, blob).check_range(0, blob.size, Purpose.READ)
            return data

        return self._by_name(blob, read, new)

    def scan(self, blob: Blob, dtype: DType | None, shape: Shape) -> Iterator[Buffer]:
        """Yield the payload of the stored file itself, past all caches. Damage shows at the end."""
        if not self._remote:
            yield self.read(blob, dtype, shape)
            return
        name, (size, chunks) = self._by_name(blob, lambda name: (name, self._files.stream(name)))
        hasher, summer, head = Hasher(dtype, shape, blob.size), Summer(), bytearray()
        has_sums = dtype is not None and name != blob.file
        for chunk in chunks:
            split = max(size - blob.size - len(head), 0)
            head += chunk[:split]
            hasher.update(chunk[split:])
            if has_sums:
                summer.update(chunk[split:])
            yield chunk[split:]
        if hasher.hexdigest() != blob.digest or not head.startswith(summer.finish(blob.digest)):
            raise mismatch(name)  # This folder's copy stays, since it may be the last sound one.

    def inline(self, data: Buffer, info: VariableInfo) -> Whole:
        return Whole(
            aligned_copy(from_buffer(data, info.dtype, info.shape)), info.dtype, self.memory
        )

    def mapped(self, blob: Blob, info: VariableInfo, new: Mapping[str, str] | None = None) -> Value:
        """Open a value, to be verified as it is read. `new` has the names of uncommitted files."""
        if blob.segments:
            found = None if new else self._open.get(blob.digest)
            self._open[blob.digest] = value = found or self._base(
                blob, info, self._names(blob, new)
            )
            return value

        def open_once(name: str) -> Value:
            found = self._open.get(name)
            return found or self._open.setdefault(name, self._base(blob, info, [name]))

        return self._by_name(blob, open_once, new[str(blob.file)] if new else None)

    def delta(self, blob: Blob, dtype: DType, row_data: bytes | None) -> Delta:
        """Decode and verify a delta. `row_data` is what its row in the catalog holds."""
        if not blob.file:
            return Delta.decode(checked(row_data, blob), dtype)
        return Delta.decode(self.read(blob, *spec_of_delta(blob)), dtype)

    def layer(self, blob: Blob, dtype: DType) -> MappedDelta:
        """Map a delta that `is_layer`. Only its header and indices are verified now."""

        def map_layer(name: str) -> MappedDelta:
            if not (self._files.has([name]) or self._files.fits(blob.size)):
                ranges = self._ranges(blob, [name], _LAYER_UNIT)
                delta = Delta.outline(ranges.span, dtype)
                return MappedDelta(delta, ranges, blob.size - delta.values.nbytes)
            file = self._files.view(name)
            blocks = self._blocks(name, file, blob)
            blocks.check_range(0, 1, Purpose.READ)
            delta = Delta.decode(file[-blob.size :], dtype)
            offset = blob.size - delta.values.nbytes
            blocks.check_range(0, offset, Purpose.READ)
            return MappedDelta(delta, blocks, offset)

        return self._by_name(blob, map_layer)

    def _names(self, blob: Blob, new: Mapping[str, str] | None) -> list[str]:
        keys = [str(segment.file) for segment in blob.segments]
        known = new or file_names(self._db.session(), keys)
        if lacking := [key for key in keys if key not in known]:
            raise DataLossError(f"the catalog has no file for {lacking[0]}")
        return [known[key] for key in keys]

    def _base(self, blob: Blob, info: VariableInfo, names: list[str]) -> Value:
        is_whole = blob.size == info.nbytes == sum(part.size for part in blob.segments)
        if blob.segments and not is_whole:
            raise DataLossError("its list of segments in the catalog does not add up to its size")
        value = self._near_at_once(blob, info, names)
        if not value:
            ranges = self._ranges(blob, names, unit_of(info))
            fetch = partial(self._fetch, blob, info, names)
            value = Distant(info, self.memory, ranges, fetch, self._prefetcher)
        self.memory.note_base(value, blob.size)
        return value

    def _near_at_once(self, blob: Blob, info: VariableInfo, names: list[str]) -> Whole | None:
        """Map a value that is in the folder, that is small, or that cannot be read in part."""
        has_no_sums = info.dtype.kind == "string" or names == [blob.file]
        is_tiny = not blob.segments and blob.size < _disk.MAPPED_FROM
        if not self._remote or has_no_sums or is_tiny:
            return self._near(blob, info, names)
        with suppress(ResourceExhaustedError):
            is_quick = blob.size <= _FETCHED_AT_ONCE
            if self._files.has(names) or (is_quick and self._files.fits(blob.size, names)):
                return self._near(blob, info, names)
        return None

    def _fetch(self, blob: Blob, info: VariableInfo, names: list[str]) -> Whole | None:
        if self._files.fits(blob.size, names):
            return self._near(blob, info, names)
        if not self._files.block_cache and info.name not in self._too_large:
            self._too_large.add(info.name)
            _log.warning(
                "the folder has no room for the %d bytes of %r, so its rows come from the object "
                "store; for quick reads, give --block-cache, or more disk and --max-cache-bytes",
                *(blob.size, info.name),
            )
        return None

    def _near(self, blob: Blob, info: VariableInfo, names: list[str]) -> Whole:
        if blob.segments:
            return self._map_segments(blob, info, names)
        return self._by_name(blob, partial(self._map, blob, info), names[0])

    def _ranges(self, blob: Blob, names: list[str], unit: int) -> Ranges:
        assert self._remote
        files = [
            RemoteFile(self._remote, part, name, partial(self._name, part))
            for part, name in zip(blob.segments or [blob], names, strict=True)
        ]
        return Ranges(self._remote, files, unit)

    def _map_segments(self, blob: Blob, info: VariableInfo, names: list[str]) -> Whole:
        """Map the segments side by side, so that they read as one array.

        All are opened now, since a mapping keeps its bytes when clean-up removes the file.
        """
        starts = [0, *accumulate(segment.size for segment in blob.segments)]
        space = _disk.address_space(blob.size)

        def place(segment: Blob, start: int, name: str, path: Path) -> SummedFile:
            file = _disk.view(path)
            summed = self._summed(name, file, segment, blob.digest)
            offset = len(file) - segment.size
            if offset % mmap.PAGESIZE:
                raise summed.damaged()
            _disk.place(path, offset, space[start : start + segment.size])
            self._files.pin(path, space)
            return summed

        def fetch(segment: Blob, start: int, known: str) -> SummedFile:
            def use(name: str) -> SummedFile:
                return self._files.use(name, partial(place, segment, start, name))

            return self._by_name(segment, use, known)

        with ThreadPoolExecutor(_DOWNLOADS if self._files.objects else 1, "varhouse-fetch") as pool:
            files = list(pool.map(fetch, blob.segments, starts, names))
        array = from_buffer(space, info.dtype, info.shape)
        return Whole(array, info.dtype, self.memory, Blocks(space, files))

    def _map(self, blob: Blob, info: VariableInfo, name: str) -> Whole:
        file = self._files.view(name)
        if info.dtype.kind == "string":
            return self.inline(self._verified(name, file, blob, info.dtype, info.shape), info)
        if name == blob.file:  # Format 1 has only the digest.
            data, summer = self._verified(name, file, blob, info.dtype, info.shape), Summer()
            summer.update(data)
            sums, damaged = summer.finish(blob.digest), partial(self._damaged, name)
            blocks = _blocks_of(file, SummedFile(sums, blob.size, blob.digest, damaged))
            blocks.trust()
        else:
            blocks = self._blocks(name, file, blob)
        array = from_buffer(file[-blob.size :], info.dtype, info.shape)
        return Whole(array, info.dtype, self.memory, blocks)

    def _name(self, blob: Blob) -> str | None:
        return file_names(self._db.session(), [str(blob.file)]).get(str(blob.file))

    def _by_name(self, blob: Blob, use: Callable[[str], T], known: str | None = None) -> T:
        """Call `use` with the file's name. Retry, as it may be replaced or a bad cached copy."""
        failed: list[str] = []
        while name := known or self._name(blob):
            try:
                return use(name)
            except DataLossError:
                if name in failed:
                    raise
                failed.append(name)
                known = None
        raise DataLossError(f"the catalog has no file for {blob.file}")

    def _verified(
        self, name: str, file: memoryview, blob: Blob, dtype: DType | None, shape: Shape
    ) -> memoryview:
        data = file[max(len(file) - blob.size, 0) :]
        if not _matches(data, blob, dtype, shape):
            raise self._damaged(name)
        return data

    def _blocks(self, name: str, file: memoryview, blob: Blob) -> Blocks:
        return _blocks_of(file, self._summed(name, file, blob))

    def _summed(self, name: str, file: memoryview, blob: Blob, part_of: str = "") -> SummedFile:
        damaged = partial(self._damaged, name, part_of)
        if len(file) < room_for_sums(blob.size) + blob.size:
            raise damaged()
        return SummedFile(file, blob.size, blob.digest, damaged)

    def _damaged(self, name: str, part_of: str = "") -> DataLossError:
        """Forget a file, and the value that it is a segment of, whose digest is `part_of`."""
        self._open.pop(part_of or name, None)
        self._files.withdraw(name)
        return mismatch(name)
