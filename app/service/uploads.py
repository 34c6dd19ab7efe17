"""The action that takes a model file as a new version."""

from collections.abc import AsyncIterable, Iterable
from pathlib import Path

from ... import loader
from ...storage.records import Arrival, Committed
from ...tensor import DataLossError, InvalidArgumentError, NotFoundError, Source, VarhouseError
from ...tensor.buffers import Hasher
from ...tensor.memory import as_source
from .call import Call, needs

_BATCH_BYTES = 1 << 20
_BATCH_CHUNKS = 256


@needs("admin")
async def upload(call: Call, chunks: AsyncIterable[bytes]) -> Committed:
    """Import a model file, or a tar or zip of one. No bytes make an empty version."""
    service = call.service
    with service.backend.scratch_folder() as folder:
        path = folder / "upload"
        try:
            digest = await _receive(call, chunks, path)
            with service.uploading(call.address.model):
                committed = await call.job(_import, call, path, digest)
        finally:
            await call.read(path.unlink, missing_ok=True)  # Freeing a large file takes a while.
    call.answered_at = committed
    return committed


async def _receive(call: Call, chunks: AsyncIterable[bytes], path: Path) -> str:
    """Write the file, and return its digest."""
    hasher = Hasher()
    with path.open("wb") as file:

        def keep(batch: Iterable[bytes]) -> None:
            for chunk in batch:
                hasher.update(chunk)
                file.write(chunk)

        pending: list[bytes] = []
        async for chunk in chunks:
            pending.append(chunk)
            if len(pending) >= _BATCH_CHUNKS or sum(map(len, pending)) >= _BATCH_BYTES:
                await call.read(keep, pending)
                pending = []
        keep(pending)
    return hasher.hexdigest()


def _import(call: Call, path: Path, digest: str) -> Committed:
    arrival = Arrival(uploaded=True, idempotency_key=call.idempotency_key, digest=digest)
    try:
        with _open(path, call.service.settings.max_upload_bytes) as source:
            return call.service.backend.import_version(call.address, source, arrival)
    except VarhouseError as error:
        # Damage in what was sent is the sender's to mend, and our paths are not theirs to know.
        is_senders = isinstance(error, DataLossError | NotFoundError)
        kind = InvalidArgumentError if is_senders else type(error)
        message = str(error).replace(str(path), "the upload").replace(f"{path.parent}/", "")
        message = message.replace("open it with a larger max_bytes", "raise max_upload_bytes")
        raise kind(message, error.details) from None


def _open(path: Path, max_bytes: int) -> Source:
    if not path.stat().st_size:
        return as_source({})
    return loader.open(path, mmap=False, max_bytes=max_bytes)
