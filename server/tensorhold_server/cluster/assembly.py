"""Laying out a new replica: which tensors it has, which are here already, and which shards must come."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol.manifests import parse_shards
from tensorhold._common.tensor import regions, shards
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.chunks import ChunkedBox
from tensorhold_server.cluster.replica import HeldShard, HeldTensor, Place, Replica
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pool


class Bases:
    """What this host has of a prefix from earlier releases. The caller keeps those replicas in use, oldest first."""

    def __init__(self, replicas: Iterable[Replica] = ()) -> None:
        self.tensors: dict[str, HeldTensor] = {}
        self._shards: dict[Place, HeldShard] = {}
        for replica in replicas:
            self.tensors |= replica.tensors
            self._shards |= replica.places()

    def shard(self, held: HeldShard) -> HeldShard | None:
        """The earlier value of the same elements."""
        base = self._shards.get((held.shard.name, held.shard.region, held.region))
        return base if base and base.shard.spec == held.shard.spec else None


class _TensorPlan(NamedTuple):
    """One tensor of the replica, before it has memory."""

    spec: Spec
    bounds: Region
    shards: dict[Region, list[PlacedShard]]  # those that reach into the bounds
    contents: object
    ties: object  # equal for names that share their memory


def contents_of(tiling: Sequence[PlacedShard]) -> object:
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
    layouts = {name: _layout(tiling, cut, alone=len(parts) == 1) for name, tiling in tilings.items()}
    buffers = _buffers(replica, layouts, pool, bases)
    replica.keep(list(buffers.values()))

    wanted: list[list[HeldShard]] = [[] for _ in parts]
    tied: dict[tuple[object, Region], HeldShard] = {}
    for name, layout in layouts.items():
        metadata = shards.metadata_of(tilings[name])
        tensor = HeldTensor(Operand(layout.spec, buffers[layout.ties]), layout.bounds, metadata, layout.contents)
        replica.tensors[name] = tensor
        for region, copies in layout.shards.items():
            if (held := tied.get((layout.ties, region))) is None:
                held = tied[layout.ties, region] = _held(replica, copies[0], tensor)
                if (base := bases.shard(held)) and base.tensor.operand.buffer is tensor.operand.buffer:
                    held.finish(base.digest)
                else:
                    wanted[held.shard.part].append(held)
            for shard in copies:
                replica.shards[key.parts[shard.part]][shard.position] = held
    return wanted


def _rule_for(name: str, cut: pb.Cut) -> pb.Cut.Rule | None:
    return next((rule for rule in cut.rules if fnmatchcase(name, rule.pattern)), None)


def _layout(tiling: Sequence[PlacedShard], cut: pb.Cut, *, alone: bool) -> _TensorPlan:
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
    ties = (bounds, spec, *((shard.part, shard.first) for shard in firsts or tiling))
    local = make_spec(spec.dtype, regions.shape_of(bounds), spec.layout)
    return _TensorPlan(local, bounds, within, contents_of(firsts or tiling), ties)


def _buffers(replica: Replica, layouts: Mapping[str, _TensorPlan], pool: Pool, bases: Bases) -> dict[object, Buffer]:
    """A buffer for each set of tied names: that of the earlier release if it has not changed, and else a new one."""
    buffers: dict[object, Buffer] = {}
    reused: set[Buffer] = set()
    sizes: dict[object, int] = {}
    for name, layout in layouts.items():
        if layout.ties in buffers or layout.ties in sizes:
            continue
        old = bases.tensors.get(name)
        same = old and (old.bounds, old.contents, old.operand.buffer.pool) == (layout.bounds, layout.contents, pool)
        if old and same and old.operand.buffer not in reused:  # names that were tied may no longer be
            reused.add(buffers.setdefault(layout.ties, old.operand.buffer))
        else:
            sizes[layout.ties] = layout.spec.nbytes
    replica.references.add(list(reused))
    return buffers | dict(zip(sizes, replica.references.allocate_many(pool, list(sizes.values())), strict=True))


def _held(replica: Replica, shard: PlacedShard, tensor: HeldTensor) -> HeldShard:
    region = regions.intersection(shard.region, tensor.bounds)
    box = ChunkedBox(replica.memory, tensor.operand, regions.relative(region, tensor.bounds))
    return HeldShard(shard, region, tensor, box)
