"""What the catalog needs from a database: statements, transactions, locks and word of writes.

SQLAlchemy writes each statement for the dialect, once, and the driver runs it. Running it through
SQLAlchemy too would take ten times as long as the small queries that every request makes.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, ColumnElement, Dialect, select

from ...base import FailedPreconditionError, UnavailableError, VarhouseError, per_process

Connection = Any  # The driver's, in autocommit.
Statement = ClauseElement | str

PATIENCE = 30.0
"""The seconds that anything in the store waits for a lock or for its turn."""

_IDLE_CONNECTIONS = 16


class _Compiled(NamedTuple):
    """`in_order` lists the parameters' values, if the driver takes them by position."""

    sql: str
    constants: dict[str, Any]
    in_order: Callable[[Mapping[str, Any]], Sequence[Any]] | None
    make_row: Callable[[Sequence[Any]], Any]

    def bind(self, parameters: Mapping[str, Any]) -> Any:
        values = {**self.constants, **parameters}
        return self.in_order(values) if self.in_order else values


@lru_cache(512)
def _compile(statement: Statement, dialect: Dialect) -> _Compiled:
    if isinstance(statement, str):
        return _Compiled(statement, {}, None, tuple)
    compiled: Any = statement.compile(dialect=dialect)
    columns: Any = getattr(statement, "selected_columns", {})
    row: Any = namedtuple("Row", columns.keys(), rename=True)  # pyright: ignore[reportUntypedNamedTuple]
    order = getattr(compiled, "positiontup", None)  # A change of the schema has no parameters.
    in_order = None if order is None else _getter(order)
    return _Compiled(str(compiled), dict(compiled.params or {}), in_order, row._make)


def _getter(names: Sequence[str]) -> Callable[[Mapping[str, Any]], Sequence[Any]]:
    """`itemgetter` is the quickest, but gives a tuple only for several names."""
    return itemgetter(*names) if names[1:] else lambda values: [values[name] for name in names]


@lru_cache
def clock(now: ColumnElement[float]) -> Any:
    """Return the query for a database's `now`."""
    return select(now.label("now"))


def closed() -> FailedPreconditionError:
    return FailedPreconditionError("the store is closed; open it again")


class Database(ABC):
    """A pool of connections, which the store owns and any thread may use through a `Session`.

    The pool has no bound, because a writer holds one connection while it reads through another.
    """

    dialect: Dialect
    now: ColumnElement[float]
    """The database's own clock, in seconds since 1970."""
    is_local: bool
    """Whether a query answers in microseconds, and so may run on an event loop."""
    driver_error: type[Exception]

    def __init__(self) -> None:
        self.is_closed = False
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        per_process(self._start_pool)

    def _start_pool(self) -> None:
        self._pool_lock = threading.Lock()
        self._idle, self._busy = [], set()

    def session(self) -> "Session":
        return Session(self)

    def borrow(self) -> Connection:
        while True:
            with self._pool_lock:
                if self.is_closed:
                    raise closed()
                connection = self._idle.pop() if self._idle else None
                if connection:
                    self._busy.add(connection)
            if not connection:
                return self._add_connection()
            if self._is_alive(connection):
                return connection
            self.give_back(connection, is_sound=False)

    def _add_connection(self) -> Connection:
        try:
            connection = self._connect()
        except self.driver_error as error:
            raise self.translate(error) from error
        self._busy.add(connection)
        return connection

    def give_back(self, connection: Connection, *, is_sound: bool) -> None:
        """Take a connection back. An unsound one is closed, which rolls back whatever it began."""
        if connection not in self._busy:
            return  # It is the parent process's.
        if not is_sound or self.is_closed or len(self._idle) >= _IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)
        self._busy.discard(connection)

    def close(self) -> None:
        with self._pool_lock:
            self.is_closed = True
            self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @abstractmethod
    def _connect(self) -> Connection: ...

    def _is_alive(self, connection: Connection) -> bool:
        return True

    @abstractmethod
    def translate(self, error: BaseException) -> VarhouseError: ...

    @abstractmethod
    def rows(self, connection: Connection, sql: str, parameters: Any) -> Iterator[Sequence[Any]]:
        """Yield a query's rows as they arrive."""

    @abstractmethod
    def cursor(self, connection: Connection) -> Any: ...

    @abstractmethod
    def era(self, session: "Session") -> object:
        """Return a token that changes when the catalog may have been replaced by an older copy."""

    @abstractmethod
    def has_table(self, session: "Session", name: str) -> bool: ...

    @abstractmethod
    def transaction(
        self, session: "Session", *, frees_space: bool = False, is_long: bool = False
    ) -> AbstractContextManager[None]:
        """Write all or nothing. Once the block has ended, the writes are durable.

        A transaction that `frees_space` works on a full disk. A statement may take minutes only
        if the transaction `is_long`.
        """

    @abstractmethod
    def frozen(self, session: "Session") -> AbstractContextManager[None]:
        """Read one state of the whole catalog."""

    def unhurried(self, session: "Session") -> AbstractContextManager[None]:
        """Let the session's transactions last for as long as this process works on them."""
        return nullcontext()

    @abstractmethod
    def try_lock(
        self, session: "Session", name: str, seconds: float = 0, *, shared: bool = False
    ) -> Callable[[], None] | None:
        """Lock `name` against all other sessions, and return what unlocks it.

        Return None if others hold it for `seconds`. A session that loses a lock cannot write.
        """

    @abstractmethod
    def ticks(self, stop: threading.Event, is_awaited: threading.Event) -> Iterator[None]:
        """Yield at the start, and soon after any process has written, until `stop` is set.

        It may rest until `is_awaited` is set, which the caller also does when it stops.
        """

    def note_added(self, size: int) -> None:  # noqa: B027
        """Say that a transaction has just added about `size` bytes. This never blocks."""

    def tidy(self) -> None:  # noqa: B027
        """Give back the space of deleted rows, and whatever else is no longer needed."""

    def damage(self) -> list[str]:
        """List what the database finds wrong with its own files."""
        return []


