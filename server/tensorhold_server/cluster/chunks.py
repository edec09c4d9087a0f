"""A box of a buffer's elements, as the chunks in which it is hashed, compared and sent."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorhold._common.protocol.wire import CHUNK_BYTES
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.index import Selection
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.spec import Shape, dense_steps, make_spec
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.devices.base import Span
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.transfers import host_bytes
from tensorhold_server.memory import Allocator, Buffer, References
from tensorhold_server.plan.map import plan_gather, plan_scatter


class Chunk(NamedTuple):
    region: Region  # within the box
    start: int  # the place of its first element in the box's row-major order
    size: int


@lru_cache(maxsize=1024)
def _chunks_of(shape: Shape, itemsize: int) -> tuple[Chunk, ...]:
    chunks, start = [], 0
    for tile in tiles(shape, CHUNK_BYTES // itemsize):
        region = tuple(range(cut.start, cut.stop) for cut in tile)
        chunks.append(Chunk(region, start, size := regions.size_of(region)))
        start += size
    return tuple(chunks)


class ChunkedBox:
    """Boxes of one shape and dtype have the same chunks, wherever they lie. Whoever uses it references the buffer."""

    __slots__ = ("_buffer", "_memory", "_region", "_spec", "_start", "chunks", "dtype", "shape")

    def __init__(self, memory: Allocator, tensor: Operand, region: Region) -> None:
        """A box of a blocked tensor spans the blocked axis, and has its padding too."""
        spec, self._buffer, self._memory = tensor.spec, tensor.buffer, memory
        if (split := spec.split_axis) is not None:
            stored = regions.whole(spec.storage_shape)
            region = (*region[:split], stored[split], *region[split + 1 :], stored[-1])
        self._spec, self._region = make_spec(spec.dtype, spec.storage_shape), region
        self.dtype, self.shape = spec.dtype, regions.shape_of(region)
        self.chunks = _chunks_of(self.shape, spec.dtype.itemsize)
        steps = dense_steps(spec.storage_shape)
        first = sum(axis.start * step for axis, step in zip(region, steps, strict=True))
        last = sum((axis.stop - 1) * step for axis, step in zip(region, steps, strict=True))
        self._start = first if last - first + 1 == regions.size_of(region) else None  # None if it has gaps

    def overlapping(self, first: int, last: int) -> range:
        """The chunks that have the elements at those places, and all between."""
        after = (bisect.bisect(self.chunks, place, key=lambda chunk: chunk.start) for place in (first, last))
        return range(next(after) - 1, next(after))

    def read(self, index: int, out: Array | None = None) -> Array:
        """A chunk's bytes. Without `out` they may be the buffer's own."""
        chunk = self.chunks[index]
        if (span := self._span(chunk)) and out is None and (own := host_bytes(span)) is not None:
            return own
        out, device = self._empty(chunk) if out is None else out, self._buffer.device
        if span:
            device.read(span, 0, out)
            return out
        with self._scratch(len(out)) as scratch:
            device.map(plan_gather(self._spec, self._selection(chunk), self.dtype), self._buffer, scratch)
            device.read(scratch, 0, out)
        return out

    @contextmanager
    def writing(self, index: int) -> Iterator[Array]:
        """Bytes to fill, which are the chunk's by the end of the block."""
        chunk = self.chunks[index]
        if (span := self._span(chunk)) and (own := host_bytes(span)) is not None:
            yield own
            return
        yield (staged := self._empty(chunk))
        device, picked = self._buffer.device, self._selection(chunk)
        if span:
            device.write(span, 0, staged)
            return
        with self._scratch(len(staged)) as scratch:
            device.write(scratch, 0, staged)
            device.map(plan_scatter(make_spec(self.dtype, picked.shape), self._spec, picked), scratch, self._buffer)

    def _span(self, chunk: Chunk) -> Span | None:
        if self._start is None:
            return None
        buffer, itemsize = self._buffer, self.dtype.itemsize
        return Span(buffer.slab, buffer.offset + (self._start + chunk.start) * itemsize, chunk.size * itemsize)

    def _selection(self, chunk: Chunk) -> Selection:
        ranges = regions.absolute(chunk.region, self._region)
        return Selection(ranges, None, regions.shape_of(ranges), tuple(range(len(ranges))))

    def _empty(self, chunk: Chunk) -> Array:
        return np.empty(chunk.size * self.dtype.itemsize, np.uint8)

    @contextmanager
    def _scratch(self, nbytes: int) -> Iterator[Buffer]:
        with References(self._memory) as references:
            yield references.scratch(self._buffer.pool, [nbytes])[0]
