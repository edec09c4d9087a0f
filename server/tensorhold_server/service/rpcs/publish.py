"""Publish and Unpublish: making and withdrawing a prefix's release."""

from tensorhold._common.errors import NotFoundError, attempt
from tensorhold._common.protocol.messages import check_release_prefix
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service import fields
from tensorhold_server.service.call import Call, ServerState


def publish(store: ServerState, call: Call, request: pb.PublishRequest) -> bytes:
    prefix, if_release = request.prefix, request.if_release if request.HasField("if_release") else None
    with attempt("publish", prefix):
        member = store.member(call)
        values = store.registry.snapshot(call.references, prefix=check_release_prefix(prefix))
        if not values:
            raise NotFoundError("no tensor's name starts with it")
        fields.check_batch(len(values))
        number = member.publishing.publish(call, prefix, values, request.replicas, if_release)
    return pb.PublishResponse(number=number).SerializeToString()


def unpublish(store: ServerState, call: Call, request: pb.UnpublishRequest) -> bytes:
    with attempt("unpublish", request.prefix):
        store.member(call).unpublish(request.prefix)
    return b""
