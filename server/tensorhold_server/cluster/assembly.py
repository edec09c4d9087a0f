"""Laying out a new replica: which tensors it has, which are here already, and which shards must come."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol.manifests import parse_shards
from tensorhold._common.tensor import regions, shards
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.chunks import ChunkedBox
from tensorhold_server.cluster.replica import Contents, HeldShard, HeldTensor, Replica
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pool

_Ties: TypeAlias = tuple[Spec, Region, tuple[tuple[int, int], ...]]
"""Equal for names that share their memory: the spec, the bounds, and the part and first position of each shard."""


class Bases:
    """What this host has of a prefix from earlier releases. The caller keeps those replicas in use, oldest first."""

    def __init__(self, replicas: Iterable[Replica] = ()) -> None:
        self.tensors = {(name, each.bounds): each for replica in replicas for name, each in replica.tensors.items()}

    def shard(self, held: HeldShard) -> HeldShard | None:
        """The earlier value of the same elements."""
        tensor = self.tensors.get((held.shard.name, held.bounds))
        base = tensor.shards.get(held.shard.region) if tensor else None
        return base if base and base.shard.spec == held.shard.spec else None


class _TensorPlan(NamedTuple):
    """One tensor of the replica, before it has memory."""

    spec: Spec
    bounds: Region
    shards: dict[Region, list[PlacedShard]]  # those that reach into the bounds
    contents: Contents
    ties: _Ties


def contents_of(tiling: Sequence[PlacedShard]) -> Contents:
    return tiling[0].spec, frozenset((shard.region, shard.digest) for shard in tiling if regions.size_of(shard.region))


def parse_manifests(manifests: Iterable[bytes]) -> list[list[PlacedShard]]:
    return [parse_shards(part, pb.PartManifest.FromString(each).shards) for part, each in enumerate(manifests)]


def lay_out(replica: Replica, manifests: Mapping[bytes, bytes], pool: Pool, bases: Bases) -> list[list[HeldShard]]:
    """Give the replica its tensors and their memory. Returns the shards that are to come from each part."""
    key = replica.key
    parts = parse_manifests(manifests[part] for part in key.parts)
    for part, placed in zip(key.parts, parts, strict=True):
        replica.add_manifest(part, manifests[part], len(placed))
        replica.shards[part] = [None] * len(placed)
    tilings, cut = shards.by_tensor(parts), pb.Cut.FromString(key.cut)
    if cut.rules and not any(_rule_for(name, cut) for name in tilings):
        raise InvalidArgumentError("no pattern of the split matches any tensor's name, without its prefix")
    plans = {name: _plan(tiling, cut, alone=len(parts) == 1) for name, tiling in tilings.items()}
    unchanged = _unchanged(plans, pool, bases)
    sizes = {plan.ties: plan.spec.nbytes for plan in plans.values() if plan.ties not in unchanged}
    buffers = {ties: tensor.operand.buffer for ties, tensor in unchanged.items()}
    replica.references.add(list(buffers.values()))
    buffers.update(zip(sizes, replica.references.allocate_many(pool, list(sizes.values())), strict=True))
    replica.keep(list(buffers.values()))

    wanted: list[list[HeldShard]] = [[] for _ in parts]
    tied: dict[_Ties, dict[Region, HeldShard]] = {}
    for name, plan in plans.items():
        operand, held = Operand(plan.spec, buffers[plan.ties]), tied.setdefault(plan.ties, {})
        replica.tensors[name] = HeldTensor(operand, plan.bounds, shards.metadata_of(tilings[name]), plan.contents, held)
        for region, copies in plan.shards.items():
            if region not in held:
                held[region] = hold(replica, copies[0], operand, plan.bounds)
                if old := unchanged.get(plan.ties):
                    held[region].finish(old.shards[region].digest)
                else:
                    wanted[copies[0].part].append(held[region])
            for shard in copies:
                replica.shards[key.parts[shard.part]][shard.position] = held[region]
    return wanted


def hold(replica: Replica, shard: PlacedShard, operand: Operand, bounds: Region) -> HeldShard:
    """The part of a shard that lies in a tensor with those bounds."""
    region = regions.intersection(shard.region, bounds)
    return HeldShard(
        shard, region, operand, bounds, ChunkedBox(replica.memory, operand, regions.relative(region, bounds))
    )


def _rule_for(name: str, cut: pb.Cut) -> pb.Cut.Rule | None:
    return next((rule for rule in cut.rules if fnmatchcase(name, rule.pattern)), None)


def _plan(tiling: Sequence[PlacedShard], cut: pb.Cut, *, alone: bool) -> _TensorPlan:
    """A part that is held `alone` has only its own shard of the tensor."""
    name, spec = tiling[0].name, tiling[0].spec
    bounds = tiling[0].region if alone else regions.whole(spec.shape)
    if rule := _rule_for(name, cut):
        with attempt("split", name):
            if (axis := spec.axis(rule.axis)) == spec.split_axis:
                raise InvalidArgumentError(f"its layout {spec.layout} has blocks along axis {axis}")
        bounds = regions.chunk_of(spec.shape, axis, cut.rank, cut.ranks)
    within = {
        region: copies
        for region, copies in shards.distinct(tiling).items()
        if regions.size_of(regions.intersection(region, bounds))
    }
    firsts = [copies[0] for copies in within.values()]
    ties = (spec, bounds, tuple((shard.part, shard.first) for shard in firsts or tiling))
    local = make_spec(spec.dtype, regions.shape_of(bounds), spec.layout)
    return _TensorPlan(local, bounds, within, contents_of(firsts or tiling), ties)


def _unchanged(plans: Mapping[str, _TensorPlan], pool: Pool, bases: Bases) -> dict[_Ties, HeldTensor]:
    """The earlier tensors whose buffers will do as they are."""
    found: dict[_Ties, HeldTensor] = {}
    taken: set[Buffer] = set()  # names that were tied may no longer be
    for name, plan in plans.items():
        if plan.ties not in found and (old := bases.tensors.get((name, plan.bounds))):
            buffer = old.operand.buffer
            if old.contents == plan.contents and buffer.pool is pool and buffer not in taken:
                found[plan.ties] = old
                taken.add(buffer)
    return found
