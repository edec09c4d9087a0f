"""Reorder: another layout, dtype or device."""

from tensorhold._common.errors import attempt
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import transforms
from tensorhold_server.service.call import Call, ServerState


def reorder(store: ServerState, call: Call, request: pb.ReorderRequest) -> pb.ReorderResponse:
    with attempt("reorder", request.tensor.name):
        return pb.ReorderResponse(tensor=transforms.transform(store, call, request))
