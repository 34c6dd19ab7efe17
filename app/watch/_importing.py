"""Store one watched folder as a version, without ever replacing one that has served."""

import logging
import threading
from pathlib import Path

from ... import loader
from ...loader.progress import progress_bar
from ...storage.backend import Backend
from ...storage.records import Address, Arrival
from ...tensor import (
    AlreadyExistsError,
    FailedPreconditionError,
    Source,
    UnavailableError,
    VarhouseError,
)
from .folders import lacks_graph

_log = logging.getLogger("varhouse")


def import_folder(
    backend: Backend, address: Address, path: Path, stamp: str, closing: threading.Event
) -> int:
    """The version that holds the files at `path`. If it is new, its state is LOADING."""
    origins = backend.origins(address.model)
    version = address.version
    if version is None:
        version = max(origins, key=lambda number: origins[number].born, default=None)
    origin = None if version is None else origins.get(version)
    if version is not None and origin is not None and origin.stamp == stamp:
        return version

    never_served = origin is not None and origin.state == "LOADING"
    try:
        if lacks_graph(path):
            raise FailedPreconditionError(f"{path} has variables/ but no saved_model.pb yet")
        with loader.open(path, mmap=False) as source:
            try:
                return _store(backend, address, source, stamp, closing)
            except AlreadyExistsError:
                if not never_served:
                    raise
                backend.delete(address).result()
                return _store(backend, address, source, stamp, closing)
    except (VarhouseError, OSError) as error:
        if address.version is None or origin is None or never_served:
            raise
        _log.error(
            "%s has changed since it became version %d of model %r, which is kept as it is; "
            "give new files a new version number%s",
            path,
            address.version,
            address.model,
            "" if isinstance(error, AlreadyExistsError) else f" ({error})",
        )
        return address.version


def _store(
    backend: Backend, address: Address, source: Source, stamp: str, closing: threading.Event
) -> int:
    with progress_bar(f"Importing {address.model}", source.variables.nbytes) as advance:

        def progress(done: int) -> None:
            if closing.is_set():
                raise UnavailableError("the server is stopping")
            advance(done)

        arrival = Arrival("LOADING", stamp=stamp)
        return backend.import_version(address, source, arrival, progress).version
