"""HTTP/1.1 over kept-alive sockets, parsed by httptools.

urllib3 and http.client would each take longer over a small read than the server does.
"""

import os
import select
import socket
import ssl
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httptools

from ..tensor.buffers import Buffer

_IDLE_CONNECTIONS = 64
_RECEIVE = 1 << 16
_MAX_HEAD = 1 << 20


class Response:
    """Its head has arrived. Reading raises ConnectionError if the body is cut short."""

    def __init__(self, connection: socket.socket) -> None:
        self.status, self.headers = 0, dict[str, str]()
        self.reusable = self._ended = False
        self._connection, self._parsed = connection, bytearray()
        self._parser: Any = httptools.HttpResponseParser(self)
        received = 0
        while not self.status:
            received += self._parse_more()
            if received > _MAX_HEAD:
                raise ConnectionError("the answer's head does not end")
        length = self.headers.get("content-length")
        # A body of known length goes past the parser, straight to where it is wanted.
        self._unreceived = None if length is None else int(length) - len(self._parsed)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.reusable = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._parsed += data

    def on_message_complete(self) -> None:
        self._ended = bool(self.status)

    @property
    def is_read(self) -> bool:
        return not self._parsed and (self._ended or self._unreceived == 0)

    def readinto(self, buffer: memoryview) -> int:
        """Fill `buffer`, unless the body ends first."""
        filled = 0
        while filled < len(buffer) and not self.is_read:
            if self._parsed:
                count = min(len(self._parsed), len(buffer) - filled)
                buffer[filled : filled + count] = self._parsed[:count]
                del self._parsed[:count]
            elif self._unreceived is None:
                self._parse_more()
                continue
            else:
                count = self._connection.recv_into(buffer[filled : filled + self._unreceived])
                if not count:
                    raise ConnectionError("the connection closed before the answer was whole")
                self._unreceived -= count
            filled += count
        return filled

    def chunks(self) -> Generator[memoryview]:
        while not self.is_read:
            size = min(int(self.headers.get("content-length", _RECEIVE)), 16 * _RECEIVE)
            buffer = memoryview(bytearray(size))
            yield buffer[: self.readinto(buffer)]

    def _parse_more(self) -> int:
        if not (data := self._connection.recv(_RECEIVE)):
            if not self.status or "transfer-encoding" in self.headers:
                raise ConnectionError("the connection closed before the answer was whole")
            self._ended = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionError(f"the answer is not HTTP ({error})") from None
        return len(data)


class NotSentError(OSError):
    """No connection could be made, so the request had no effect. `__cause__` says why."""


class Connections:
    """Those to one server. Threads may share them, and a forked process makes its own."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float) -> None:
        self._address, self._tls, self._timeout = (host, port), tls, timeout
        self._idle: list[tuple[int, socket.socket]] = []

    @contextmanager
    def request(
        self, line: str, headers: Mapping[str, str], body: Iterable[Buffer], wait: float
    ) -> Generator[Response]:
        """`headers` must be free of line breaks. The server may be silent `wait` seconds longer."""
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        pending = bytearray(f"{line} HTTP/1.1\r\n{fields}\r\n", "ascii")
        connection, keep = self._take(), False
        try:
            connection.settimeout(self._timeout + wait)
            with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may have come.
                for chunk in body:
                    if len(pending) + len(chunk) <= _RECEIVE:
                        pending += chunk
                    else:
                        connection.sendall(pending)
                        connection.sendall(chunk)
                        pending.clear()
                connection.sendall(pending)
            yield (response := Response(connection))
            keep = response.is_read and response.reusable and len(self._idle) < _IDLE_CONNECTIONS
        finally:
            self._idle.append((os.getpid(), connection)) if keep else connection.close()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _take(self) -> socket.socket:
        with suppress(IndexError):
            while True:
                owner, connection = self._idle.pop()
                poll = select.poll()
                poll.register(connection, select.POLLIN)
                # An idle connection with something to read has been closed by the server.
                if owner == os.getpid() and not poll.poll(0):
                    return connection
                connection.close()
        try:
            connection = socket.create_connection(self._address, self._timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                return self._tls.wrap_socket(connection, server_hostname=self._address[0])
        except OSError as error:
            raise NotSentError from error
        return connection
