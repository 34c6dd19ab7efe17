"""The way to a server: its address, TLS, and the proxy in between if there is one."""

import base64
import ipaddress
import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote, unquote, urlsplit

from ..tensor import InvalidArgumentError
from ._foreign import foreign_error
from ._response import Response

Path = str | os.PathLike[str]

_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Location:
    """An HTTP URL in its parts. `authority` is the host and the port as a Host header has them."""

    scheme: str
    host: str
    port: int
    authority: str
    prefix: str
    credentials: str | None

    @staticmethod
    def parse(url: str) -> "Location | None":
        try:
            parts = urlsplit(url.strip())
            port = parts.port
            credentials, at, authority = parts.netloc.rpartition("@")
            authority = authority.encode("idna").decode()
        except ValueError:
            return None
        if parts.scheme not in _PORTS or not parts.hostname:
            return None
        return Location(
            parts.scheme,
            parts.hostname,
            port or _PORTS[parts.scheme],
            authority,
            prefix=quote(parts.path.rstrip("/"), "/%"),
            credentials=unquote(credentials) if at else None,
        )

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost" or self.host.endswith(".localhost")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.prefix}"


@dataclass(frozen=True)
class Certificates:
    """PEM files: whom to trust, and who we are. The key may be in `cert_file`."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


class Route:
    """Makes connections to one server. It never changes, so threads may share it.

    `proxy` is a URL, "" for none, or None to follow the environment. A request's target starts
    with `prefix`, and it needs `headers`.
    """

    def __init__(self, server: Location, proxy: str | None, certificates: Certificates) -> None:
        self._server, self._proxy = server, _choose_proxy(server, proxy)
        self._tls = _server_tls(server, certificates)
        self._proxy_tls: ssl.SSLContext | None = None
        self._proxy_headers: dict[str, str] = {}
        self.prefix, self.headers = server.prefix, {"host": server.authority}
        if self._proxy is None:
            return
        if self._proxy.scheme == "https":
            # The proxy's certificate may come from the system's authorities, or from the server's.
            self._proxy_tls = _trusting(certificates.ca_file)
            self._proxy_tls.load_default_certs()
        if self._proxy.credentials is not None:
            encoded = base64.b64encode(self._proxy.credentials.encode()).decode()
            self._proxy_headers["proxy-authorization"] = f"Basic {encoded}"
        if self._tls is None:  # With no tunnel, the proxy reads each request.
            self.prefix = str(server)
            self.headers |= self._proxy_headers

    def __str__(self) -> str:
        if self._proxy is None:
            return str(self._server)
        return f"{self._server} through the proxy {self._proxy}"

    def connect(self, timeout: float) -> socket.socket:
        first = self._proxy or self._server
        connection = socket.create_connection((first.host, first.port), timeout)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._proxy_tls is not None:
                connection = self._proxy_tls.wrap_socket(connection, server_hostname=first.host)
            if self._tls is None:
                return connection
            if self._proxy is not None:
                self._open_tunnel(connection)
            if self._proxy_tls is None:
                return self._tls.wrap_socket(connection, server_hostname=self._server.host)
            # The standard library cannot put TLS inside TLS.
            from urllib3.util.ssltransport import SSLTransport

            return cast(Any, SSLTransport(connection, self._tls, self._server.host))
        except BaseException:
            connection.close()
            raise

    def _open_tunnel(self, connection: socket.socket) -> None:
        host = self._server.authority.removesuffix(f":{self._server.port}")
        target = f"{host}:{self._server.port}"
        fields = header_lines({"host": target} | self._proxy_headers)
        connection.sendall(encode_head(f"CONNECT {target}", fields))
        response = Response(connection)
        if response.status in (502, 503, 504):
            raise ConnectionError(f"the proxy answered HTTP {response.status}")
        if response.status // 100 != 2:
            raise foreign_error(str(self), response.status, response.headers, b"")


def header_lines(headers: Mapping[str, str]) -> str:
    """`headers` must be free of line breaks."""
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])


def encode_head(line: str, fields: str) -> bytes:
    return f"{line} HTTP/1.1\r\n{fields}\r\n".encode("ascii")


def _trusting(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InvalidArgumentError(f"expected PEM certificates in {ca_file}: {error}") from None


def _server_tls(server: Location, certificates: Certificates) -> ssl.SSLContext | None:
    cert_file, key_file = certificates.cert_file, certificates.key_file
    if key_file is not None and cert_file is None:
        raise InvalidArgumentError("found a key_file but no cert_file; give both")
    if server.scheme != "https":
        if cert_file is not None:
            raise InvalidArgumentError(f"a client certificate needs an https URL, found {server}")
        return None
    context = _trusting(certificates.ca_file)
    try:
        if cert_file is not None:
            context.load_cert_chain(cert_file, key_file, password="")  # Or OpenSSL would prompt.
    except OSError as error:
        raise InvalidArgumentError(
            f"expected a PEM certificate in {cert_file}, and its key with no password in "
            f"{key_file or 'the same file'}: {error}"
        ) from None
    return context


def _choose_proxy(server: Location, given: str | None) -> Location | None:
    url = _proxy_from_environment(server) if given is None else given
    if not url:
        return None
    proxy = Location.parse(url if "://" in url else f"http://{url}")
    if given is None and server.is_loopback and (proxy is None or not proxy.is_loopback):
        return None  # Another machine's loopback is not ours.
    if proxy is None:
        origin = "the proxy variables" if given is None else "`proxy`"
        raise InvalidArgumentError(  # The URL may hold a password, so it is not shown.
            f"expected a URL such as http://proxy:3128 in {origin}; SOCKS is not supported. "
            f"To go without a proxy, add {server.host} to NO_PROXY, or pass proxy=''"
        )
    return proxy


def _proxy_from_environment(server: Location) -> str | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    import urllib.request  # It is slow to import.

    proxies = urllib.request.getproxies()
    if urllib.request.proxy_bypass(server.authority) or _is_in(server.host, proxies.get("no", "")):
        return None
    return proxies.get(server.scheme, proxies.get("all"))


def _is_in(host: str, networks: str) -> bool:
    """Whether a range in NO_PROXY, such as 10.0.0.0/8, has the host. urllib knows only names."""
    for network in networks.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), strict=False):
                return True
    return False
