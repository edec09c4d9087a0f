"""The arrays of one writer's part of a release, and where each lies in its whole tensor."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorhold._calls.requests import builder, parse_shape, text
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold.v1.cluster_pb2 import Part


@dataclass(frozen=True, eq=False)
class Shard:
    """A piece of a tensor of that `shape`, for `publish_part`. The array's first element lies at `offset`."""

    array: Any
    offset: Sequence[int] = field(kw_only=True)
    shape: Sequence[int] = field(kw_only=True)


@builder
def make_part(
    values: Mapping[str, Any], tag: str, index: int, count: int, replicas: int, ttl: float
) -> tuple[dict[str, Any], Part]:
    """The arrays to upload, and the message that places them."""
    message = Part(
        tag=text(tag, "a tag"), index=index, count=count, replicas=checked_replicas(replicas), ttl_seconds=ttl
    )
    arrays = {}
    for position, (name, value) in enumerate(values.items()):
        with attempt("publish", text(name)):
            value = _as_shard(value)
        if isinstance(value, Shard):
            message.placements.add(array=position, offset=parse_shape(value.offset), shape=parse_shape(value.shape))
        arrays[name] = value.array if isinstance(value, Shard) else value
    return arrays, message


def checked_replicas(replicas: int) -> int:
    if replicas < 1:
        raise InvalidArgumentError(f"replicas counts this host too, so it is at least 1, not {replicas}")
    return replicas


def _as_shard(value: Any) -> Any:
    """A DTensor says where its local tensor lies through the hook that torch's own checkpoints use."""
    distributed = sys.modules.get("torch.distributed.tensor")
    if not (distributed and isinstance(value, distributed.DTensor)):
        return value
    if any(placement.is_partial() for placement in value.placements):
        raise InvalidArgumentError("it is a DTensor that has yet to be reduced. Redistribute it first")
    local, (chunk, *others) = value.to_local(), value.__create_chunk_list__()
    if not local.numel():  # a rank that has none of it may give any shape
        return Shard(local.reshape((0, *value.shape[1:])), offset=(0,) * value.ndim, shape=value.shape)
    if others or tuple(chunk.sizes) != tuple(local.shape):
        raise InvalidArgumentError(f"its placements {value.placements} do not give this rank one box. Redistribute it")
    return Shard(local, offset=chunk.offsets, shape=value.shape)
