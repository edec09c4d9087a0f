"""Making a part out of tensors that this server has: their digests, and their deltas from the last release."""

from collections.abc import Mapping
from typing import TypeAlias

from xxhash import xxh3_128, xxh3_128_digest

from tensorhold._common.protocol.manifests import shard_message
from tensorhold._common.system import parallel
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster import deltas
from tensorhold_server.cluster.assembly import Bases, contents_of, hold
from tensorhold_server.cluster.replica import HeldShard, HeldTensor, Replica, ReplicaKey
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Buffer
from tensorhold_server.store.value import Value

ShardRegions: TypeAlias = Mapping[str, tuple[Spec, Region]]
"""For each value that is a shard: the whole tensor's spec, and its region of that."""


def make_part(
    memory: Allocator, prefix: str, values: Mapping[str, Value], places: ShardRegions, bases: Bases
) -> Replica:
    """It shares the values' memory, which the caller has referenced. The same tensors always give the same id."""
    replica = Replica(memory, ReplicaKey(prefix, ()))
    try:
        _fill(replica, values, places, bases)
    except BaseException:
        replica.withdraw()
        raise
    return replica


def _fill(replica: Replica, values: Mapping[str, Value], places: ShardRegions, bases: Bases) -> None:
    prefix, shards, held = replica.key.prefix, list[PlacedShard](), list[HeldShard]()
    firsts: dict[tuple[Buffer, Spec, Region], HeldShard] = {}
    for position, (name, value) in enumerate(values.items()):
        spec, region = places.get(name) or (value.spec, regions.whole(value.spec.shape))
        shards.append(
            PlacedShard(0, position, name[len(prefix) :], spec, region, b"", value.attributes.metadata, position)
        )
        if (tie := (value.data, spec, region)) not in firsts:
            firsts[tie] = hold(replica, shards[-1], Operand(value.spec, _kept(replica, value)), region)
        held.append(firsts[tie])

    untied = list(firsts.values())
    parallel.run_by_size(lambda at: _digest(replica, untied[at], bases), [each.operand.spec.nbytes for each in untied])

    for position, each in enumerate(held):
        shard = shards[position] = shards[position]._replace(digest=each.digest, first=each.shard.position)
        each.shard, contents = shards[shard.first], contents_of([shard])
        replica.tensors[shard.name] = HeldTensor(
            each.operand, each.bounds, shard.metadata, contents, {shard.region: each}
        )
    manifest = pb.PartManifest(prefix=prefix, shards=map(shard_message, shards)).SerializeToString(deterministic=True)
    replica.add_manifest(part := xxh3_128_digest(manifest), manifest, len(shards))
    replica.key, replica.shards[part] = ReplicaKey(prefix, (part,)), list(held)


def _kept(replica: Replica, value: Value) -> Buffer:
    if value.live:  # it may change at any moment
        buffer = moves.clone(replica.references, value.data)
    else:
        replica.memory.admit([buffer := value.data])
        replica.references.add([buffer])
    replica.keep([buffer])
    return buffer


def _digest(replica: Replica, held: HeldShard, bases: Bases) -> None:
    """One pass, so that each chunk is compared while hashing has left it in the cache."""
    base, box = bases.shard(held), held.box
    if base and base.operand == held.operand:
        return held.finish(base.digest)  # the base references that buffer, so it has not been written
    digest, unit = xxh3_128(), deltas.unit_of(box.dtype)
    for index in range(len(box.chunks)):
        digest.update((chunk := box.read(index)).data)
        if base and unit and (delta := deltas.between(base.box.read(index).view(unit), chunk.view(unit))):
            replica.keep_delta(held, index, delta)
    held.base = base.shard.digest if base else b""
    return held.finish(digest.digest())
