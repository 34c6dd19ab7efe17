"""The object store that holds a shared store's files."""

import re
from collections.abc import Generator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from obstore.exceptions import BaseError
from obstore.store import from_url

from ...loader.bucket_threads import require_bucket_threads
from ...tensor import InvalidArgumentError, UnavailableError
from .. import _disk
from ..catalog.database import closed

# The endpoint's own scheme decides about TLS. A large file may take long, but silence may not.
_CLIENT: Any = {"allow_http": True, "timeout": "1h", "connect_timeout": "5s", "read_timeout": "30s"}
# The default retries for three minutes. This outlasts a SlowDown, and repeats no timeout.
_RETRIES: Any = {
    "max_retries": 12,
    "retry_timeout": timedelta(seconds=8),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=2)},
}
# `read_timeout` covers all of a request's upload, so parts are as small as S3 allows.
_LEAST_PART, _MOST_PARTS = 5 << 20, 9000


class Objects:
    """Credentials come from the provider's usual variables, or from the URL's query.

    Objects go under the store's id, so that another store's clean-up can never take them.
    """

    def __init__(self, url: str, identity: str) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(query="").geturl().rstrip("/")
        config: Any = dict(parse_qsl(parts.query)) or None
        try:
            self._store: Any = from_url(
                f"{self.url}/{identity}",
                config=config,
                client_options=_CLIENT,
                retry_config=_RETRIES,
            )
        except (BaseError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot use {self.url} as an object store; expected s3://BUCKET[/PREFIX]: "
                + _reason(error)
            ) from None

    def upload(self, name: str, path: Path) -> None:
        with self._errors():
            part = max(_LEAST_PART, path.stat().st_size // _MOST_PARTS)
            self._store.put(name, path, chunk_size=part, max_concurrency=4)

    def download(self, name: str, path: Path) -> bool:
        """Write the object to `path`, if there is one."""
        with self._errors():
            try:
                answer = self._store.get(name)
            except FileNotFoundError:
                return False
            with _disk.create(path) as descriptor:
                offset = 0
                for chunk in answer.stream():
                    _disk.write(descriptor, memoryview(chunk), offset)
                    offset += len(chunk)
        return True

    def sizes(self) -> dict[str, int]:
        with self._errors():
            return {item["path"]: item["size"] for page in self._store.list() for item in page}

    def is_empty(self) -> bool:
        with self._errors():
            return not next(iter(self._store.list(chunk_size=1)), None)

    def remove(self, name: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            self._store.delete(name)

    def close(self) -> None:
        self._store = None  # Its connections close with it.

    @contextmanager
    def _errors(self) -> Generator[None]:
        if self._store is None:
            raise closed()
        require_bucket_threads()
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            raise UnavailableError(
                f"cannot use the object store {self.url}: {_reason(error)}"
            ) from error


def _reason(error: Exception) -> str:
    """The first line, since a debug dump follows, and the service's own code for the error."""
    first, code = str(error).partition("\n")[0], re.search(r"<Code>(\w+)</Code>", str(error))
    return f"{code[1]}: {first}" if code and code[1] not in first else first
