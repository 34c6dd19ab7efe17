"""The embedded catalog: one SQLite file, and lock files beside it."""

import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import Double, literal_column
from sqlalchemy.dialects import sqlite

from ...base import (
    DataLossError,
    FailedPreconditionError,
    Periodic,
    ResourceExhaustedError,
    UnavailableError,
    VarhouseError,
    pause_for_forks,
)
from .. import _disk
from .._lock_files import FileLock
from .database import PATIENCE, Connection, Database, Session, busy, closed

CATALOG_FILE = "catalog.sqlite"

_WRITE_LOCK = "catalog"
_RESERVE_BYTES = 8 << 20
_POLL_SECONDS = 0.005
_FORK_SECONDS = 5.0
_CHECKPOINT_BYTES = 2_000_000  # Half of what makes SQLite begin one itself.
_VACUUM_PAGES = 512
_VACUUM = f"PRAGMA incremental_vacuum({_VACUUM_PAGES}); PRAGMA wal_checkpoint;"

_inherited: dict[Path, list[Connection]] = {}
"""Connections that were in use when this process was forked. They are never used or closed."""


class SQLite(Database):
    """Every write and every close hold one more lock, across processes. It keeps a write from
    racing a checkpoint, which can corrupt SQLite before 3.51.3.

    A file named `reserve` keeps some of the disk, for clean-up to work with once the rest is full.

    SQLite remembers for the whole process which locks it has, and a child would believe that. So
    all connections are closed before a fork, and both sides open new ones.
    """

    # For each named parameter, the driver would let another thread take the interpreter.
    dialect = sqlite.dialect(paramstyle="qmark")
    now = literal_column("(julianday('now') - 2440587.5) * 86400.0", Double)
    is_local = True
    driver_error = sqlite3.Error

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._path = folder, folder.resolve() / CATALOG_FILE
        self._locks, self._reserve = folder / "locks", folder / "reserve"
        # Making its four paths anew would take a tenth of a lone commit's work.
        self._lock_path = lru_cache(256)(self._locks.joinpath)
        self._checkpoints = Periodic("checkpoint", self._checkpoint, lambda: None)
        self._added = 0
        pause_for_forks(self._before_fork, self._after_fork)
        self._give_up_reserve_if_full()
        session = self.session()
        if session.one("PRAGMA journal_mode") != ("wal",):
            with self._writing(session):
                session.run("PRAGMA auto_vacuum = INCREMENTAL")
                session.one("PRAGMA journal_mode = WAL")

    def _start_pool(self) -> None:
        if self._busy or self._idle:
            _inherited.setdefault(self._path, []).extend([*self._busy, *self._idle])
        super()._start_pool()
        self._era = object()
        self._writer = threading.Lock()  # This process's writers queue here, without polling.
        self._is_forking = False

    def _before_fork(self) -> None:
        self._pool_lock.acquire()
        self._is_forking = True
        deadline = time.monotonic() + _FORK_SECONDS
        while self._busy and time.monotonic() < deadline:
            time.sleep(0.001)
        self._close_idle()

    def _after_fork(self) -> None:
        if self._is_forking:
            self._is_forking = False
            self._pool_lock.release()

    def _add_connection(self) -> Connection:
        with self._pool_lock:  # So that no fork finds one half open.
            return super()._add_connection()

    def _connect(self) -> Connection:
        if self._path in _inherited:
            raise FailedPreconditionError(
                f"this process was forked while a long job used {self._path}, so it cannot use "
                "that store; start it with multiprocessing's spawn method"
            )
        connection = sqlite3.connect(
            self._path, PATIENCE, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA secure_delete = OFF")  # Some builds would zero each freed page.
        connection.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        return connection

    def close(self) -> None:
        self._checkpoints.close()
        super().close()

    def _close_idle(self) -> None:
        if not self._idle:
            return
        with ExitStack() as held:
            with suppress(OSError):  # The folder may be gone.
                # With a stuck writer, this is not the last connection, and checkpoints nothing.
                lock = FileLock.take(self._locks / _WRITE_LOCK, time.monotonic() + 1)
                if lock:
                    held.enter_context(lock)
            super()._close_idle()

    def cursor(self, connection: Connection) -> Any:
        return connection

    def rows(self, connection: Connection, sql: str, parameters: Any) -> Iterator[Sequence[Any]]:
        return connection.execute(sql, parameters)

    def era(self, session: Session) -> object:
        return self._era

    def has_table(self, session: Session, name: str) -> bool:
        return bool(session.one("SELECT 1 FROM sqlite_master WHERE name = :name", name=name))

    @contextmanager
    def transaction(
        self, session: Session, *, frees_space: bool = False, is_long: bool = False
    ) -> Generator[None]:
        with self._writing(session):
            if frees_space:
                self._give_up_reserve_if_full()
            elif not self._reserve.exists():
                self._make_reserve()
            with session.begun("BEGIN IMMEDIATE"):
                yield

    @contextmanager
    def _writing(self, session: Session) -> Generator[None]:
        session.hold()  # First, so that nobody waits for a fork to end with the lock in hand.
        with ExitStack() as held:
            held.callback(session.let_go)
            if not self._writer.acquire(timeout=PATIENCE):
                raise busy("the catalog")
            held.callback(self._writer.release)
            held.enter_context(session.locked(_WRITE_LOCK, "the catalog"))
            yield

    def frozen(self, session: Session) -> AbstractContextManager[None]:
        return session.begun("BEGIN")

    def try_lock(
        self, session: Session, name: str, seconds: float = 0, *, shared: bool = False
    ) -> Callable[[], None] | None:
        if self.is_closed:
            raise closed()
        deadline = time.monotonic() + seconds
        with _disk.errors(self._folder), ExitStack() as waiting:
            if seconds:
                # Whoever waits holds the gate, so a busy holder cannot come straight back in.
                gate = FileLock.take(self._lock_path(f"gate-{name}"), deadline)
                if not gate:
                    return None
                waiting.enter_context(gate)
            lock = FileLock.take(self._lock_path(name), deadline, shared=shared)
            return lock.release if lock else None

    def ticks(self, stop: threading.Event, is_awaited: threading.Event) -> Iterator[None]:
        seen = None
        while is_awaited.wait() and not stop.wait(_POLL_SECONDS):
            now = None
            with suppress(VarhouseError):  # Waiters meet the error themselves.
                now = self.session().one("SELECT total(writes) FROM write_counters")
            if now != seen:
                seen = now
                yield

    def note_added(self, size: int) -> None:
        self._added += size
        if self._added >= _CHECKPOINT_BYTES:
            self._added = 0
            self._checkpoints.start()
            self._checkpoints.wake()

    def _checkpoint(self) -> None:
        """Move SQLite's log into the database while the next commits arrive and are evaluated.

        If someone is writing, this is left to SQLite, which does it within a later commit.
        """
        session = self.session()
        session.hold()
        with ExitStack() as held:
            held.callback(session.let_go)
            if not self._writer.acquire(blocking=False):
                return
            held.callback(self._writer.release)
            if unlock := self.try_lock(session, _WRITE_LOCK):
                held.callback(unlock)
                session.one("PRAGMA wal_checkpoint(PASSIVE)")

    def tidy(self) -> None:
        with _disk.errors(self._folder):
            for path in self._locks.iterdir():
                lock = None if path.name == _WRITE_LOCK else FileLock.take(path, 0)
                if lock:
                    with lock:
                        path.unlink()
        session = self.session()
        (free,) = session.one("PRAGMA freelist_count")
        (pages,) = session.one("PRAGMA page_count")
        # Below half, later commits will soon reuse the pages anyway.
        if free * 2 <= pages and self._reserve.exists():
            return
        for _ in range(0, free, _VACUUM_PAGES):
            with self._writing(session):
                session.call(lambda connection: connection.executescript(_VACUUM), _VACUUM)
            time.sleep(0.001)  # Lets a waiting writer in.

    def damage(self) -> list[str]:
        found = self.session().all("PRAGMA integrity_check")
        return [f"{self._path}: {line}" for (line,) in found if line != "ok"]

    def translate(self, error: BaseException) -> VarhouseError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            return ResourceExhaustedError(f"the disk of {self._path} is full; free some space")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return DataLossError(f"{self._path} is damaged ({error}); restore a backup")
        return UnavailableError(f"cannot use the catalog {self._path}: {error}")

    def _make_reserve(self) -> None:
        with _disk.errors(self._folder), _disk.create(self._reserve) as descriptor:
            try:
                _disk.reserve(descriptor, _RESERVE_BYTES)
            except OSError:
                self._reserve.unlink()
                raise

    def _give_up_reserve_if_full(self) -> None:
        with _disk.errors(self._folder):
            if shutil.disk_usage(self._folder).free < _RESERVE_BYTES // 2:
                self._reserve.unlink(missing_ok=True)
