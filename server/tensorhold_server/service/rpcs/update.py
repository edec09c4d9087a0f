"""Update: fill, scale, add to or step a tensor in place."""

from tensorhold._common.errors import attempt
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import in_place, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import describe, parse_ref

_ACTIONS = {"add": "add to", "fill": "fill", "scale": "scale"}


def update(store: ServerState, call: Call, request: pb.UpdateRequest) -> bytes:
    ref, op, references = parse_ref(request.tensor), request.WhichOneof("op") or "", call.references
    source = None
    if op in ("add", "arithmetic") and (message := getattr(request, op)).HasField("tensor"):
        source = parse_ref(message.tensor)

    with attempt(_ACTIONS.get(op, "update"), ref.name), writes.lock_to_rewrite(store, call, ref, source) as lock:
        value, operand, live = writes.locked_value(references, lock, ref), None, False
        if source:
            other = writes.locked_value(references, lock, source)
            operand, live = reads.operand_of(references, other, source.diff), other.live
        value = in_place.write(store, call, lock, ref, value, request, operand, live=live)
    return describe(pb.UpdateResponse.TENSOR_FIELD_NUMBER, ref.name, value)
