"""The steps that make a file durable, and the mapping of files that are.

Every write to the store's files goes through these functions, so tests can fail each in turn.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from ..tensor import ResourceExhaustedError, UnavailableError, VarhouseError
from ..tensor.buffers import Buffer

_MAP_FROM = 1 << 20  # The kernel allows about 65,000 mappings, so small files are read.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@contextmanager
def errors(folder: Path) -> Generator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except VarhouseError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ResourceExhaustedError(
                f"the disk of {folder} is full; free some space"
            ) from error
        raise UnavailableError(f"cannot use the store at {folder}: {error}") from error


@contextmanager
def create(path: Path) -> Generator[int]:
    """The descriptor of a new file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write(descriptor: int, data: Buffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        done = os.pwrite(descriptor, view, offset)
        view, offset = view[done:], offset + done


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(old: Path, new: Path) -> None:
    os.replace(old, new)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, flags: int, *, shared: bool = False, wait: bool = True) -> Generator[bool]:
    """Lock a file or folder until the block or the process ends. Yields whether that worked."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    # A lock belongs to its descriptor, so a new one each time excludes threads too.
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, mode)
            taken = True
        except BlockingIOError:
            taken = False
        yield taken
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        os.close(descriptor)


def view(path: Path) -> memoryview:
    """A file's bytes, read-only. The file must never change, though it may be removed."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size < _MAP_FROM:
            return memoryview(file.readall())
        # Python's mmap would keep a descriptor open for each mapping.
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    pages = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return memoryview(pages).cast("B").toreadonly()
