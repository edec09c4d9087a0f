"""Strided boxes: the one place where logical coordinates become offsets in storage."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import Shape, Spec

Position = TypeVar("Position", int, Array)


class Walk(NamedTuple):
    """Element (i, j, ...) of a box lies at `offset + i * strides[0] + j * strides[1] + ...` elements."""

    offset: int
    strides: Shape

    def view(self, flat: Array, shape: Shape) -> Array:
        """The elements of `flat` that this walk visits. NumPy refuses one that leaves the array."""
        size = flat.itemsize
        return np.ndarray(shape, flat.dtype, flat, self.offset * size, [step * size for step in self.strides])


class Box(NamedTuple):
    """A loop nest, outermost axis first, that walks three arrays at once. It is never empty."""

    shape: Shape
    src: Walk
    dst: Walk
    tag: Walk  # a map's place in its scale and bias tables; a reduction's place among the reduced elements
    pad: int = 0  # zeros to write in `dst` right after each run of the last axis, whose stride is then 1


class Track(NamedTuple):
    """How one array is walked along one logical axis."""

    stride: int  # between positions, or between blocks if there are any
    start: int = 0
    step: int = 1
    block: int = 1

    def offset(self, i: Position) -> Position:
        position: Position = i if (self.start, self.step) == (0, 1) else self.start + i * self.step
        if self.block == 1:  # each step is a pass over a gather's rows
            return position * self.stride
        offset: Position = position // self.block * self.stride + position % self.block
        return offset


STILL = Track(0)


class Axis(NamedTuple):
    extent: int
    src: Track
    dst: Track
    tag: Track = STILL

    def offsets(self, i: int) -> Shape:
        return self.src.offset(i), self.dst.offset(i), self.tag.offset(i)

    def strides(self, start: int, distance: int) -> Shape:
        here, there = self.offsets(start), self.offsets(start + distance)
        return tuple(far - near for near, far in zip(here, there, strict=True))


_Level: TypeAlias = tuple[int, Shape]  # an extent, and the strides of the three walks


class _Piece(NamedTuple):
    """A part of one axis along which all three walks are evenly strided."""

    offsets: Shape
    loops: tuple[_Level, ...]
    pad: int = 0


def tracks(spec: Spec, ranges: Sequence[range] | None = None) -> list[Track]:
    """How `spec`'s storage is walked along each logical axis."""
    steps, split = spec.steps, spec.split_axis
    return [
        Track(steps[axis], picked.start, picked.step, spec.storage_shape[-1] if axis == split else 1)
        for axis, picked in enumerate(ranges or map(range, spec.shape))
    ]


def cover(axes: Sequence[Axis], *, padded: bool = False, tagged: bool = True) -> tuple[Box, ...]:
    """Boxes that visit every element once. With `padded`, they fill up the last block of `dst` too.

    Boxes come in the order of their first elements. Without `tagged`, only the tag's offset is kept,
    so that more loops can merge.
    """
    boxes = []
    for pieces in itertools.product(*(_pieces(axis, padded) for axis in axes)):
        offsets = [sum(piece.offsets[walk] for piece in pieces) for walk in range(3)]
        loops = [loop for piece in pieces for loop in (piece.loops[:-1] if piece.pad else piece.loops)]
        if not tagged:
            loops = [(extent, (*strides[:2], 0)) for extent, strides in loops]
        loops = _simplify(loops, offsets)
        loops += [piece.loops[-1] for piece in pieces if piece.pad]
        loops = loops or [(1, (1, 1, 0))]
        src, dst, tag = (Walk(offsets[walk], tuple(strides[walk] for _, strides in loops)) for walk in range(3))
        pad = sum(piece.pad for piece in pieces)
        boxes.append(Box(tuple(extent for extent, _ in loops), src, dst, tag, pad))
    return tuple(boxes)


def _pieces(axis: Axis, padded: bool) -> list[_Piece]:
    walks = (axis.src, axis.dst, axis.tag)
    if all(track.block == 1 for track in walks):
        return [_Piece(axis.offsets(0), ((axis.extent, axis.strides(0, 1)),))] if axis.extent else []
    # Blocks make the offsets periodic: plan one period, and repeat it.
    period = math.lcm(*(track.block // math.gcd(track.block, track.step) for track in walks))
    partial = axis.extent % axis.dst.block if padded else 0
    body = axis.extent - partial
    repeats = body // period
    pieces = [
        _Piece(piece.offsets, ((repeats, axis.strides(0, period)), *piece.loops))
        for piece in _group(_runs(axis, 0, period if repeats else 0))
    ]
    pieces += _group(_runs(axis, repeats * period, body))
    if partial:
        *others, last = _runs(axis, body, axis.extent)
        pieces += [*_group(others), last._replace(pad=axis.dst.block - partial)]
    return pieces


def _runs(axis: Axis, start: int, stop: int) -> list[_Piece]:
    """Cut wherever a walk enters another block."""
    walks = (axis.src, axis.dst, axis.tag)
    blocked = [track for track in walks if track.block > 1]
    strides = tuple(track.step * (1 if track.block > 1 else track.stride) for track in walks)

    def blocks_at(i: int) -> list[int]:
        return [(track.start + i * track.step) // track.block for track in blocked]

    runs = (list(run) for _, run in itertools.groupby(range(start, stop), blocks_at))
    return [_Piece(axis.offsets(run[0]), ((len(run), strides),)) for run in runs]


def _group(runs: Sequence[_Piece]) -> Iterator[_Piece]:
    """Fold neighbouring runs that are alike and evenly spaced into one more loop."""
    first = 0
    while first < len(runs):
        end, gap = first + 1, None
        while end < len(runs) and runs[end].loops == runs[first].loops:
            step = tuple(b - a for a, b in zip(runs[end - 1].offsets, runs[end].offsets, strict=True))
            if gap not in (None, step):
                break
            end, gap = end + 1, step
        yield _Piece(runs[first].offsets, ((end - first, gap or (0, 0, 0)), *runs[first].loops))
        first = end


def _simplify(loops: Sequence[_Level], offsets: list[int]) -> list[_Level]:
    """Make `dst` run forwards (moving `offsets` to suit), in its memory order, in as few loops as will do."""
    forwards = []
    for extent, strides in loops:
        if strides[1] < 0:
            offsets[:] = (at + (extent - 1) * stride for at, stride in zip(offsets, strides, strict=True))
            strides = tuple(-stride for stride in strides)
        if extent > 1:
            forwards.append((extent, strides))
    merged: list[_Level] = []
    for extent, strides in sorted(forwards, key=lambda loop: (-loop[1][1], -abs(loop[1][0]))):
        if merged and merged[-1][1] == tuple(extent * stride for stride in strides):
            extent *= merged.pop()[0]
        merged.append((extent, strides))
    return merged
