"""Reorder: another layout, dtype or device."""

from tensorhold._common.errors import attempt
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import fields, transforms
from tensorhold_server.service.call import Call, ServerState


def reorder(store: ServerState, call: Call, request: pb.ReorderRequest) -> bytes:
    with attempt("reorder", request.tensor.name):
        pool = store.memory.pool(request.device) if request.device else None
        name, value = transforms.transform(store, call, request, pool)
    return fields.describe(pb.ReorderResponse.TENSOR_FIELD_NUMBER, name, value)
