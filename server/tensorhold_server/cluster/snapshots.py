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
from tensorhold_server.cluster.assembly import Bases, contents_of
from tensorhold_server.cluster.chunks import ChunkedBox
from tensorhold_server.cluster.replica import HeldShard, HeldTensor, Replica
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator
from tensorhold_server.store.value import Value

Places: TypeAlias = Mapping[str, tuple[Spec, Region]]
"""For each value that is a shard: the whole tensor's spec, and its region of that."""


def make_part(memory: Allocator, prefix: str, values: Mapping[str, Value], places: Places, bases: Bases) -> Replica:
    """It shares the values' memory, which the caller has referenced. The same tensors always give the same id."""
    replica = Replica(memory, prefix)
    try:
        _fill(replica, values, places, bases)
    except BaseException:
        replica.withdraw()
        raise
    return replica


def _fill(replica: Replica, values: Mapping[str, Value], places: Places, bases: Bases) -> None:
    shards: list[PlacedShard] = []
    firsts: dict[object, HeldShard] = {}
    held: list[HeldShard] = []
    for position, (full_name, value) in enumerate(values.items()):
        name = full_name.removeprefix(replica.key.prefix)
        spec, region = places.get(full_name) or (value.spec, regions.whole(value.spec.shape))
        shard = PlacedShard(0, position, name, spec, region, b"", value.attributes.metadata, position)
        if (tie := (value.data, spec, region)) not in firsts:
            firsts[tie] = _hold(replica, shard, value)
        held.append(firsts[tie])
        shards.append(shard._replace(first=held[-1].shard.position))

    untied = list(firsts.values())
    sizes = [each.tensor.operand.spec.nbytes for each in untied]
    parallel.run_by_size(lambda place: _digest(replica, untied[place], bases), sizes)

    shards = [shard._replace(digest=each.digest) for shard, each in zip(shards, held, strict=True)]
    for shard, each in zip(shards, held, strict=True):
        each.shard = shards[shard.first]
        replica.tensors[shard.name] = each.tensor._replace(metadata=shard.metadata, contents=contents_of([shard]))
    message = pb.PartManifest(prefix=replica.key.prefix, shards=map(shard_message, shards))
    part = xxh3_128_digest(manifest := message.SerializeToString(deterministic=True))
    replica.add_manifest(part, manifest, len(shards))
    replica.key, replica.shards[part], replica.complete = replica.key._replace(parts=(part,)), list(held), True


def _hold(replica: Replica, shard: PlacedShard, value: Value) -> HeldShard:
    if value.live:  # it may change at any moment
        buffer = moves.clone(replica.references, value.data)
    else:
        replica.memory.admit([buffer := value.data])
        replica.references.add([buffer])
    replica.keep([buffer])
    operand = Operand(value.spec, buffer)
    box = ChunkedBox(replica.memory, operand, regions.whole(value.spec.shape))
    return HeldShard(shard, shard.region, HeldTensor(operand, shard.region, shard.metadata, None), box)


def _digest(replica: Replica, held: HeldShard, bases: Bases) -> None:
    """One pass, so that each chunk is compared while hashing has left it in the cache."""
    base, box = bases.shard(held), held.box
    if base and base.tensor.operand == held.tensor.operand and base.tensor.bounds == held.tensor.bounds:
        return held.finish(base.digest)  # the base references that buffer, so it has not been written
    digest, unit = xxh3_128(), deltas.unit_of(box.dtype)
    for index in range(len(box.chunks)):
        digest.update((chunk := box.read(index)).data)
        if base and unit and (delta := deltas.between(base.box.read(index).view(unit), chunk.view(unit))):
            replica.keep_delta(held, index, delta)
    held.base = base.shard.digest if base else b""
    return held.finish(digest.digest())
