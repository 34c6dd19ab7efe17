"""Files on a plain web server, which has no listings.

obstore is not used here: it needs HEAD, which a signed URL refuses, and a server that has ranges.
"""

import os
import re
import tempfile
import weakref
from collections.abc import Generator
from contextlib import contextmanager
from typing import IO
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError

from ...tensor import (
    InvalidArgumentError,
    PermissionDeniedError,
    TooLargeError,
    UnavailableError,
    UnimplementedError,
)
from ...tensor.buffers import Buffer
from ._remote import Entry, Listing, RemotePath, changed

_MAX_DOWNLOAD_BYTES = 64 << 30
_TRIES = 3
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_RETRIES = urllib3.Retry(
    total=None,
    connect=2,
    read=1,
    other=0,
    redirect=10,
    status=3,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.2,
    respect_retry_after_header=False,  # It could ask for hours.
    raise_on_status=False,
)


def web_path(url: str, ca_file: str | None) -> RemotePath:
    try:
        site = _Site(url, ca_file)
    except (ValueError, HTTPError):
        raise InvalidArgumentError(
            f"expected a URL such as https://HOST/model.tar, found {url.partition('?')[0]!r}"
        ) from None
    return RemotePath(site, site.given)


class _Site:
    """A `Remote` for the file at one URL, and for those beside it, which get the same query.

    A file that the server will not send in ranges is copied whole to a temporary file.
    """

    can_list = False

    def __init__(self, url: str, ca_file: str | None) -> None:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0:
            raise ValueError
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.given = "/".join(part for part in unquote(parts.path).split("/") if part)
        self._given_path, self._query = parts.path, f"?{parts.query}" if parts.query else ""
        login = parts.username and unquote(f"{parts.username}:{parts.password or ''}")
        self._headers = urllib3.make_headers(basic_auth=login, user_agent="varhouse")
        self._copies: dict[str, IO[bytes]] = {}
        proxy = None if proxy_bypass(parts.hostname) else getproxies().get(parts.scheme)
        self._http = _pool(proxy, ca_file)

    def entry(self, key: str) -> Entry | None:
        with self._get(key, 0, 1) as response:
            if response.status == 200:
                return self._copy(key, response)
            if response.status == 206:
                response.read(2)
                return _entry(response)
            if response.status == 416:
                return Entry(0, None)
            # A bucket that may not be listed, or a signed URL, refuses where a file is absent.
            is_guess = key != self.given
            if response.status in (404, 410) or (is_guess and response.status in (400, 401, 403)):
                return None
            raise self._failed(key, response)

    def listing(self, key: str) -> Listing:
        raise UnimplementedError(f"{self.url} is a web server, whose folders cannot be listed")

    def files_under(self, key: str) -> dict[str, Entry]:
        raise UnimplementedError(f"{self.url} is a web server, whose folders cannot be listed")

    def fetch(self, key: str, entry: Entry, offset: int, size: int) -> Buffer:
        if key in self._copies:
            return os.pread(self._copies[key].fileno(), size, offset)
        for _ in range(_TRIES):
            with self._get(key, offset, size) as response:
                if response.status not in (200, 206, 404, 410, 416):
                    raise self._failed(key, response)
                span = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
                if span is None or int(span[1]) != offset or _entry(response) != entry:
                    raise changed(self, key)
                try:
                    data = response.read(size)
                except ProtocolError:  # The connection broke within the body.
                    continue
                if len(data) == size:
                    return data
        raise UnavailableError(f"cannot read {self.url}/{key}: its answers break off; try again")

    @contextmanager
    def _get(self, key: str, offset: int, size: int) -> Generator[urllib3.BaseHTTPResponse]:
        # A signature covers the path as it was spelt.
        path = self._given_path if key == self.given else f"/{quote(key, errors='replace')}"
        headers = self._headers | {"range": f"bytes={offset}-{offset + size - 1}"}
        try:
            response = self._http.request(
                "GET",
                f"{self.url}{path}{self._query}",
                headers=headers,
                retries=_RETRIES,
                preload_content=False,
                decode_content=False,
            )
            try:
                yield response
            finally:
                response.close()  # Its connection is back in the pool if the body was read.
                response.release_conn()
        except HTTPError as error:
            reason = re.sub(r"\?\S+", "", str(getattr(error, "reason", error)))
            raise UnavailableError(f"cannot read {self.url}/{key}: {reason}") from None

    def _copy(self, key: str, response: urllib3.BaseHTTPResponse) -> Entry:
        copy = tempfile.TemporaryFile()  # noqa: SIM115  It goes with the site.
        weakref.finalize(self, copy.close)
        declared = response.length_remaining or 0
        for data in response.stream(1 << 20, decode_content=False):
            copy.write(data)
            if max(declared, copy.tell()) > _MAX_DOWNLOAD_BYTES:
                raise TooLargeError(
                    f"{self.url}/{key} is not served in ranges, and is past the limit of "
                    f"{_MAX_DOWNLOAD_BYTES:,} bytes for that; download it first"
                )
        copy.flush()
        self._copies[key] = copy
        return Entry(copy.tell(), None)

    def _failed(self, key: str, response: urllib3.BaseHTTPResponse) -> Exception:
        problem = f"cannot read {self.url}/{key}: the server answered {response.status}"
        if response.status in (401, 403):
            return PermissionDeniedError(f"{problem}; give a URL that is public, or signed and new")
        return UnavailableError(problem)


def _pool(proxy: str | None, ca_file: str | None) -> urllib3.PoolManager:
    timeout = urllib3.Timeout(connect=5, read=20)
    if proxy:
        return urllib3.ProxyManager(proxy, timeout=timeout, maxsize=16, ca_certs=ca_file)
    return urllib3.PoolManager(timeout=timeout, maxsize=16, ca_certs=ca_file)


def _entry(response: urllib3.BaseHTTPResponse) -> Entry:
    span = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    if span is None:
        raise UnimplementedError("the server does not tell the file's size; download it first")
    return Entry(int(span[2]), response.headers.get("etag", response.headers.get("last-modified")))
