"""FetchManifest and FetchShards, by which one server copies a part from another."""

from tensorhold._common.errors import NotFoundError
from tensorhold._common.protocol import wire
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service.call import Call, ServerState

_RAW = pb.FetchShardsResponse(raw=True).SerializeToString()


def fetch_manifest(store: ServerState, call: Call, request: pb.FetchManifestRequest) -> wire.Stream:
    if (manifest := store.member(call).inventory.by_id(request.replica).manifests.get(request.part)) is None:
        raise NotFoundError("this host does not hold that part")
    return wire.stream([b""], [manifest], len(manifest))


def fetch_shards(store: ServerState, call: Call, request: pb.FetchShardsRequest) -> wire.Stream:
    for response, chunk in store.member(call).send(request):
        head = response.SerializeToString()
        if chunk is None:
            yield head
        elif call.carries_raw and len(chunk) > wire.RAW_ABOVE:
            call.send_raw(head + _RAW, [[chunk.data]])
        else:
            yield wire.with_data([chunk.data], len(chunk), head)
    return b""
