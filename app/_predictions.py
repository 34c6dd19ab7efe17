"""What every prediction route does: find the engine, check the caller, and run the signature."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ..predict.door import LoadedSignature, StaleEngineError, Tensors
from ..storage._catalog import Head
from ..tensor import FailedPreconditionError, InvalidArgumentError, NotFoundError
from ..tensor.dtypes import Array
from ..wire.schemas import NewestQuery, WaitQuery
from ._bodies import check_size
from ._call import Call
from ._tensors import json_size


async def servable(call: Call, query: WaitQuery) -> Head:
    """The revision that answers, or TensorFlow Serving's error for there being none."""
    name, version, label = (call.path.get(key) for key in ("model", "version", "label"))
    try:
        head = await call.head(query)
    except NotFoundError as error:
        if label is not None:
            raise InvalidArgumentError(
                f"Unrecognized servable version label: {label}; {error}"
            ) from None
        why = str(error)
    else:
        # A pinned label is there to keep its revision in use, whatever came after.
        if head.state == "AVAILABLE" or (head.pinned and head.state == "END"):
            return head
        version, why = head.version, f"its state is {head.state}"
    wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
    raise NotFoundError(f"Servable not found for request: {wanted}; {why}")


async def predict(
    call: Call,
    query: NewestQuery,
    signature: str | None,
    decode: Callable[[LoadedSignature], Tensors],
) -> tuple[LoadedSignature, Tensors]:
    """Run a signature on what `decode` makes of the body, which has been read."""
    with suppress(StaleEngineError):  # It applied nothing, and the next try gets a new engine.
        return await _predict(call, await servable(call, query), signature, decode)
    return await _predict(call, await servable(call, query), signature, decode)


async def _predict(
    call: Call, head: Head, signature: str | None, decode: Callable[[LoadedSignature], Tensors]
) -> tuple[LoadedSignature, Tensors]:
    predictor = call.service.predictor
    engine = await predictor.engine(head)
    entry = engine.signature(signature)
    if entry.writes:
        call.require("write")
        if head.pinned:
            raise FailedPreconditionError(
                f"signature {entry.name!r} writes variables, but label {call.path['label']!r} "
                f"pins revision {head.revision}; call version {head.version} instead"
            )
    inputs = await call.sized(call.held, decode, entry)
    if entry.writes:
        key = call.idempotency_key
        revision, outputs = await predictor.run_and_commit(engine, entry, inputs, key)
    else:
        revision, outputs = await predictor.run(engine, entry, inputs)
    call.at = head.version, revision
    return entry, outputs


def admit_json(call: Call, outputs: Iterable[Array]) -> int:
    """Check the size of these outputs as JSON against the limits, and return it."""
    size = json_size(value.shape for value in outputs)
    check_size(size, "the answer as JSON", call.settings, "max_json_bytes")
    call.hold(size)
    return size
