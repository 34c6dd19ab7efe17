"""The shared catalog: PostgreSQL, with advisory locks, and LISTEN/NOTIFY for word of writes."""

import select
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from sqlalchemy import Double, literal_column
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from ...tensor import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    VarhouseError,
)
from ...tensor.buffers import Hasher
from .database import Connection, Database, Session

# So that an unreachable server gives an error and not a hang. The URL can override them.
_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
}
_SILENCE_SECONDS = 15.0  # How long the server may leave a statement unanswered.
_LONG_SILENCE_SECONDS = 3600.0
_FROZEN_SECONDS = 20.0  # How long a lock's holder may stay silent.
_HEARTBEAT_SECONDS = 4.0
_QUIET_SECONDS = 0.2

_SET_UP = """
SELECT current_setting('server_encoding'), pg_postmaster_start_time(),
    set_config('tcp_keepalives_idle', '10', false),
    set_config('tcp_keepalives_interval', '2', false),
    set_config('idle_in_transaction_session_timeout', '60s', false)
"""
_END_FROZEN_HOLDERS = """
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND datname = current_database()
    AND classid::bigint = %(high)s AND objid::bigint = %(low)s AND wait_event_type = 'Client'
    AND state_change < clock_timestamp() - make_interval(secs => %(seconds)s)
"""


class _Connection(psycopg.Connection[Any]):
    """Gives up on a server whose host answers but which is silent itself. psycopg would not."""

    patience = _SILENCE_SECONDS
    is_abandoned: Callable[[], bool] = staticmethod(lambda: False)
    server_start: object = None

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._bounded(gen), *arguments, **options)

    def _bounded(self, steps: Any) -> Generator[Any, Any, Any]:
        """psycopg resumes its steps ten times a second, whether or not the socket is ready."""
        heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                is_ready = yield wanted
                if is_ready:
                    heard = time.monotonic()
                elif time.monotonic() - heard > self.patience or self.is_abandoned():
                    self.close()
                    raise psycopg.errors.ConnectionTimeout(f"no answer for {self.patience:g} s")
                wanted = steps.send(is_ready)
        except StopIteration as end:
            return end.value


