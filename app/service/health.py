"""What operators ask of a server."""

from importlib.metadata import version

from ...storage.records import Address
from ...tensor import UnavailableError, VarhouseError
from .call import Call, needs


async def require_ready(call: Call) -> None:
    """Raise unless the server should get traffic. Anyone may ask, so the reasons stay vague."""
    service = call.service
    service.require_running()
    if not service.watcher.is_ready():
        raise UnavailableError("a model is still importing, or failed to; see /v1/models")
    try:
        await call.look_up(service.backend.find, Address("any"))
    except VarhouseError:
        raise UnavailableError("the catalog cannot be reached") from None


@needs("read")
async def metrics(call: Call) -> bytes:
    """In Prometheus's text format."""
    return await call.read(call.service.metrics.render)


@needs("predict", is_for_all_scopes=True)
async def server_version(call: Call) -> str:
    return version("varhouse")
