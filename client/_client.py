"""The connection to one server."""

import os
from typing import Self

from ..runtime import Label, ModelInfo, VersionInfo
from ..runtime.registry import Registry
from ._model import RemoteModel
from ._transport import Transport


class Client:
    """Threads may share one client; async code awaits its futures.

    `timeout` is the most seconds of silence to bear, beyond what a call asks the server to wait.
    A request is tried up to `retries` more times, and never applies a write twice. `ca_file`
    holds the certificates to trust, and `cache_bytes` bounds what futures keep.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8501",
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 60,
        retries: int = 4,
        cache_bytes: int | None = None,
    ) -> None:
        self._transport = Transport(url, token, ca_file, timeout, retries)
        self._registry = Registry(cache_bytes)

    def model(
        self, name: str, *, version: int | None = None, label: str | None = None
    ) -> RemoteModel:
        """A handle on a model. It need not exist until it is used."""
        return RemoteModel(self._transport, self._registry, name, version, label)

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                model["name"],
                [VersionInfo(**version) for version in model["versions"]],
                {name: Label(**label) for name, label in model["labels"].items()},
            )
            for model in self._transport.json("GET", "/v1/models")["models"]
        ]

    def close(self) -> None:
        self._registry.abandon()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
