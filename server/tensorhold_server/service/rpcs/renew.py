"""Renew: extend or end the lease on a client's owned tensors."""

from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def renew(store: ServerState, call: Call, request: pb.RenewRequest) -> bytes:
    if request.release:
        store.lifetimes.release(request.owner)
    held = store.lifetimes.renew(request.owner)
    return pb.RenewResponse(held=held, lease_seconds=store.lifetimes.lease_seconds).SerializeToString()
