"""Reshape: another shape for the same elements, or with `resize`, for more or fewer."""

from tensorhold._common.errors import attempt
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import fields, transforms
from tensorhold_server.service.call import Call, ServerState


def reshape(store: ServerState, call: Call, request: pb.ReshapeRequest) -> bytes:
    with attempt("resize" if request.resize else "reshape", request.tensor.name):
        name, value = transforms.transform(store, call, request)
    return fields.describe(pb.ReshapeResponse.TENSOR_FIELD_NUMBER, name, value)
