"""Running again, at a restart, the requests that the commit log holds in place of their results."""

from tensorhold._common.protocol import wire
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.memory import Pins
from tensorhold_server.persistence import Operation
from tensorhold_server.service import operations, updates, writes
from tensorhold_server.service.fields import Ref, parse_metadata
from tensorhold_server.store.registry import Claim
from tensorhold_server.store.value import Attributes, Value

_REQUESTS: dict[str, type[updates.Request | operations.Transform]] = {
    "UpdateRequest": pb.UpdateRequest,
    "Assign": updates.Assign,
    "ReshapeRequest": pb.ReshapeRequest,
    "ReorderRequest": pb.ReorderRequest,
}


def redo(pins: Pins, claim: Claim, operation: Operation, find_pool: operations.FindPool) -> Value:
    """The versions that the request requires are not checked again: they may be of values that were never saved."""
    request, ref = wire.decode(_REQUESTS[operation.method], operation.request), Ref(operation.name, operation.diff)
    if not isinstance(request, pb.ReshapeRequest | pb.ReorderRequest):
        return updates.apply(pins, claim, ref, writes.claimed(pins, claim, ref), request, operation.operand)
    if operation.operand is None:
        return operations.transformed(pins, request, find_pool, claim, writes.claimed(pins, claim, ref))
    spec, buffer = operations.new_form(pins, request, find_pool, operation.operand)
    return Value(spec, buffer, None, Attributes(parse_metadata(request.into.attributes)))
