"""OpenRelease: describe a release's shards, and have its hosts keep it for as long as the call lasts."""

from tensorhold._common.errors import attempt
from tensorhold._common.protocol import wire
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def open_release(store: ServerState, call: Call, request: pb.OpenReleaseRequest) -> wire.Stream:
    with attempt("open", request.prefix), (member := store.member(call)).opened(call, request.prefix) as release:
        state = member.membership.state
        manifests = [member.peers.manifest(state, part.id) for part in release.parts]
        yield pb.OpenReleaseResponse(
            release=state.describe(release),
            address=member.address,
            tls=bool(store.settings.tls_cert),
            lease_seconds=store.settings.cluster_lease,
        ).SerializeToString()
        while manifests:
            for page in wire.pages(pb.PartManifest.FromString(manifests.pop()).shards, pb.ShardInfo.ByteSize):
                yield pb.OpenReleaseResponse(part=len(manifests), shards=page).SerializeToString()
        yield pb.OpenReleaseResponse(complete=True).SerializeToString()
        member.membership.wait(call, lambda: False)  # it raises once the client has gone
    return b""
