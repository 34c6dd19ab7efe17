"""Find the model that a path means, and open it with the reader for its content."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ..tensor import DataLossError, InvalidArgumentError, NotFoundError, Source, VarhouseError
from . import _safetensors, _tflite
from ._locate import find_graph, find_in_folder, find_shard_index, newest_prefix, read_checkpoint
from ._recognise import PYTORCH, recognise, refuse_foreign
from ._source import Contents, FileSource
from .files import File, Files, is_inside
from .tensorflow import graph_def
from .tensorflow.bundle import Bundle
from .tensorflow.bundle_v1 import read_bundle_v1
from .tensorflow.checkpoint import checkpoint_contents
from .tensorflow.saved_model import saved_model_contents

_STRING_BYTES = 8  # What an empty string takes in an array.
_MAX_ARCHIVES = 3  # One inside the other.
_MAX_STEPS = 32  # Into folders, which may be links to themselves.


def open(
    path: str | os.PathLike[str],
    *,
    mmap: bool = True,
    tags: str | Iterable[str] | None = None,
    max_bytes: int | None = None,
) -> Source:
    """Open a model as a lazy mapping from its variables' names to read-only arrays.

    `path` is any file or folder of the model, or an archive of it. With `mmap`, arrays share the
    file's memory, and truncating the file kills the process; without it they are copies. `tags`
    choose among a SavedModel's meta graphs: by default `serve`, or else the first.

    `max_bytes` limits what an archive unpacks to, and what tensors expand to beyond their files'
    size. By default it is 4 GiB or 100 times that size, whichever is more.
    """
    files = Files(mmap, max_bytes)
    tags = tags.replace(",", " ").split() if isinstance(tags, str) else tags
    try:
        found = _Opener(files, tags).read(Path(path))
        size = sum(info.size * (info.dtype.itemsize or _STRING_BYTES) for info in found.infos)
        files.allow(size, f"the tensors that {path} declares")
    except BaseException as error:
        files.close()
        if isinstance(error, VarhouseError):
            error.args = (files.shown(str(error)),)
        raise
    return FileSource(files, found)


@dataclass
class _Opener:
    files: Files
    tags: Iterable[str] | None

    def read(self, given: Path) -> Contents:
        path = given
        for _ in range(_MAX_STEPS):
            if isinstance(found := self._step(path), Contents):
                return found
            path = found
        raise InvalidArgumentError(f"{given} nests deeper than the limit of {_MAX_STEPS} folders")

    def _step(self, path: Path) -> Contents | Path:
        """The model at `path`, or the path to try next."""
        if graph := find_graph(path):
            return self._saved_model(graph)
        if path.is_dir():
            return find_in_folder(self.files, path)
        if bundle := read_checkpoint(self.files, path):
            return checkpoint_contents(bundle)
        if not path.exists():
            raise NotFoundError(f"{path} does not exist")
        if path.name == "checkpoint" and not recognise(self.files[path]):
            return newest_prefix(self.files, path)
        return find_shard_index(path) or self._file(self.files[path])

    def _saved_model(self, graph: Path) -> Contents:
        if recognise(self.files[graph]) == "graph":  # A frozen graph, misnamed.
            return graph_def.read(self.files[graph])
        prefix = graph.parent / "variables" / "variables"
        bundle = read_checkpoint(self.files, prefix) or Bundle(f"{prefix}.index")
        return saved_model_contents(self.files, graph, bundle, self.tags)

    def _file(self, file: File) -> Contents | Path:
        match recognise(file):
            case "safetensors":
                return _read_safetensors([file])
            case "hdf5":
                return self._hdf5([file.path])
            case "tflite":
                return _tflite.read(file)
            case "table":
                return checkpoint_contents(read_bundle_v1(self.files, [file.path]))
            case "shards":
                return self._shards(file)
            case "saved":
                return self._saved_model(file.path)
            case "graph" if file.path.suffix != ".meta":
                return graph_def.read(file)
            case "zip" | "tar" as kind:
                return self._archive(file, kind)
            case _:
                refuse_foreign(file)
        if file.path.suffix == ".meta":
            raise DataLossError(f"{file.name} holds no values, and its checkpoint is not beside it")
        raise InvalidArgumentError(
            f"{file.name} is damaged or no model: expected a SavedModel, a checkpoint, a frozen "
            "graph, a Keras, TFLite, safetensors, HDF5 or npz file, or a tar or zip of one"
        )

    def _hdf5(self, paths: list[Path]) -> Contents:
        from .keras import reader as keras

        return keras.read(self.files, paths)

    def _archive(self, file: File, kind: str) -> Contents | Path:
        from . import _archives, _npz

        if len(self.files.shown_as) >= _MAX_ARCHIVES:
            raise InvalidArgumentError(f"{file.name} is inside {_MAX_ARCHIVES} archives, the limit")
        if kind == "tar":
            return _archives.unpack_tar(self.files, file)
        archive = _archives.open_zip(file)
        if _npz.is_npz(archive):
            return _npz.read(self.files, file, archive)
        if any(name.partition("/")[2] == "data.pkl" for name in archive.namelist()):
            raise InvalidArgumentError(f"{file.name} {PYTORCH}")
        return _archives.unpack_zip(self.files, file, archive)

    def _shards(self, index: File) -> Contents:
        """The files that a `weight_map` names, for Keras and for safetensors."""
        try:
            listed: dict[str, Any] = index.json()["weight_map"]
            lists = ([names] if isinstance(names, str) else names for names in listed.values())
            names = sorted({name for names in lists for name in cast(list[str], names)})
            if not names or not all(is_inside(name) and os.fsencode(name) for name in names):
                raise ValueError
        except (KeyError, TypeError, AttributeError, ValueError):
            raise InvalidArgumentError(
                f"{index.name} is damaged: its weight_map must name files in its own folder"
            ) from None
        shards = [self.files[index.path.parent / name] for name in names]
        for shard in shards:
            shard.require(0, 1)
            if recognise(shard) not in ("hdf5", "safetensors"):
                refuse_foreign(shard)
                raise InvalidArgumentError(f"{shard.name} is neither HDF5 nor safetensors")
        if recognise(shards[0]) == "hdf5":
            return self._hdf5([shard.path for shard in shards])
        found = _read_safetensors(shards)
        if absent := listed.keys() - found.stored.keys():
            raise DataLossError(f"{index.name} lists {min(absent)!r}, but no shard holds it")
        return found


def _read_safetensors(shards: Iterable[File]) -> Contents:
    found = Contents("safetensors")
    for shard in shards:
        _safetensors.read(shard, found)
    found.infos.sort(key=lambda info: info.name)
    return found
