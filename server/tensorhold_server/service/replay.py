"""Running again, at a restart, the requests that the commit log holds in place of their results."""

from collections.abc import Callable

from tensorhold._common.protocol import wire
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.memory import Pool, References
from tensorhold_server.persistence import LoggedOperation
from tensorhold_server.service import in_place, transforms, writes
from tensorhold_server.service.fields import Ref, parse_metadata
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Attributes, Value

_REQUESTS: dict[str, type[in_place.Request | transforms.Transform]] = {
    "UpdateRequest": pb.UpdateRequest,
    "Assign": in_place.Assign,
    "ReshapeRequest": pb.ReshapeRequest,
    "ReorderRequest": pb.ReorderRequest,
}


def redo(
    references: References, lock: WriteLock, operation: LoggedOperation, find_pool: Callable[[str], Pool]
) -> Value:
    """Run a logged request again, and return the value to commit.

    Its `if_version` fields are not checked, since they may refer to values that were never saved.
    """
    request, ref = wire.decode(_REQUESTS[operation.method], operation.request), Ref(operation.name, operation.diff)
    if not isinstance(request, pb.ReshapeRequest | pb.ReorderRequest):
        return in_place.apply(
            references, lock, ref, writes.locked_value(references, lock, ref), request, operation.operand
        )
    pool = find_pool(request.device) if isinstance(request, pb.ReorderRequest) and request.device else None
    if operation.operand is None:
        return transforms.transformed(references, request, pool, lock, writes.locked_value(references, lock, ref))
    spec, buffer = transforms.new_form(references, request, pool, operation.operand)
    return Value(spec, buffer, None, Attributes(parse_metadata(request.into.attributes)))