class PostgreSQL(Database):
    """A lock lives and dies with its connection, so a writer that lost it cannot commit.

    A thread keeps each connection that holds a lock talking. Whoever finds a lock held by one that
    has fallen silent ends that connection, so a frozen replica holds nothing for long.
    """

    dialect = PGDialect_psycopg(paramstyle="pyformat")
    now = literal_column("extract(epoch from clock_timestamp())::float8", Double)
    is_local = False
    driver_error = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            self._options: dict[str, Any] = _TIMEOUTS | conninfo_to_dict(url)
        except psycopg.Error:  # Its message would repeat the password.
            raise InvalidArgumentError(
                "cannot read the catalog's URL; expected postgresql://USER:PASSWORD@HOST/DATABASE"
            ) from None
        super().__init__()
        self._refuse_transaction_pool()

    def _start_pool(self) -> None:
        super()._start_pool()
        self._closing = threading.Event()
        self._holders = Counter[Connection]()
        self._heartbeat: threading.Thread | None = None
        self._is_silent = False
        self._probing = threading.Lock()

    def _refuse_transaction_pool(self) -> None:
        """Such a pool lends one server process to several clients, and their locks with it."""
        first, second = self.session(), self.session()
        try:
            first.hold()
            second.hold()
            pids = [session.one("SELECT pg_backend_pid()") for session in (first, second) * 2]
            second.let_go()
            first.let_go()
            if pids[0] == pids[1] or pids[:2] != pids[2:]:
                raise FailedPreconditionError(
                    "expected a connection to PostgreSQL, found a pool that shares one between "
                    "clients; connect directly, or set PgBouncer's pool_mode to session"
                )
        except BaseException:
            self.close()
            raise

    def _connect(self) -> Connection:
        """While the server is silent, one thread tries it, and the others are told at once."""
        is_probe = self._is_silent
        if is_probe and not self._probing.acquire(blocking=False):
            raise psycopg.errors.ConnectionTimeout("it does not answer")
        try:
            connection = _Connection.connect(
                autocommit=True, client_encoding="UTF8", **self._options
            )
            connection.is_abandoned = self._closing.is_set
            encoding, connection.server_start, *_ = connection.execute(_SET_UP).fetchall()[0]
        finally:
            if is_probe:
                self._probing.release()
        self._is_silent = False
        if encoding != "UTF8":
            connection.close()
            raise FailedPreconditionError(
                f"expected a database in UTF8, found {encoding}, which cannot hold every name; "
                "create one with ENCODING 'UTF8'"
            )
        return connection

    def _is_alive(self, connection: Connection) -> bool:
        """An idle connection with something to read was ended by the server. Unlike a ping,
        looking costs no round trip.
        """
        if self._is_silent or connection.closed:
            return False
        poll = select.poll()
        poll.register(connection.fileno(), select.POLLIN)
        return not poll.poll(0)

    def cursor(self, connection: Connection) -> Any:
        return connection.cursor(binary=True)

    def rows(self, connection: Connection, sql: str, parameters: Any) -> Iterator[Sequence[Any]]:
        return connection.cursor(binary=True).stream(sql, parameters)

    def era(self, session: Session) -> object:
        try:
            return session.hold().server_start
        finally:
            session.let_go()

    def has_table(self, session: Session, name: str) -> bool:
        return session.one("SELECT to_regclass(%(name)s) IS NOT NULL", name=name) == (True,)

    @contextmanager
    def transaction(
        self, session: Session, *, frees_space: bool = False, is_long: bool = False
    ) -> Generator[None]:
        connection = session.hold()
        connection.patience = _LONG_SILENCE_SECONDS if is_long else _SILENCE_SECONDS
        try:
            with session.begun("BEGIN"):
                yield
                session.run("NOTIFY varhouse")
        finally:
            connection.patience = _SILENCE_SECONDS
            session.let_go()

    def frozen(self, session: Session) -> AbstractContextManager[None]:
        return session.begun("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def try_lock(
        self, session: Session, name: str, seconds: float = 0, *, shared: bool = False
    ) -> Callable[[], None] | None:
        key = int(Hasher().update(f"varhouse {name}".encode()).hexdigest()[:15], 16)
        mode = "_shared" if shared else ""
        connection = session.hold()
        try:
            (is_taken,) = session.one(
                f"SELECT pg_try_advisory_lock{mode}(%(key)s::bigint)", key=key
            )
            if not is_taken and seconds:
                is_taken = session.call(partial(_wait_for_lock, mode, key, seconds), "LOCK")
            if not is_taken:
                session.call(partial(_end_frozen_holders, key), _END_FROZEN_HOLDERS)
                return None
            session.hold()
        finally:
            session.let_go()
        self._keep_talking(connection)

        def unlock() -> None:
            with self._pool_lock:
                self._holders -= Counter([connection])
            with suppress(VarhouseError):  # What was committed stands, and closing unlocks too.
                session.one(f"SELECT pg_advisory_unlock{mode}(%(key)s::bigint)", key=key)
            session.let_go()

        return unlock

    def _keep_talking(self, connection: Connection) -> None:
        with self._pool_lock:
            self._holders[connection] += 1
            if not self._heartbeat:
                self._heartbeat = threading.Thread(target=self._beat, name="varhouse-heartbeat")
                self._heartbeat.daemon = True
                self._heartbeat.start()

    def _beat(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            with self._pool_lock:
                holders = list(self._holders)
            for connection in holders:
                with suppress(psycopg.Error):  # Its owner meets the same error.
                    if connection.info.transaction_status != TransactionStatus.ACTIVE:
                        connection.execute("SELECT 1", prepare=False)

    def ticks(self, stop: threading.Event, is_awaited: threading.Event) -> Iterator[None]:
        while not stop.is_set():
            try:
                with closing(self._connect()) as connection:
                    connection.execute("LISTEN varhouse")
                    yield
                    heard = time.monotonic()
                    while not stop.is_set():
                        notices = list(connection.notifies(timeout=_QUIET_SECONDS, stop_after=1))
                        # Looking now and then shows up a server that has fallen silent.
                        if notices or time.monotonic() - heard > _HEARTBEAT_SECONDS:
                            heard = time.monotonic()
                            yield
            except (psycopg.Error, VarhouseError):
                yield  # Waiters look again, and learn of the outage.
                stop.wait(_QUIET_SECONDS)

    def translate(self, error: BaseException) -> VarhouseError:
        reason = " ".join(str(error).split())
        if isinstance(error, psycopg.errors.ConnectionTimeout):
            self._is_silent = True
        if isinstance(error, psycopg.errors.DiskFull):
            return ResourceExhaustedError(f"the catalog's disk is full: {reason}")
        return UnavailableError(f"cannot use the PostgreSQL catalog: {reason}")

    def close(self) -> None:
        self._closing.set()
        super().close()
        if self._heartbeat:
            self._heartbeat.join()


def _wait_for_lock(mode: str, key: int, seconds: float, cursor: Any) -> bool:
    cursor.execute(f"SET lock_timeout = {round(seconds * 1000)}", prepare=False)
    try:
        cursor.execute(f"SELECT pg_advisory_lock{mode}(%s::bigint)", [key])
    except psycopg.errors.LockNotAvailable:
        # The lock may have been granted just as the time ran out. Unlocking is harmless if not.
        cursor.execute(f"SELECT pg_advisory_unlock{mode}(%s::bigint)", [key])
        return False
    finally:
        cursor.execute("RESET lock_timeout")
    return True


def _end_frozen_holders(key: int, cursor: Any) -> None:
    high, low = divmod(key, 1 << 32)
    with suppress(psycopg.errors.InsufficientPrivilege):  # It is another role's.
        cursor.execute(_END_FROZEN_HOLDERS, {"high": high, "low": low, "seconds": _FROZEN_SECONDS})
