"""The shared catalog: PostgreSQL, with advisory locks, and LISTEN/NOTIFY for news of writes."""

import select
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, create_engine, event, exc

from ..tensor import InvalidArgumentError, ResourceExhaustedError, UnavailableError, VarhouseError
from ..tensor.buffers import Hasher
from ._database import ENGINE_OPTIONS, Database

# So that an unreachable server gives an error and not a hang. The URL can override them.
_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
}
_QUIET_SECONDS = 0.2


class PostgreSQL(Database):
    is_local = False

    def __init__(self, url: str) -> None:
        try:
            self._options: dict[str, Any] = _TIMEOUTS | conninfo_to_dict(url)
        except psycopg.Error:  # Its message would repeat the password.
            raise InvalidArgumentError(
                "cannot read the catalog's URL; expected postgresql://USER:PASSWORD@HOST/DATABASE"
            ) from None
        self.engine = create_engine("postgresql+psycopg://", creator=self._open, **ENGINE_OPTIONS)
        event.listen(self.engine, "checkout", _check_alive)

    def _open(self) -> psycopg.Connection:
        connection = psycopg.connect(autocommit=True, **self._options)
        # The server must notice a vanished replica soon, to release its locks.
        connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2")
        return connection

    @contextmanager
    def transaction(self, connection: Connection) -> Generator[None]:
        with self._begun(connection, "BEGIN; NOTIFY varhouse"):
            yield

    def frozen(self, connection: Connection) -> AbstractContextManager[None]:
        return self._begun(connection, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    @contextmanager
    def lock(
        self, connection: Connection, name: str, *, shared: bool = False, wait: bool = True
    ) -> Generator[bool]:
        # The lock lives and dies with the connection, so a writer that lost it cannot commit.
        key = int(Hasher().update(f"varhouse {name}".encode()).hexdigest()[:15], 16)
        call = f"{'_shared' if shared else ''}({key})"
        answer = connection.exec_driver_sql(
            f"SELECT pg_{'' if wait else 'try_'}advisory_lock{call}"
        )
        taken = wait or bool(answer.scalar_one())
        try:
            yield taken
        finally:
            if taken and not connection.invalidated:
                try:
                    connection.exec_driver_sql(f"SELECT pg_advisory_unlock{call}")
                except exc.DBAPIError:  # What was committed stands, and closing unlocks too.
                    connection.invalidate()

    def ticks(self, stop: threading.Event) -> Iterator[None]:
        while not stop.is_set():
            try:
                with self._open() as connection:
                    connection.execute("LISTEN varhouse")
                    yield
                    while not stop.is_set():
                        if list(connection.notifies(timeout=_QUIET_SECONDS, stop_after=1)):
                            yield
            except psycopg.Error:
                yield  # Waiters look again, and learn of the outage.
                stop.wait(_QUIET_SECONDS)

    def reclaim(self) -> None:
        """Autovacuum does this."""

    def damage(self) -> list[str]:
        return []

    def _translate(self, error: BaseException) -> VarhouseError:
        reason = " ".join(str(error).split())
        if isinstance(error, psycopg.errors.DiskFull):
            return ResourceExhaustedError(f"the catalog's disk is full: {reason}")
        return UnavailableError(f"cannot use the PostgreSQL catalog: {reason}")


def _check_alive(connection: psycopg.Connection, *_: object) -> None:
    """An idle connection with something to read was ended by the server. Unlike a ping, looking
    costs no round trip.
    """
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    if poll.poll(0):
        raise exc.DisconnectionError
