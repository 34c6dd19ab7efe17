"""Immutable files, named by their content's digest: values, large deltas, graphs and assets.

A file is written under another name, synced and renamed, all before the catalog mentions it. So
a crash can leave unused files, but never a revision with holes. With an object store, the folder
is only a cache of it.
"""

import os
import shutil
import uuid
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..tensor import DataLossError, DType
from ..tensor.buffers import Buffer, Hasher
from ..tensor.spec import Shape
from . import _disk, _hdf5

if TYPE_CHECKING:
    from ._objects import Objects


class Blob(NamedTuple):
    """Stored bytes: the last `size` bytes of `file` or, with no file, a column of the catalog."""

    digest: str
    size: int
    file: str | None = None


def checked(data: Buffer, blob: Blob, dtype: DType | None = None, shape: Shape = ()) -> Buffer:
    """`data`, if it is what `blob` says. A whole value's digest covers its dtype and shape."""
    if Hasher(dtype, shape, len(data)).update(data).hexdigest() != blob.digest:
        place = f"file values/{blob.file}" if blob.file else "entry in the catalog"
        raise DataLossError(f"its {place} does not match its checksum")
    return data


class Files:
    def __init__(self, folder: Path, objects: "Objects | None") -> None:
        self.values, self.objects = folder / "values", objects
        # Each open store locks a scratch folder of its own, so an unlocked one is a crash's.
        self.scratch = folder / "tmp" / uuid.uuid4().hex
        self.values.mkdir(exist_ok=True)
        self.scratch.parent.mkdir(exist_ok=True)
        self._held = ExitStack()
        with _disk.locked(self.scratch.parent, os.O_RDONLY):
            self.scratch.mkdir()
            self._held.enter_context(_disk.locked(self.scratch, os.O_RDONLY))

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._held.close()
        if self.objects:
            self.objects.close()

    def clear_scratch(self) -> None:
        """Remove what processes that have died were writing."""
        with _disk.locked(self.scratch.parent, os.O_RDONLY):
            folders = list(self.scratch.parent.iterdir())
        for path in folders:
            with suppress(FileNotFoundError), _disk.locked(path, os.O_RDONLY, wait=False) as dead:
                if dead:
                    shutil.rmtree(path, ignore_errors=True)

    def put(
        self,
        chunks: Iterable[Buffer],
        size: int,
        dtype: DType | None = None,
        shape: Shape = (),
        *,
        cached: bool = True,
    ) -> Blob:
        """Store a value as HDF5 or, with no dtype, plain bytes. Call `sync` before committing.

        An equal file is replaced and not trusted, which also heals a damaged one. Unless `cached`,
        a cache is left out.
        """
        hasher = Hasher(dtype, shape, size)
        header = _hdf5.header(dtype, shape, size) if dtype else b""
        start = offset = len(header)
        with self.temporary() as path:
            with _disk.create(path) as descriptor:
                _disk.write(descriptor, header, 0)
                for chunk in chunks:
                    hasher.update(chunk)
                    _disk.write(descriptor, chunk, offset)
                    offset += len(chunk)
            if offset - start != size:
                raise DataLossError(f"expected {size} bytes to store, found {offset - start}")
            digest = hasher.hexdigest()
            name = f"{digest}.h5" if dtype else digest
            if self.objects:
                self.objects.upload(name, path)
            if cached or not self.objects:
                self._publish(path, name)
        return Blob(digest, size, name)

    def sync(self) -> None:
        """Make the names of all files put so far durable."""
        _disk.sync(self.values)

    def get(
        self, blob: Blob, dtype: DType | None = None, shape: Shape = (), *, cached: bool = True
    ) -> Buffer:
        """The verified bytes of a blob that is in a file. Unless `cached`, a cache is left out."""
        with _disk.errors(self.values):
            if cached or not self.objects:
                try:
                    return self._read(self.values / str(blob.file), blob, dtype, shape)
                except DataLossError:
                    if not self.objects:
                        raise
            with self.temporary() as path:
                self.objects.download(str(blob.file), path)
                data = self._read(path, blob, dtype, shape)
                if cached:
                    self._publish(path, str(blob.file))
            return data

    @contextmanager
    def temporary(self) -> Generator[Path]:
        """An unused path on the store's disk. Whatever is left there is removed."""
        path = self.scratch / uuid.uuid4().hex
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _publish(self, path: Path, name: str) -> None:
        if not self.objects:  # A cached copy that a crash damages is just fetched again.
            _disk.sync(path)
        _disk.rename(path, self.values / name)

    def _read(self, path: Path, blob: Blob, dtype: DType | None, shape: Shape) -> Buffer:
        try:
            data = _disk.view(path)
        except FileNotFoundError:
            raise DataLossError(f"its file values/{blob.file} is missing") from None
        return checked(data[max(len(data) - blob.size, 0) :], blob, dtype, shape)
