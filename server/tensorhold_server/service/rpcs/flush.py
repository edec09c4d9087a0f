"""Flush: wait until every earlier write is on disk."""

from tensorhold._common.errors import FailedPreconditionError
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def flush(store: ServerState, call: Call, request: pb.FlushRequest) -> bytes:
    if store.disk is None:
        raise FailedPreconditionError("cannot flush: this server keeps no data directory (--no-persist)")
    call.will_block()
    return pb.FlushResponse(version=store.disk.flush()).SerializeToString()
