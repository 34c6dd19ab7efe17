"""One request, as a route sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import lru_cache
from typing import Any, ParamSpec, TypeVar, cast
from urllib.parse import parse_qsl

from pydantic import BaseModel
from starlette.requests import Request

from ..storage._catalog import Head
from ..storage._commit import Committed
from ..storage._model import StoredModel
from ..storage._version import StoredRevision
from ..tensor import DeadlineExceededError, InvalidArgumentError, NotFoundError
from ..tensor.buffers import Buffer
from ..wire.binary import HEADER_LENGTH, decode_framed, split_frame
from ..wire.json import loads
from ..wire.schemas import AtQuery, NewestQuery, Schema, WaitQuery, validate
from . import _bodies
from ._service import Service
from ._settings import Role

T = TypeVar("T")
P = ParamSpec("P")

QUICK_BYTES = 32 << 10
"""JSON up to this size takes less time than a hop to a thread would save."""


class Call:
    def __init__(self, service: Service, request: Request) -> None:
        self.service, self.settings, self.request = service, service.settings, request
        # Of a repeated header the first counts, as in Starlette, whose lookups are slower.
        fields = reversed(request.scope["headers"])
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields}
        self.path: dict[str, str] = request.path_params
        self.at: tuple[int, int] | None = None
        """The version and the revision that the answer's headers name."""
        self.held = 0

    @property
    def model(self) -> StoredModel:
        version = self.path.get("version")
        if version is not None and not (
            version.isascii() and version.isdigit() and len(version) < 64
        ):
            raise InvalidArgumentError(f"expected a version number, found {version[:64]!r}")
        number = None if version is None else int(version)
        return self.service.model(self.path["model"], number, self.path.get("label"))

    @property
    def idempotency_key(self) -> str | None:
        return self.headers.get("idempotency-key")

    def require(self, role: Role) -> None:
        self.service.access.require(role, self.headers.get("authorization"))

    def query(self, schema: type[Schema]) -> Schema:
        text: bytes = self.request.scope["query_string"]
        return cast(Schema, (_usual_query if len(text) < 64 else _query)(schema, text))

    def hold(self, size: int) -> None:
        """Count memory against the limit on bytes in flight, until the answer has been sent."""
        self.service.take(size, self.held)
        self.held += size

    async def body(self, limit_name: str = "max_body_bytes") -> Buffer:
        return await _bodies.read(self.request, self.settings, limit_name, self.hold)

    async def json(self) -> Any:
        data = bytes(await self.body("max_json_bytes"))
        return await self.sized(len(data), loads, data, self.settings.max_json_depth)

    async def frame(self) -> tuple[bytes, memoryview]:
        """The body's JSON, and the bytes of any tensors that follow it."""
        if (header_length := self.headers.get(HEADER_LENGTH)) is None:
            return bytes(await self.body("max_json_bytes")), memoryview(b"")
        header, rest = split_frame(await self.body(), header_length)
        _bodies.check_size(len(header), "the JSON header", self.settings, "max_json_bytes")
        return header, rest

    async def message(self, schema: type[Schema]) -> Schema:
        """The body, which is JSON, or a JSON header followed by tensors."""
        header, rest = await self.frame()

        def parse() -> Schema:
            return validate(
                schema, decode_framed(header, rest, self.settings.max_json_depth), "body"
            )

        return await self.sized(len(header) + len(rest) // 64, parse)

    def run(
        self, pool: Executor, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        return asyncio.wrap_future(pool.submit(work, *args, **kwargs))

    async def sized(self, size: int, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do work on `size` bytes of JSON: at once if that is little, else on a thread."""
        if size <= QUICK_BYTES:
            return work(*args, **kwargs)
        return await self.run(self.service.readers, work, *args, **kwargs)

    async def look_up(self, probe: Callable[[], T]) -> T:
        """Ask the catalog one quick question."""
        if self.service.catalog.db.is_local:
            return probe()
        return await self.run(self.service.readers, probe)

    async def wait(self, probe: Callable[[], T | None], timeout: float) -> T | None:
        """What `probe` finds once it finds anything, or None after `timeout`. It takes no thread.

        A model that is not there yet is waited for too, if it is being imported.
        """
        name = self.path["model"]
        importing = False

        async def attempt() -> T | None:
            nonlocal importing
            importing = self.service.expects(name)
            try:
                found = await self.look_up(probe)
            except NotFoundError as error:
                if importing:
                    return None
                raise self.service.watcher.explained(name, error) from None
            importing = False
            return found

        if (found := await attempt()) is None and timeout:
            with self.service.waiter(name) as changed, suppress(_TimeUp):
                found = await self._until(attempt, changed, timeout)
        if found is None and importing:
            raise DeadlineExceededError(
                f"model {name!r} is still being imported after {timeout:g} s; try again"
            )
        return found

    async def _until(
        self, attempt: Callable[[], Awaitable[T | None]], changed: asyncio.Event, timeout: float
    ) -> T:
        loop = asyncio.get_running_loop()
        deadline, timer = loop.time() + timeout, loop.call_later(timeout, changed.set)
        # Once the body is in, the next message can only say that the client has gone.
        gone = asyncio.ensure_future(self._disconnect())
        gone.add_done_callback(lambda _: changed.set())
        try:
            while (found := await attempt()) is None:
                self.service.require_running()
                if gone.done() or loop.time() >= deadline - 0.002:
                    raise _TimeUp
                await changed.wait()
                changed.clear()
            return found
        finally:
            timer.cancel()
            gone.cancel()

    async def _disconnect(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def head(self, query: WaitQuery) -> Head:
        """The revision that the path and the query mean. Read the body first."""
        model = self.model
        revision = query.revision if isinstance(query, AtQuery) else None
        least = query.min_revision if isinstance(query, NewestQuery) else None
        if not (head := await self.wait(lambda: model.reached(revision, least), query.timeout)):
            raise model.too_late(least, query.timeout)
        self.at = head.version, head.revision
        return head

    async def source(self, query: WaitQuery) -> StoredRevision:
        head, catalog = await self.head(query), self.service.catalog
        if (known := catalog.known(head)) is not None:
            return known
        return await self.run(self.service.readers, catalog.open, head)

    async def write(self, query: WaitQuery, work: Callable[[], Committed]) -> dict[str, int]:
        """Commit on a writer's thread, and return the answer."""
        if self.service.expects(self.path["model"]):
            await self.head(query)
        self.at = result = await self.run(self.service.writers, work)
        self.service.metrics.commits.labels(self.path["model"]).inc()
        return result._asdict()


def _query(schema: type[BaseModel], text: bytes) -> BaseModel:
    pairs = parse_qsl(text.decode("latin-1"), True)
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidArgumentError("a query parameter is given twice; give each once")
    return validate(schema, fields, "query")


_usual_query = lru_cache(256)(_query)


class _TimeUp(Exception):
    pass
