"""A model's URL, as the command takes it."""

import os
import re
from collections.abc import Generator
from contextlib import contextmanager
from urllib.parse import unquote

from ..runtime import ModelInfo
from ..tensor import InvalidArgumentError, Source
from ._client import Client
from ._model import RemoteModel

_URL = re.compile(
    r"(?P<server>https?://[^?#]+?)/v1/models/(?P<name>[^/?#]+)"
    r"(/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/?#]+))?/?"
    r"(\?revision=(?P<revision>[0-9]{1,19}))?"
)
_SERVER = re.compile(
    r"(?P<server>https?://[^/?#]+|https?://[^?#]+(?=/v1/models))(/v1(/models)?)?/?"
)
CaFile = str | os.PathLike[str] | None


@contextmanager
def revision_at(
    url: str, token: str | None, ca_file: CaFile
) -> Generator[tuple[RemoteModel, int | None]]:
    match = _URL.fullmatch(url.strip())
    if match is None:
        raise InvalidArgumentError(
            "expected a model's URL, such as http://127.0.0.1:8501/v1/models/NAME, maybe followed "
            f"by /versions/V or /labels/L and by ?revision=N; found {url!r}"
        )
    version = int(match["version"]) if match["version"] else None
    revision = int(match["revision"]) if match["revision"] else None
    label = unquote(match["label"]) if match["label"] else None
    with _client(match["server"], token, ca_file) as client:
        yield client.model(unquote(match["name"]), version=version, label=label), revision


def models_at(url: str, token: str | None, ca_file: CaFile) -> list[ModelInfo] | None:
    """The models of the server at `url`, or None if that is more than a server's address."""
    match = _SERVER.fullmatch(url.strip())
    if match is None:
        return None
    with _client(match["server"], token, ca_file) as client:
        return client.models()


def _client(server: str, token: str | None, ca_file: CaFile) -> Client:
    """With what the environment says of certificates and headers, as no flag should hold them."""
    headers: dict[str, str] = {}
    for line in os.environ.get("VARHOUSE_HEADERS", "").strip().splitlines():
        name, colon, value = line.partition(":")
        if not colon:
            raise InvalidArgumentError("expected `Name: value` on each line of VARHOUSE_HEADERS")
        headers[name.strip()] = value
    cert_file = key_file = None
    if server.startswith("https:"):
        cert_file = os.environ.get("VARHOUSE_CERT_FILE") or None
        key_file = os.environ.get("VARHOUSE_KEY_FILE") or None
    return Client(
        server, token, ca_file=ca_file, cert_file=cert_file, key_file=key_file, headers=headers
    )


@contextmanager
def open_url(url: str, token: str | None = None, ca_file: CaFile = None) -> Generator[Source]:
    with revision_at(url, token, ca_file) as (model, revision), model.snapshot(revision) as source:
        yield source


@contextmanager
def model_at(url: str, token: str | None = None, ca_file: CaFile = None) -> Generator[RemoteModel]:
    with revision_at(url, token, ca_file) as (model, revision):
        if revision is not None:
            raise InvalidArgumentError("this acts on the newest revision; leave out ?revision=")
        yield model
