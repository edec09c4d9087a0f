"""A release's shards in their protobuf form, both ways."""

from collections.abc import Iterable

from tensorhold._common.protocol.messages import parse_spec, spec_message
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold.v1 import cluster_pb2 as pb


def region_message(region: Region) -> pb.Region:
    return pb.Region(offset=regions.offset_of(region), shape=regions.shape_of(region))


def parse_region(message: pb.Region) -> Region:
    return regions.placed(message.offset, message.shape)


def shard_message(shard: PlacedShard) -> pb.ShardInfo:
    return pb.ShardInfo(
        name=shard.name,
        spec=spec_message(shard.spec),
        region=region_message(shard.region),
        digest=shard.digest,
        metadata=shard.metadata,
        first=shard.first,
    )


def parse_shards(part: int, messages: Iterable[pb.ShardInfo], start: int = 0) -> list[PlacedShard]:
    """`start` is the position of the first of them."""
    return [
        PlacedShard(
            part, position, each.name, parse_spec(each.spec), parse_region(each.region), each.digest,
            dict(each.metadata), each.first,
        )
        for position, each in enumerate(messages, start)
    ]  # fmt: skip
