"""Store one watched folder as a version, without ever replacing one that has served."""

import logging
import threading
from typing import NamedTuple

from ... import loader
from ...loader.progress import progress_bar
from ...loader.trees import TreePath
from ...storage.backend import Backend
from ...storage.records import Address, Arrival
from ...tensor import (
    AlreadyExistsError,
    FailedPreconditionError,
    Source,
    UnavailableError,
    VarhouseError,
)
from ._whole import check_files, check_version
from .folders import afresh
from .stamps import stamp

_log = logging.getLogger("varhouse")


class Found(NamedTuple):
    """Files that had `stamp`, to import at `address`. `in_base` if a base path holds them."""

    address: Address
    path: TreePath
    stamp: str
    in_base: bool


def import_folder(backend: Backend, found: Found, closing: threading.Event) -> int:
    """The version that holds these files. If it is new, its state is LOADING."""
    address, path = found.address, afresh(found.path)
    origins = backend.origins(address.model)
    version = address.version
    if version is None:
        version = max(origins, key=lambda number: origins[number].born, default=None)
    origin = None if version is None else origins.get(version)
    if version is not None and origin is not None and origin.stamp == found.stamp:
        return version

    never_served = origin is not None and origin.state == "LOADING"
    try:
        check_files(path)
        with loader.open(path, mmap=False) as source:
            if found.in_base:
                check_version(backend, address, path, source)
            try:
                stored = _store(backend, found, source, closing)
            except AlreadyExistsError:
                if not never_served:
                    raise
                backend.delete(address).result()
                stored = _store(backend, found, source, closing)
        if found.in_base and stamp(path, backend.folder) != found.stamp:
            raise FailedPreconditionError(f"{path} changed while it was being imported")
        return stored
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


def _store(backend: Backend, found: Found, source: Source, closing: threading.Event) -> int:
    address = found.address
    with progress_bar(f"Importing {address.model}", source.variables.nbytes) as advance:

        def progress(done: int) -> None:
            if closing.is_set():
                raise UnavailableError("the server is stopping")
            advance(done)

        is_serving = backend.find(Address(address.model)) is not None
        arrival = Arrival("LOADING", stamp=found.stamp, paced=is_serving)
        return backend.import_version(address, source, arrival, progress).version