class Session:
    """One job's use of the catalog, by one thread at a time. It needs no closing.

    It has a connection only during a statement, or between `hold` and `let_go`. Rows have their
    columns as attributes. A statement that is built once is compiled once.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self._connection: Connection = None
        self._holds = 0
        self.has_failed = False

    def hold(self) -> Connection:
        if not self._holds:
            self._connection, self.has_failed = self.db.borrow(), False
        self._holds += 1
        return self._connection

    def let_go(self, *, failed: bool = False) -> None:
        self.has_failed |= failed
        self._holds -= 1
        if not self._holds:
            self.db.give_back(self._connection, is_sound=not self.has_failed)

    def one(self, query: Statement, **parameters: Any) -> Any:
        """Return the first row, or None."""
        rows = self.all(query, **parameters)
        return rows[0] if rows else None

    def all(self, query: Statement, **parameters: Any) -> list[Any]:
        compiled = _compile(query, self.db.dialect)
        sql, values = compiled.sql, compiled.bind(parameters)
        rows = self.call(lambda cursor: cursor.execute(sql, values).fetchall(), sql)
        return list(map(compiled.make_row, rows))

    def run(self, statement: Statement, **parameters: Any) -> int:
        """Run a statement, and return how many rows it changed."""
        compiled = _compile(statement, self.db.dialect)
        sql, values = compiled.sql, compiled.bind(parameters)
        return self.call(lambda cursor: cursor.execute(sql, values).rowcount, sql)

    def run_many(self, statement: Statement, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            compiled = _compile(statement, self.db.dialect)
            sql, values = compiled.sql, list(map(compiled.bind, rows))
            self.call(lambda cursor: cursor.executemany(sql, values), sql)

    def stream(self, query: Statement) -> Iterator[Any]:
        """Yield rows in bounded memory. The session can do nothing else until the last has come."""
        compiled = _compile(query, self.db.dialect)
        connection, is_done = self.hold(), False
        try:
            rows = self.db.rows(connection, compiled.sql, compiled.bind({}))
            yield from map(compiled.make_row, rows)
            is_done = True
        except self.db.driver_error as error:
            raise self.db.translate(error) from error
        finally:
            self.let_go(failed=not is_done)

    def call(self, use: Callable[[Any], Any], sql: str) -> Any:
        """Call `use` with a cursor to run `sql`. All statements pass here, for tests to fail."""
        connection, failed = self.hold(), True
        try:
            if self.has_failed:  # Going on with another connection would be without the locks.
                raise UnavailableError("the connection to the catalog was lost; try again")
            result = use(self.db.cursor(connection))
            failed = False
            return result
        except self.db.driver_error as error:
            raise self.db.translate(error) from error
        finally:
            self.let_go(failed=failed)

    @contextmanager
    def begun(self, begin: str) -> Generator[None]:
        """Run `begin`, then the block, then COMMIT. A failure rolls all of it back."""
        connection, failed = self.hold(), True
        try:
            self.run(begin)
            yield
            self.run("COMMIT")
            failed = False
        finally:
            if failed:
                connection.close()  # At once, so that it rolls back while its locks are held.
            self.let_go(failed=failed)

    @contextmanager
    def locked(self, name: str, what: str, *, shared: bool = False) -> Generator[None]:
        """Hold the lock `name`. `what` tells the user what was waited for in vain."""
        deadline = time.monotonic() + PATIENCE
        unlock = None
        while not unlock:
            if time.monotonic() > deadline:
                raise busy(what)
            unlock = self.db.try_lock(self, name, 1.0, shared=shared)
        try:
            yield
        finally:
            unlock()


def busy(what: str) -> UnavailableError:
    return UnavailableError(
        f"waited {PATIENCE:g} s for {what}, which a long job or a stuck process holds; nothing "
        "was written, so try again"
    )
