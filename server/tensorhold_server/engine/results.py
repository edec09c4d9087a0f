"""Arrays that a read computes from a snapshot: whole, or a piece at a time where the whole has no room."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from tensorhold._common.protocol.wire import total_bytes
from tensorhold._common.sizes import round_up
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.index import Selection
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.devices.base import ALIGNMENT, Device, Span
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.transfers import host_bytes
from tensorhold_server.memory import Buffer, Pool
from tensorhold_server.plan.map import plan_gather, plan_reorder
from tensorhold_server.plan.reduce import ReducePlan

# Bytes. A piece with few outputs would be summed in another order, and so round differently.
_LEAST_REDUCTION_PIECE = 8 << 20


class Result(ABC):
    """One or more arrays, whose source the caller keeps referenced."""

    __slots__ = ("nbytes", "pool", "specs")

    def __init__(self, pool: Pool, specs: Sequence[Spec]) -> None:
        self.pool, self.specs, self.nbytes = pool, specs, total_bytes(specs)

    @property
    def device(self) -> Device:
        return self.pool.device

    @property
    def least_scratch(self) -> int:
        """The bytes that `pieces` needs."""
        return self.specs[0].dtype.itemsize

    @abstractmethod
    def write(self, buffers: Sequence[Buffer]) -> None:
        """Each array whole, to a buffer of its size."""

    @abstractmethod
    def pieces(self, scratch: Buffer) -> Iterator[Span]:
        """All of its bytes in order. Each piece lies in `scratch` until the next is asked for."""


class Gathered(Result):
    """The elements that an index picks."""

    __slots__ = ("_picked", "_src")

    def __init__(self, src: Operand, picked: Selection, dtype: DType) -> None:
        super().__init__(src.buffer.pool, (make_spec(dtype, picked.shape),))
        self._src, self._picked = src, picked

    def write(self, buffers: Sequence[Buffer]) -> None:
        _gather(self._src, self._picked, self.specs[0].dtype, buffers[0])

    def pieces(self, scratch: Buffer) -> Iterator[Span]:
        dtype = self.specs[0].dtype
        for tile in tiles(self._picked.shape, scratch.nbytes // dtype.itemsize):
            yield _gather(self._src, _narrowed(self._picked, tile), dtype, scratch)


class Reordered(Result):
    """A whole tensor in another layout or dtype."""

    __slots__ = ("_src",)

    def __init__(self, src: Operand, spec: Spec) -> None:
        super().__init__(src.buffer.pool, (spec,))
        self._src = src

    @property
    def least_scratch(self) -> int:
        (spec,) = self.specs
        block = 1 if spec.split_axis is None else spec.storage_shape[-1]
        return 2 * round_up(block * spec.dtype.itemsize, ALIGNMENT)

    def write(self, buffers: Sequence[Buffer]) -> None:
        self.device.map(plan_reorder(self._src.spec, self.specs[0]), self._src.buffer, buffers[0])

    def pieces(self, scratch: Buffer) -> Iterator[Span]:
        (spec,) = self.specs
        picked = _transposed(self._src.spec, spec)
        if spec.split_axis is None:
            return Gathered(self._src, picked, spec.dtype).pieces(scratch)
        return self._blocked_pieces(picked, spec.split_axis, scratch)

    def _blocked_pieces(self, picked: Selection, split: int, scratch: Buffer) -> Iterator[Span]:
        """A gather makes no blocks, so each piece is gathered in one half of the scratch and packed into the other."""
        (spec,) = self.specs
        half, block = scratch.nbytes // 2 // ALIGNMENT * ALIGNMENT, spec.storage_shape[-1]
        for tile in tiles(spec.storage_shape[:-1], half // (block * spec.dtype.itemsize)):
            blocks = slice(tile[split].start * block, min(tile[split].stop * block, spec.shape[split]))
            part = _narrowed(picked, (*tile[:split], blocks, *tile[split + 1 :]))
            packed = make_spec(spec.dtype, part.shape, spec.layout)
            piece = Span(scratch.slab, scratch.offset + half, packed.nbytes)
            gathered = _gather(self._src, part, spec.dtype, scratch)
            self.device.map(plan_reorder(packed.logical(), packed), gathered, piece)
            yield piece


class Reduced(Result):
    __slots__ = ("_plan", "_src")

    def __init__(self, src: Buffer, plan: ReducePlan) -> None:
        super().__init__(src.pool, plan.results)
        self._src, self._plan = src, plan

    @property
    def least_scratch(self) -> int:
        return _LEAST_REDUCTION_PIECE

    def write(self, buffers: Sequence[Buffer]) -> None:
        self.device.reduce(self._plan, self._src, buffers)

    def pieces(self, scratch: Buffer) -> Iterator[Span]:
        """The arrays travel one after another, so where there are several, it reduces once for each."""
        share = scratch.nbytes // len(self.specs) // ALIGNMENT * ALIGNMENT
        outputs = share // max(spec.dtype.itemsize for spec in self.specs)
        for wanted in range(len(self.specs)):
            for plan in self._plan.pieces(outputs):
                spans = [Span(scratch.slab, scratch.offset + n * share, s.nbytes) for n, s in enumerate(plan.results)]
                self.device.reduce(plan, self._src, spans)
                yield spans[wanted]


class Filled(Result):
    """Arrays on the host of zeros, or of NaNs: any form or reduction of a diff that was never written."""

    __slots__ = ("_nan",)

    def __init__(self, host: Pool, specs: Sequence[Spec], *, nan: bool = False) -> None:
        super().__init__(host, specs)
        self._nan = nan

    def write(self, buffers: Sequence[Buffer]) -> None:
        for spec, buffer in zip(self.specs, buffers, strict=True):
            self._fill(spec.dtype, buffer)

    def pieces(self, scratch: Buffer) -> Iterator[Span]:
        for spec in self.specs:
            step = scratch.nbytes // spec.dtype.itemsize * spec.dtype.itemsize
            self._fill(spec.dtype, Span(scratch.slab, scratch.offset, min(step, spec.nbytes)))
            for start in range(0, spec.nbytes, step):
                yield Span(scratch.slab, scratch.offset, min(step, spec.nbytes - start))

    def _fill(self, dtype: DType, span: Span) -> None:
        memory = host_bytes(span)
        assert memory is not None
        memory.view(dtype if self._nan else np.uint8).fill(math.nan if self._nan else 0)


def of_zeros(host: Pool, plan: ReducePlan) -> Result:
    """What the plan gives for a tensor of zeros that is not empty."""
    return Filled(host, plan.results, nan=plan.op in ("var", "std") and not plan.divisor)


def _gather(src: Operand, picked: Selection, dtype: DType, dst: Buffer) -> Span:
    piece = Span(dst.slab, dst.offset, math.prod(picked.shape) * dtype.itemsize)
    dst.device.map(plan_gather(src.spec, picked, dtype), src.buffer, piece)
    return piece


def _transposed(src: Spec, dst: Spec) -> Selection:
    """All of `src`, with its axes in the order of `dst`'s letters."""
    places: Shape = tuple(range(len(src.shape)))
    if src.layout and dst.layout:
        places = tuple(map(dst.layout.axes.index, src.layout.axes))
    return Selection(tuple(map(range, src.shape)), None, dst.shape, places)


def _narrowed(picked: Selection, tile: Sequence[slice]) -> Selection:
    """The selection that gives one tile of this one's result."""
    axes = zip(picked.ranges, picked.result_axes, strict=True)
    ranges = tuple(positions if axis is None else positions[tile[axis]] for positions, axis in axes)
    rows = None if picked.rows is None else picked.rows[tuple(tile[: picked.rows.ndim])]
    return Selection(ranges, rows, tuple(piece.stop - piece.start for piece in tile), picked.result_axes)
