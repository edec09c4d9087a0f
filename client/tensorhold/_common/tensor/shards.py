"""How the parts of a release tile its tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.spec import Spec


class PlacedShard(NamedTuple):
    part: int
    position: int  # among the part's shards
    name: str
    spec: Spec  # of the whole tensor
    region: Region
    digest: bytes
    metadata: Mapping[str, str]
    first: int  # the position of the first shard that shares its memory


def by_tensor(parts: Sequence[Sequence[PlacedShard]]) -> dict[str, list[PlacedShard]]:
    tensors: dict[str, list[PlacedShard]] = {}
    for shards in parts:
        for shard in shards:
            tensors.setdefault(shard.name, []).append(shard)
    return tensors


def distinct(shards: Sequence[PlacedShard]) -> dict[Region, list[PlacedShard]]:
    """One tensor's shards by region, without the empty ones. A replicated region has several."""
    found: dict[Region, list[PlacedShard]] = {}
    for shard in shards:
        if regions.size_of(shard.region):
            found.setdefault(shard.region, []).append(shard)
    return found


def metadata_of(shards: Sequence[PlacedShard]) -> dict[str, str]:
    return {key: text for shard in shards for key, text in shard.metadata.items()}


def check_tiling(shards: Sequence[PlacedShard]) -> None:
    """Raise unless one tensor's shards agree on what it is, and give each of its elements exactly one value."""
    first = shards[0]
    name = quote(first.name)
    for shard in shards:
        if shard.spec != first.spec:
            raise InvalidArgumentError(
                f"{name} is {first.spec} in part {first.part}, and {shard.spec} in part {shard.part}"
            )
    by_region = distinct(shards)
    for region, (one, *others) in by_region.items():
        for other in others:
            if other.digest != one.digest:
                raise InvalidArgumentError(
                    f"parts {one.part} and {other.part} both have {regions.describe(region)} of {name}, with different "
                    "values. An array that is a piece of a tensor must be a Shard or a DTensor"
                )
    if pair := _overlapping([each[0] for each in by_region.values()]):
        raise InvalidArgumentError(f"the shards of {name} overlap: {_listed(pair)}")
    if (covered := sum(map(regions.size_of, by_region))) < first.spec.size:
        raise InvalidArgumentError(
            f"{first.spec.size - covered} elements of {name}, which is {first.spec}, are missing: {_listed(shards)}"
        )


def _overlapping(shards: list[PlacedShard]) -> tuple[PlacedShard, PlacedShard] | None:
    """It sweeps along the axis that is cut most often, so that each shard is compared with few others."""
    if len(shards) < 2:
        return None
    axis = max(range(len(shards[0].region)), key=lambda axis: len({shard.region[axis].start for shard in shards}))
    crossed: list[PlacedShard] = []
    for shard in sorted(shards, key=lambda shard: shard.region[axis].start):
        crossed = [other for other in crossed if other.region[axis].stop > shard.region[axis].start]
        for other in crossed:
            if regions.size_of(regions.intersection(other.region, shard.region)):
                return other, shard
        crossed.append(shard)
    return None


def _listed(shards: Sequence[PlacedShard], most: int = 8) -> str:
    listed = ", ".join(f"part {shard.part} has {regions.describe(shard.region)}" for shard in shards[:most])
    return listed if len(shards) <= most else f"{listed}, and {len(shards) - most} more parts have others"
