"""Follow and Unfollow: which prefixes this server fetches."""

from tensorhold._common.errors import attempt
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def follow(store: ServerState, call: Call, request: pb.FollowRequest) -> bytes:
    with attempt("follow", request.prefix):
        store.member(call).follow(call, request)
    return b""


def unfollow(store: ServerState, call: Call, request: pb.UnfollowRequest) -> bytes:
    with attempt("unfollow", request.prefix):
        store.member(call).unfollow(call, request.prefix, lambda into: not call.token or call.token.covers(into))
    return b""
