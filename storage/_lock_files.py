"""Locks on files and folders, which exclude other processes and other threads alike."""

import fcntl
import os
import time
from pathlib import Path

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002

_open_locks: set["FileLock"] = set()


class FileLock:
    """A lock that is held until `release`, or until the process ends. A child does not inherit it.

    Whoever holds it alone may remove its file: the others notice, and lock the next one.
    """

    def __init__(self, path: Path, flags: int) -> None:
        """Use `FileLock.take`."""
        self._descriptor: int | None = os.open(path, flags, 0o666)
        _open_locks.add(self)

    @classmethod
    def take(
        cls, path: Path, deadline: float, *, shared: bool = False, is_folder: bool = False
    ) -> "FileLock | None":
        """None if it is held until `deadline`, by the monotonic clock. It tries at least once."""
        pause = _FIRST_PAUSE
        while True:
            lock = cls(path, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT)
            if lock._try(fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
                return lock
            lock.release()
            if time.monotonic() >= deadline:
                return None
            time.sleep(pause)  # flock itself can only wait for ever.
            pause = min(pause * 2, _LONGEST_PAUSE)

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(
                self._descriptor, fcntl.LOCK_UN
            )  # A child may not have closed its copy yet.
            self._close()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    @classmethod
    def drop_inherited(cls) -> None:
        """A copy of the descriptor would keep a lock alive after the parent's death."""
        for lock in list(_open_locks):
            lock._close()

    def _try(self, mode: int) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return os.fstat(self._descriptor).st_nlink > 0

    def _close(self) -> None:
        _open_locks.discard(self)
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


os.register_at_fork(after_in_child=FileLock.drop_inherited)
