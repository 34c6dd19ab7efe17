"""Export a Source. The output appears whole or not at all, and never in place of its input."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

import numpy.typing as npt

from ..tensor import (
    AlreadyExistsError,
    DType,
    FailedPreconditionError,
    InvalidArgumentError,
    MismatchError,
    Source,
    VariableInfo,
)
from ..tensor.buffers import Buffer
from ..tensor.memory import as_source
from ..tensor.replacing import frozen_copies, warn_of_unread
from ..tensor.source import Progress
from ._edits import Edited, Edits
from ._formats import WRITTEN
from .output import check_not_input, staging
from .tensorflow.bundle import shard_path
from .tensorflow.model_writer import (
    Layout,
    checkpoint_layout,
    graph_problems,
    key_problems,
    saved_model_layout,
)
from .tensorflow.saved_model import graph_file

Format = Literal["saved_model", "checkpoint", "tar", "safetensors", "hdf5", "npz"]

_SUFFIXES: dict[str, Format] = {
    **{suffix: cast(Format, name) for name in WRITTEN for suffix in WRITTEN[name].suffixes},
    ".tar": "tar",
    ".ckpt": "checkpoint",
}
_PREFIX = re.compile(r"\.ckpt(-\d+)?$")
_NO_SUFFIX = re.compile(r"(\.v?\d.*)?")  # As in ranker-1.5 and ranker.v2.
_KEYED = ("saved_model", "checkpoint", "checkpoint_v1")


@dataclass(frozen=True)
class Export:
    """What `save` wrote, or in a dry run would write.

    `variables` are as the output has them, by their names in the source. `changed` names those
    that were given a value.
    """

    path: Path
    format: Format
    variables: Mapping[str, VariableInfo]
    changed: tuple[str, ...]


def save(
    source: Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    format: Format | None = None,
    set: Mapping[str, Any] | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    roles: str | Iterable[str] = (),
    rename: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    cast: DType | npt.DTypeLike | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Export:
    """Write a Source, or a mapping from names to arrays, in the format that the suffix says.

    `.safetensors`, `.h5` and `.npz` are one file, and `.ckpt` a checkpoint's prefix. No suffix
    gives a folder: a SavedModel if the source has a graph, else a checkpoint. `.tar` packs that
    folder. A file at `out` is replaced; a checkpoint, or a folder that is not empty, never is.

    `set` gives variables new values. `only` and `skip`, which take globs, and `roles` choose
    variables. `rename` maps regular expressions to replacements. `cast` rounds the float
    variables to another float type. One MismatchError lists every edit that cannot be made.
    """
    source, path = as_source(source), Path(out)
    format = _format_for(source, path, format)
    renames = list(_pairs(rename))
    dtype = None if cast is None else DType.of(cast)
    edits = Edits(set or {}, _listed(only), _listed(skip), _listed(roles), renames, dtype)
    edited = _checked(source, edits, format, progress)
    prefix = path.name if format == "checkpoint" and _PREFIX.search(path.name) else None
    _check_target(source, path, format, prefix)
    if not dry_run:
        _write(source, edited, path, format, prefix)
    variables = {origin.name: edited.variables[name] for name, origin in edited.origins.items()}
    changed = tuple(edited.origins[name].name for name in edited if edited.was_set(name))
    return Export(path, format, variables, changed)


def archive(source: Source) -> Iterator[Buffer]:
    """Stream a tar of the model as `save` would write its folder. `open` reads it back."""
    return _tar(source, _checked(source, Edits({}, (), (), (), (), None), "tar", None))


def _listed(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _pairs(given: Mapping[str, str] | Iterable[tuple[str, str]]) -> Iterable[tuple[str, str]]:
    return cast(Mapping[str, str], given).items() if isinstance(given, Mapping) else given


def _format_for(source: Source, path: Path, format: Format | None) -> Format:
    if format not in (None, *get_args(Format)):
        raise InvalidArgumentError(f"unknown format {format!r}; use {', '.join(get_args(Format))}")
    if format == "saved_model" and not graph_file(source):
        raise FailedPreconditionError("the source has no graph, so it cannot become a SavedModel")
    if format:
        return format
    suffix = ".ckpt" if _PREFIX.search(path.name) else path.suffix.lower()
    if path.name.endswith(".weights.h5"):
        suffix = ".weights.h5"  # Keras would expect its own layout there.
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if _NO_SUFFIX.fullmatch(suffix) or path.is_dir():
        return "saved_model" if graph_file(source) else "checkpoint"
    raise InvalidArgumentError(
        f"cannot write {suffix} files; end {path} in one of {', '.join(_SUFFIXES)}, "
        "or give it no suffix for a SavedModel or checkpoint folder"
    )


def _checked(source: Source, edits: Edits, format: Format, progress: Progress | None) -> Edited:
    with_graph = format in ("saved_model", "tar") and bool(graph_file(source))
    # Objects restore by key and not by name, so a renamed checkpoint must be a name-based one.
    keep_keys = (
        format not in WRITTEN and source.format in _KEYED and (with_graph or not edits.renames)
    )
    edited = Edited(source, edits, keep_keys=keep_keys, progress=progress)
    problems = edited.problems
    if format in WRITTEN:
        for name, info in edited.variables.items():
            problem = WRITTEN[format].writer.cannot_hold(info)
            if problem:
                problems.append(
                    (edited.origins[name].name, f"{problem}; skip it, or export to .h5")
                )
    else:
        problems += key_problems(source, edited)
        if with_graph:
            problems += graph_problems(source, edited) + _check_set_is_read(source, edited)
    if problems:
        raise MismatchError.of(problems)
    return edited


def _check_set_is_read(source: Source, edited: Edited) -> list[tuple[str, str]]:
    """Warn of new values that the graph would not read, and return those that it has copies of."""
    given = {origin.name: name for name, origin in edited.origins.items() if edited.was_set(name)}
    unread = source.graph.unread if given and source.graph is not None else ()
    changed = [n for n in given if n in unread and edited.digest(given[n]) != source.digest(n)]
    problems = [(problem.name, problem.message) for problem in frozen_copies(source, changed)]
    if not problems:
        warn_of_unread(source, changed)
    return problems


def _check_target(source: Source, path: Path, format: Format, prefix: str | None) -> None:
    check_not_input(source, path)
    if prefix:
        taken = any(Path(name).exists() for name in (f"{path}.index", shard_path(str(path))))
    elif format in ("saved_model", "checkpoint"):
        taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    else:
        taken = path.exists() and not path.is_file()
    if taken:
        raise AlreadyExistsError(f"{path} already exists; remove it, or write to another path")


def _folder_layout(source: Source, edited: Edited) -> Layout:
    return (saved_model_layout if graph_file(source) else checkpoint_layout)(source, edited)


def _tar(source: Source, edited: Edited) -> Iterator[Buffer]:
    from ._archives import tar_chunks

    return filter(len, tar_chunks(_folder_layout(source, edited)))


def _write(source: Source, edited: Edited, path: Path, format: Format, prefix: str | None) -> None:
    with staging(path) as staged:
        if format in WRITTEN:
            WRITTEN[format].writer.write(edited, staged)
        elif format == "tar":
            _write_file(staged, _tar(source, edited))
        else:
            if format == "saved_model":
                layout = saved_model_layout(source, edited)
            else:
                layout = checkpoint_layout(source, edited, prefix)
            for name, file in layout:
                _write_file((staged.parent if prefix else staged) / name, file.chunks())


def _write_file(path: Path, chunks: Iterable[Buffer]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as out:
        out.writelines(chunks)
