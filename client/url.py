"""A model's URL, as the command takes it."""

import os
import re
from collections.abc import Generator
from contextlib import contextmanager

from ..tensor import InvalidArgumentError, Source
from ._client import Client
from ._model import RemoteModel

_URL = re.compile(
    r"(?P<server>https?://[^?#]+?)/v1/models/(?P<name>[^/?#]+)"
    r"(/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/?#]+))?/?"
    r"(\?revision=(?P<revision>[0-9]{1,19}))?"
)
CaFile = str | os.PathLike[str] | None


@contextmanager
def revision_at(
    url: str, token: str | None, ca_file: CaFile
) -> Generator[tuple[RemoteModel, int | None]]:
    if not (match := _URL.fullmatch(url.strip())):
        raise InvalidArgumentError(
            "expected a model's URL, such as http://127.0.0.1:8501/v1/models/NAME, maybe followed "
            f"by /versions/V or /labels/L and by ?revision=N; found {url!r}"
        )
    version, revision = (match[key] and int(match[key]) for key in ("version", "revision"))
    with Client(match["server"], token, ca_file=ca_file) as client:
        yield client.model(match["name"], version=version, label=match["label"]), revision  # pyright: ignore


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
