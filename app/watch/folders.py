"""What a PATH to serve means, and whether its files have changed."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.names import check_name
from ...tensor import InvalidArgumentError, NotFoundError
from ...tensor.buffers import Hasher

_NUMBER = re.compile(r"[0-9]{1,18}")
_PARTS = ("variables", "assets", "assets.extra")
_MODEL_FILES = re.compile(r"saved_model\.pb(txt)?|checkpoint|variables(\..*)?")


@dataclass(frozen=True)
class Policy:
    """Which of a folder's versions serve: the `latest` few (None for all), of `only` those."""

    latest: int | None = 1
    only: frozenset[int] | None = None


@dataclass(frozen=True)
class Watched:
    """A model to serve: one at `path` or, if that `is_base`, the numbered ones inside it."""

    name: str
    path: Path
    is_base: bool
    policy: Policy = Policy()
    labels: Mapping[str, int] = field(default_factory=dict[str, int])

    @staticmethod
    def parse(text: str) -> "Watched":
        """Read `[NAME=]PATH`."""
        name, separator, rest = text.partition("=")
        is_named = bool(separator) and "/" not in name and not Path(text).exists()
        path = Path(os.path.abspath(os.path.expanduser(rest if is_named else text)))
        if not path.exists() and not Path(f"{path}.index").exists():
            raise NotFoundError(f"{path} does not exist; give a model, or a folder of versions")
        if not is_named:
            found = next(place for place in (path, *path.parents) if not _is_part(place.name))
            name = found.name if found.is_dir() else found.name.partition(".")[0]
        try:
            check_name("model", name)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}. Name it yourself with NAME={path}") from None
        is_base = path.is_dir() and (bool(numbered(path)) or not any(path.iterdir()))
        return Watched(name, path, is_base)

    def candidates(self) -> dict[int | None, Path]:
        """Its models by version, highest first. None is for a path that has no number."""
        if not self.is_base:
            number = int(self.path.name) if _NUMBER.fullmatch(self.path.name) else None
            return {number: self.path}
        found, only = numbered(self.path), self.policy.only
        return {v: found[v] for v in sorted(found, reverse=True) if only is None or v in only}


def by_name(models: Iterable[Watched]) -> dict[str, Watched]:
    found: dict[str, Watched] = {}
    for model in models:
        if found.setdefault(model.name, model) is not model:
            raise InvalidArgumentError(
                f"{found[model.name].path} and {model.path} would both be model {model.name!r}; "
                "name them with NAME=PATH"
            )
    return found


def _is_part(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name) or _MODEL_FILES.fullmatch(name))


def numbered(base: Path) -> dict[int, Path]:
    paths = sorted(base.iterdir()) if base.is_dir() else []
    return {int(p.name): p for p in paths if _NUMBER.fullmatch(p.name) and p.is_dir()}


def lacks_graph(folder: Path) -> bool:
    """Whether it is a SavedModel whose graph has yet to arrive. It would open as a checkpoint."""
    return (folder / "variables").is_dir() and not any(folder.glob("saved_model.pb*"))


def stamp(path: Path, store: Path) -> str:
    """A value that changes when any file that may be part of the model at `path` does."""
    if path.is_dir() and path.name not in _PARTS:
        root, files = path, list(_walk(path, store, 8))
    else:
        root = path.parent.parent if path.parent.name in _PARTS else path.parent
        files = list(_walk(root, store, 0))
        files += [file for part in _PARTS for file in _walk(root / part, store, 8)]
    hasher = Hasher().update(os.fsencode(path.relative_to(root)))
    for file in sorted(files):
        status = file.stat()
        mark = (str(file.relative_to(root)), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        hasher.update(ascii(mark).encode())
    return hasher.hexdigest()


def _walk(folder: Path, store: Path, depth: int) -> Iterator[Path]:
    if not folder.is_dir() or folder == store:
        return
    for path in folder.iterdir():
        if path.is_file():
            yield path
        elif depth and not path.name.startswith("."):
            yield from _walk(path, store, depth - 1)
