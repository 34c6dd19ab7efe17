"""Receive a request's body within the limits, holding no more of it than has arrived."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

import numpy as np
from starlette.requests import Request

from ..tensor import DeadlineExceededError, InvalidArgumentError, TooLargeError
from ..tensor.buffers import Buffer, aligned_empty
from ..wire.binary import CHUNK
from ._settings import Settings


def check_size(size: int, what: str, settings: Settings, limit_name: str) -> None:
    if size > (limit := getattr(settings, limit_name)):
        remedy = "use the npy or raw format" if limit_name == "max_json_bytes" else "split it up"
        raise TooLargeError(
            f"{what} takes {size} bytes or more, past the limit of {limit} ({limit_name}); {remedy}"
        )


async def chunks(request: Request, settings: Settings, limit_name: str) -> AsyncIterator[bytes]:
    """The body as it arrives, unpacked if it is gzip."""
    check_size(int(request.headers.get("content-length", 0)), "the body", settings, limit_name)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise InvalidArgumentError(f"cannot read Content-Encoding {encoding!r}; use gzip or none")
    unpacker = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    size, more = 0, True
    while more:
        try:
            async with asyncio.timeout(settings.idle_seconds):
                message = await request.receive()
        except TimeoutError:
            raise DeadlineExceededError(
                f"the body stalled for {settings.idle_seconds:g} s, the limit (idle_seconds)"
            ) from None
        if message["type"] != "http.request":
            raise InvalidArgumentError("the connection closed before the body was whole")
        data, more = message.get("body", b""), message.get("more_body", False)
        while data:
            try:
                chunk = unpacker.decompress(data, CHUNK) if unpacker else data
            except zlib.error as error:
                raise InvalidArgumentError(f"the body is not {encoding}: {error}") from None
            size += len(chunk)
            check_size(size, "the body", settings, limit_name)
            yield chunk
            data = unpacker.unconsumed_tail if unpacker else b""
            if data:
                await asyncio.sleep(0)
    if unpacker and (not unpacker.eof or unpacker.unused_data):
        raise InvalidArgumentError(f"the body is not one whole {encoding} stream; send it again")


async def read(
    request: Request, settings: Settings, limit_name: str, hold: Callable[[int], None]
) -> Buffer:
    declared = int(request.headers.get("content-length", 0))
    if declared <= CHUNK or "content-encoding" in request.headers:
        data = bytearray()
        async for chunk in chunks(request, settings, limit_name):
            hold(len(chunk))
            data += chunk
        return data
    check_size(declared, "the body", settings, limit_name)
    hold(declared)
    # Straight into one aligned buffer: joining the chunks would double the time and the memory.
    buffer, filled = aligned_empty((declared,), np.dtype(np.uint8)).data, 0
    async for chunk in chunks(request, settings, limit_name):
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return buffer[:filled]
