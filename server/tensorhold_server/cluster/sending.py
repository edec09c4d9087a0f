"""Passing a replica's shards on, as far as they have come."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from xxhash import xxh3_128

from tensorhold._common.errors import InvalidArgumentError, NotFoundError
from tensorhold._common.protocol.manifests import parse_region
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.regions import Region
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster import deltas
from tensorhold_server.cluster.chunks import Chunk, ChunkedBox
from tensorhold_server.cluster.replica import HeldShard, Replica

Outgoing: TypeAlias = tuple[pb.FetchShardsResponse, Array | None]  # with the bytes of a whole chunk, if it is one


class Sender:
    def __init__(self, replica: Replica, heartbeat_seconds: float) -> None:
        self._replica, self._heartbeat_seconds = replica, heartbeat_seconds
        self._waiting = 0

    def responses(self, request: pb.FetchShardsRequest) -> Iterator[Outgoing]:
        first = request.first_chunk
        for wanted in request.shards:
            held = self._replica.held_shard(request.part, wanted.shard)
            region = parse_region(wanted.region) if wanted.HasField("region") else held.shard.region
            if region == held.region:
                yield from self._as_held(held, wanted.base, first)
            else:
                yield from self._sliced(held, region, wanted.base, first)
            first = 0

    def _as_held(self, held: HeldShard, base: bytes, first: int) -> Iterator[Outgoing]:
        for index in range(first, len(held.box.chunks)):
            yield from self._until(lambda: held.ready > index)  # noqa: B023 (it is used up within this turn)
            delta = held.deltas.get(index) if base == held.base else None
            yield self._response(delta=delta), None if delta else held.box.read(index)
        if held.region != held.shard.region:
            yield from self._until(lambda: bool(held.digest))
            yield self._response(digest=held.digest), None

    def _sliced(self, held: HeldShard, region: Region, base: bytes, first: int) -> Iterator[Outgoing]:
        """No manifest has the digest of a slice, so it is worked out here, from a shard that has been checked."""
        if len(region) != len(held.region) or region != regions.intersection(region, held.region):
            raise InvalidArgumentError(f"this host holds {regions.describe(held.region)} of that shard, and no more")
        yield from self._until(lambda: bool(held.digest))
        box = ChunkedBox(self._replica.memory, held.operand, regions.relative(region, held.bounds))
        offset = regions.offset_of(regions.relative(region, held.region))
        digest = xxh3_128()
        for index, chunk in enumerate(box.chunks):
            digest.update((data := box.read(index)).data)
            if index < first:
                yield self._response(), None
            elif base and base == held.base and (delta := _sliced_delta(held, offset, chunk)):
                yield self._response(delta=delta), None
            else:
                yield self._response(), data
        yield self._response(digest=digest.digest()), None

    def _until(self, has_come: Callable[[], bool]) -> Iterator[Outgoing]:
        """Heartbeats tell the receiver that the fault lies further up, so that it leaves the mending to this host."""
        replica, self._waiting = self._replica, 0
        while not has_come():
            self._waiting = replica.waiting + 1
            with replica.changed:
                replica.changed.wait_for(lambda: has_come() or replica.withdrawn, self._heartbeat_seconds)
            if not has_come():
                if replica.withdrawn:
                    raise NotFoundError("this host has left the chain")
                yield self._response(), None

    def _response(self, delta: bytes | None = None, digest: bytes | None = None) -> pb.FetchShardsResponse:
        return pb.FetchShardsResponse(delta=delta, digest=digest, waiting=self._waiting)


def _sliced_delta(held: HeldShard, offset: tuple[int, ...], chunk: Chunk) -> bytes | None:
    """The shard's changes that fall in one chunk of a slice at that offset. None if some came whole."""
    box, unit = held.box, deltas.unit_of(held.box.dtype)
    offset += (0,) * (len(box.shape) - len(offset))  # a blocked layout has one more axis
    starts = np.add(offset, regions.offset_of(chunk.region))
    shape = regions.shape_of(chunk.region)
    corners = np.ravel_multi_index(tuple(np.stack([starts, starts + shape - 1], axis=1)), box.shape)
    positions, values = [], []
    for index in box.overlapping(*corners.tolist()):
        if unit is None or (delta := held.deltas.get(index)) is None:
            return None
        places, changed = deltas.decode(delta, box.chunks[index].size, unit)
        coordinates = np.stack(np.unravel_index(places + box.chunks[index].start, box.shape), axis=1) - starts
        inside = ((coordinates >= 0) & (coordinates < shape)).all(axis=1)
        positions.append(np.ravel_multi_index(tuple(coordinates[inside].T), shape))
        values.append(changed[inside])
    return deltas.encode(np.concatenate(positions), np.concatenate(values), chunk.size)
