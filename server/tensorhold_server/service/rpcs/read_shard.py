"""ReadShard: elements of one shard of a release, from this host's replica or through it from another's."""

import dataclasses
from typing import TYPE_CHECKING

from tensorhold._common.errors import InvalidArgumentError, NotFoundError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_index_message
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.engine import moves, results
from tensorhold_server.service import delivery, reads
from tensorhold_server.service.call import Call, ServerState

if TYPE_CHECKING:
    from tensorhold_server.cluster.member import ClusterMember
    from tensorhold_server.cluster.replica import Replica

_MOST_BYTES = 64 << 20  # so that a server can relay it, however full it is
_RETRY_SECONDS = 0.2


def read_shard(store: ServerState, call: Call, request: pb.ReadShardRequest) -> wire.Stream:
    member = store.member(call)
    for key, replica in member.inventory.complete().items():
        if key.prefix == request.prefix and request.part in key.parts and not key.cut:
            gathered = _gathered(call, replica, request)
            return delivery.deliver(call, [reads.array_head(gathered.specs[0])], [gathered])
    if not request.relay:
        raise NotFoundError("this host does not hold that part")
    spec, buffer = moves.constant(call.references, store.memory.host, _relayed(member, call, request))
    return delivery.deliver(call, [reads.array_head(spec)], [buffer])


def _gathered(call: Call, replica: "Replica", request: pb.ReadShardRequest) -> results.Gathered:
    with replica.in_use():
        held = replica.held_shard(request.part, request.shard)
        call.references.add([held.operand.buffer])
    spec = make_spec(held.shard.spec.dtype, regions.shape_of(held.region), held.shard.spec.layout)
    picked = select(spec.shape, parse_index_message(request.index, spec))
    if make_spec(spec.dtype, picked.shape).nbytes > _MOST_BYTES:
        raise InvalidArgumentError(f"one read of a shard gives at most {_MOST_BYTES} bytes")
    place = regions.relative(held.region, held.bounds)
    ranges, rows = regions.absolute(picked.ranges, place), picked.rows
    if rows is not None:
        ranges, rows = (range(1), *ranges[1:]), rows + place[0].start
    return results.Gathered(held.operand, dataclasses.replace(picked, ranges=ranges, rows=rows), spec.dtype)


def _relayed(member: "ClusterMember", call: Call, request: pb.ReadShardRequest) -> Array:
    """A holder that does not answer is tried again, until it does or etcd gives it up."""
    request.relay = False
    while True:
        try:
            return member.peers.read_shard(member.membership.state, request)
        except UnavailableError:
            call.pause(_RETRY_SECONDS)
            member.membership.refresh()
