"""Receive a request's body within the limits, holding no more of it than has arrived."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from ...tensor import DeadlineExceededError, InvalidArgumentError
from ...tensor.buffers import Buffer, aligned_empty
from ...wire.binary import CHUNK, HEADER_LENGTH, decode_framed, split_frame
from ...wire.json import loads
from ...wire.schemas import Schema, validate
from ..service.limits import SizeLimit
from ._request import Request


async def chunks(request: Request, limit: SizeLimit) -> AsyncIterator[bytes]:
    """The body as it arrives, unpacked if it is gzip."""
    limits = request.call.service.limits
    limits.check_size(int(request.headers.get("content-length", 0)), "the body", limit)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise InvalidArgumentError(f"cannot read Content-Encoding {encoding!r}; use gzip or none")
    unpacker = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
    size, has_more = 0, True
    while has_more:
        data, has_more = await _receive(request)
        while data:
            if unpacker is None:
                chunk, data = data, b""
            else:
                try:
                    chunk = unpacker.decompress(data, CHUNK)
                except zlib.error as error:
                    raise InvalidArgumentError(f"the body is not {encoding}: {error}") from None
                data = unpacker.unconsumed_tail
            size += len(chunk)
            limits.check_size(size, "the body", limit)
            yield chunk
            if data:
                await asyncio.sleep(0)
    if unpacker is not None and (not unpacker.eof or unpacker.unused_data):
        raise InvalidArgumentError(f"the body is not one whole {encoding} stream; send it again")


async def _receive(request: Request) -> tuple[bytes, bool]:
    """The next bytes, and whether more follow."""
    patience = request.call.service.settings.idle_seconds
    try:
        async with asyncio.timeout(patience):
            message = await request.receive()
    except TimeoutError:
        raise DeadlineExceededError(
            f"the body stalled for {patience:g} s, the limit (idle_seconds)"
        ) from None
    if message["type"] != "http.request":
        raise InvalidArgumentError("the connection closed before the body was whole")
    return message.get("body", b""), message.get("more_body", False)


async def whole(request: Request, limit: SizeLimit = "max_body_bytes") -> Buffer:
    call, declared = request.call, int(request.headers.get("content-length", 0))
    if declared <= CHUNK or "content-encoding" in request.headers:
        data = bytearray()
        async for chunk in chunks(request, limit):
            call.hold(len(chunk))
            data += chunk
        return data
    call.service.limits.check_size(declared, "the body", limit)
    call.hold(declared)
    # Straight into one aligned buffer: joining the chunks would double the time and the memory.
    buffer, filled = aligned_empty((declared,), np.dtype(np.uint8)).data, 0
    async for chunk in chunks(request, limit):
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return buffer[:filled]


async def frame(request: Request) -> tuple[bytes, memoryview]:
    """The body's JSON, and the bytes of any tensors that follow it."""
    header_length = request.headers.get(HEADER_LENGTH)
    if header_length is None:
        return bytes(await whole(request, "max_json_bytes")), memoryview(b"")
    header, rest = split_frame(await whole(request), header_length)
    request.call.service.limits.check_size(len(header), "the JSON header", "max_json_bytes")
    return header, rest


async def parse(request: Request, text: bytes, schema: type[Schema]) -> Schema:
    call = request.call
    content: Any = await call.sized(len(text), loads, text, call.service.settings.max_json_depth)
    return validate(schema, content, "body")


async def json(request: Request, schema: type[Schema]) -> Schema:
    return await parse(request, bytes(await whole(request, "max_json_bytes")), schema)


async def message(request: Request, schema: type[Schema]) -> Schema:
    """The body, which is JSON, or a JSON header with the tensors that follow it put in place."""
    header, rest = await frame(request)
    max_depth = request.call.service.settings.max_json_depth

    def decode() -> Schema:
        return validate(schema, decode_framed(header, rest, max_depth), "body")

    return await request.call.sized(len(header) + len(rest) // 64, decode)
