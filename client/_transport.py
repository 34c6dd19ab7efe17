"""Requests as the client makes them: timeouts, safe retries, and the server's errors as ours."""

import os
import ssl
import time
import uuid
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from itertools import count, islice
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import numpy as np
import orjson

from ..tensor import DeadlineExceededError, InvalidArgumentError, UnavailableError, VarhouseError
from ..tensor.buffers import Buffer, aligned_empty
from ..wire.binary import HEADER_LENGTH, Body, decode_framed, encode_framed, split_frame
from ..wire.errors import error_from_json
from ._http import Connections, NotSentError, Response

_PASSING_STATUSES = (429, 502, 503)
_ALIGNED_FROM = 1 << 19


class Transport:
    def __init__(
        self,
        url: str,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        timeout: float,
        retries: int,
    ) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            host = parts.netloc.encode("idna").decode()
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in host:
                raise ValueError
        except (ValueError, KeyError):
            raise InvalidArgumentError(
                "expected a server's URL, such as http://127.0.0.1:8501"
            ) from None
        self._url, self._retries = url, retries
        self._prefix, self._headers = quote(parts.path.rstrip("/"), "/%"), {"host": host}
        if token:
            if not (token.strip().isascii() and token.strip().isprintable()):
                raise InvalidArgumentError("expected a token of printable ASCII; check it")
            self._headers["authorization"] = f"Bearer {token.strip()}"
        try:
            tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None
        except OSError as error:
            raise InvalidArgumentError(f"expected PEM certificates in {ca_file}: {error}") from None
        self._connections = Connections(parts.hostname, port, tls, timeout)

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Iterable[Buffer] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        wait: float = 0,
    ) -> Generator[Response]:
        """A successful answer, to be read within the block. `wait` is time the server may take.

        A `body` must be repeatable and, unless it is a Body, have its length in `headers`.
        """
        fields = {key: value for key, value in (query or {}).items() if value is not None}
        line = f"{method} {self._prefix}{path}" + (f"?{urlencode(fields)}" if fields else "")
        headers = {**self._headers, **(headers or {})}
        if isinstance(body, Body):
            headers["content-length"] = str(body.size)
        writes = method != "GET" and not path.endswith(":read")
        repeatable = not writes or "idempotency-key" in headers
        for attempt in count():
            may_retry = attempt < self._retries
            try:
                with self._connections.request(line, headers, body or (), wait) as response:
                    if response.status == 200:
                        may_retry = False
                        yield response
                        return
                    text = b"".join(islice(response.chunks(), 64))
            except VarhouseError:
                raise
            except OSError as error:
                is_unsent = isinstance(error, NotSentError)
                cause = (error.__cause__ or error) if is_unsent else error
                is_untrusted = is_unsent and isinstance(cause, ssl.SSLError)
                if not (may_retry and (repeatable or is_unsent)) or is_untrusted:
                    raise self._failure(cause, writes and (attempt > 0 or not is_unsent)) from error
            else:
                if not (may_retry and repeatable and response.status in _PASSING_STATUSES):
                    raise error_from_json(response.status, text)
            time.sleep(min(0.1 * (2**attempt - 1), 2))

    def json(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, **options: Any
    ) -> Any:
        with self.request(method, path, query, **options) as response:
            return orjson.loads(read_body(response))

    def exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        content: Any = None,
        *,
        key: str | None = None,
        wait: float = 0,
    ) -> Any:
        """Send `content`, which may hold arrays, and return the answer, which may too."""
        body, headers = (None, {}) if content is None else encode_framed(content)
        if key is not None:
            headers["idempotency-key"] = key
        with self.request(method, path, query, body, headers, wait=wait) as response:
            if HEADER_LENGTH not in response.headers:
                return orjson.loads(read_body(response))
            return decode_framed(*split_frame(read_body(response), response.headers[HEADER_LENGTH]))

    def close(self) -> None:
        self._connections.close()

    def _failure(self, cause: BaseException, in_doubt: bool) -> Exception:
        doubt = "; a write that was sent may have been applied" if in_doubt else ""
        if isinstance(cause, TimeoutError):
            return DeadlineExceededError(f"{self._url} did not answer in time{doubt}")
        if isinstance(cause, ssl.SSLError):
            return UnavailableError(f"cannot trust {self._url}: {cause}; check the URL and CA file")
        return UnavailableError(f"cannot reach {self._url}: {cause}; is it running?{doubt}")


def new_key() -> str:
    return uuid.uuid4().hex


def read_body(response: Response, size: int | None = None) -> memoryview:
    """All of it or the next `size` bytes, read-only. Large ones are aligned, for frameworks."""
    if size is None:
        if "content-length" not in response.headers:  # A proxy may send it in chunks.
            return memoryview(b"".join(response.chunks()))
        size = int(response.headers["content-length"])
    is_small = size < _ALIGNED_FROM
    data = memoryview(bytearray(size)) if is_small else aligned_empty((size,), np.dtype("u1")).data
    if (filled := response.readinto(data)) < size:
        raise UnavailableError(f"the answer ended after {filled} of {size} bytes; try again")
    return data.toreadonly()
