"""Answers: JSON, errors, and bodies sent a chunk at a time."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..tensor import VarhouseError
from ..tensor.buffers import Buffer
from ..wire.binary import CHUNK, JSON, Body, encode_json
from ..wire.errors import error_to_json


def json_response(content: Any, status: int = 200) -> Response:
    return body_response(*encode_json(content), status)


def error_response(error: VarhouseError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return Response(error_to_json(error), error.status, headers, JSON)


def body_response(body: Body, headers: Mapping[str, str], status: int = 200) -> Response:
    if (size := body.size) <= CHUNK:
        return Response(b"".join(body), status, headers)

    async def chunks() -> AsyncIterator[Buffer]:
        for chunk in body:
            yield chunk
            await asyncio.sleep(0)  # A fast reader must not keep the loop to itself.

    return _Stream(chunks(), {**headers, "content-length": str(size)}, status)


def slow_response(chunks: Iterable[Buffer], headers: Mapping[str, str], pool: Executor) -> Response:
    """A body whose chunks take work. A failure midway cuts the connection, as clients notice."""

    async def pulled() -> AsyncIterator[Buffer]:
        source, loop = iter(chunks), asyncio.get_running_loop()
        while (chunk := await loop.run_in_executor(pool, next, source, None)) is not None:
            for piece in Body([chunk]):
                yield piece

    return _Stream(pulled(), headers, 200)


class _Stream(StreamingResponse):
    def __init__(self, chunks: Any, headers: Mapping[str, str], status: int) -> None:
        super().__init__(chunks, status, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn drops what is sent to a client that has gone, so listen for that.
        gone = asyncio.ensure_future(self.listen_for_disconnect(receive))
        try:
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            async for chunk in self.body_iterator:
                if gone.done() or scope["method"] == "HEAD":
                    break
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        finally:
            gone.cancel()
