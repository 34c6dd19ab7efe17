"""Actions that commit a revision. Each is durable before it returns."""

from ...storage.records import Commit, Committed, Revert
from ._waiting import head_of, written
from .access import out_of_scope
from .call import Call, needs


@needs("write")
async def commit(call: Call, request: Commit) -> Committed:
    call.service.limits.check_count(len(request.operations), "operations")
    if request.set_label is not None and not call.grant.reaches_label(request.set_label):
        raise out_of_scope(call.grant, f"found label {request.set_label!r}")
    return await _commit(call, request)


@needs("write")
async def revert(call: Call, request: Revert) -> Committed:
    return await _commit(call, request)


async def _commit(call: Call, request: Commit | Revert) -> Committed:
    service, model = call.service, call.address.model
    if service.expects(model):
        await head_of(call)
    committed = await written(call, service.backend.commit(call.address, request))
    call.answered_at = committed
    service.metrics.count_commit(model)
    return committed
