"""Reduce plans. A device reduces one axis into partial states, and merges what is left."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import FLOAT32, FLOAT64, INT64, UINT64, Array, DType, is_float, is_number
from tensorhold._common.tensor.spec import Shape, Spec, dense_steps, make_spec
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.plan.boxes import STILL, Axis, Box, Track, Walk, cover, tracks

Kind: TypeAlias = Literal["sum", "prod", "asum", "sumsq", "min", "max", "argmin", "argmax", "moments", "stats"]

_FEW_STEPS = 4
_KIND_OF: dict[str, Kind] = {
    "sum": "sum",
    "prod": "prod",
    "mean": "sum",
    "var": "moments",
    "std": "moments",
    "min": "min",
    "max": "max",
    "argmin": "argmin",
    "argmax": "argmax",
    "asum": "asum",
    "sumsq": "sumsq",
    "stats": "stats",
}


def state_types(kind: Kind, wide: DType) -> tuple[DType, ...]:
    """The fields of a partial state, on every device. Each has 8 bytes."""
    moments = INT64, FLOAT64, FLOAT64  # count, mean, and the sum of squared distances from the mean
    match kind:
        case "argmin" | "argmax":
            return wide, INT64  # the extreme and its position
        case "moments":
            return moments
        case "stats":
            return *moments, wide, wide, INT64  # then the least, the most and the number of NaNs
    return (wide,)


class ReducePass(NamedTuple):
    """For each index of `shape`, reduce the `length` elements that lie `stride` apart from there.

    The device cuts `length` into chunks, by this pass's numbers alone, and has a state for each. Offsets and
    strides are positive and in elements, `strides` falls, and nothing is empty. `shape` may have no axes.
    """

    kind: Kind
    dtype: DType
    wide: DType  # float64, int64 or uint64: the type of sums, products and extremes. Integers wrap around
    offset: int
    shape: Shape
    strides: Shape
    length: int
    stride: int

    def view(self, flat: Array) -> Array:
        """Its elements, in the shape `(length, *shape)`."""
        return Walk(self.offset, (self.stride, *self.strides)).view(flat, (self.length, *self.shape))

    def output_loops(self) -> list[tuple[int, int, int]]:
        """Its `shape` in as few loops as will do: each one's extent, stride, and step among dense outputs."""
        loops: list[tuple[int, int, int]] = []
        for extent, stride, step in zip(self.shape, self.strides, dense_steps(self.shape), strict=True):
            outer = loops.pop()[0] if loops and loops[-1][1] == extent * stride else 1
            loops.append((outer * extent, stride, step))
        return loops


class Step(NamedTuple):
    """A pass, and where its states belong. `out` and `tag` walk the pass's `shape`."""

    reduce_pass: ReducePass
    out: Walk  # among a part's outputs; states along an axis of stride 0 merge
    tag: Walk  # with `tag_stride`, turns a position in the pass into one among all reduced elements
    tag_stride: int
    first: bool  # no earlier step reached these outputs

    def gives_whole_outputs(self, reduced: int) -> bool:
        """Whether its pass takes all `reduced` elements of each output, and has the outputs in order."""
        return self.reduce_pass.length == reduced and self.out.strides == dense_steps(self.reduce_pass.shape)


class ReducePart(NamedTuple):
    """The steps that give some consecutive outputs. A reduction of no elements has none."""

    start: int
    outputs: int
    steps: Iterable[Step]


@dataclass(frozen=True, slots=True, eq=False)
class ReducePlan:
    op: str
    kind: Kind
    wide: DType
    src: Spec
    axes: Shape
    reduced: int  # elements that go into each output
    divisor: float  # of a mean or a variance
    results: tuple[Spec, ...]  # one, or for stats: min, max, mean, std, nans, infs
    ranges: tuple[range, ...]  # of `src`, on each axis: all of it, except in a piece

    def pieces(self, limit: int) -> Iterator["ReducePlan"]:
        """Plans that give its outputs in order, at most `limit` each, as flat results."""
        for ranges, outputs in self._tiles(limit):
            results = tuple(make_spec(spec.dtype, (outputs,)) for spec in self.results)
            yield replace(self, ranges=ranges, results=results)

    def parts(self, limit: int) -> Iterator[ReducePart]:
        """Work in pieces of at most `limit` states, so that merging needs bounded memory."""
        whole = _short_part(self, limit)
        return self._parts(limit) if whole is None else iter([whole])

    def _tiles(self, limit: int) -> Iterator[tuple[tuple[range, ...], int]]:
        """The ranges of `src` that give at most `limit` consecutive outputs, and how many they give."""
        kept = [axis for axis in range(len(self.ranges)) if axis not in self.axes]
        for tile in tiles([len(self.ranges[axis]) for axis in kept], limit):
            ranges = list(self.ranges)
            for axis, piece in zip(kept, tile, strict=True):
                ranges[axis] = ranges[axis][piece]
            yield tuple(ranges), math.prod(len(ranges[axis]) for axis in kept)

    def _parts(self, limit: int) -> Iterator[ReducePart]:
        start = 0
        for ranges, outputs in self._tiles(limit):
            boxes = _boxes(self.src, ranges, self.axes, self.kind in ("argmin", "argmax"))
            yield ReducePart(start, outputs, (step for box in boxes for step in self._steps(box, limit)))
            start += outputs

    def _steps(self, box: Box, limit: int) -> Iterator[Step]:
        loops = sorted(range(len(box.shape)), key=lambda loop: -box.src.strides[loop])
        # Reducing the longest reduced loop leaves the fewest states to merge.
        reducing = [loop for loop in reversed(loops) if box.dst.strides[loop] == 0]
        longest = max(reducing, key=box.shape.__getitem__, default=None)
        length, stride, tag_stride = 1, 1, 0
        if longest is not None:
            loops.remove(longest)
            length, stride, tag_stride = box.shape[longest], box.src.strides[longest], box.tag.strides[longest]
        for tile in tiles([box.shape[loop] for loop in loops], limit):
            slices = list(zip(loops, tile, strict=True))
            long = [(loop, piece.stop - piece.start) for loop, piece in slices if piece.stop - piece.start > 1]
            src, out, tag = (
                Walk(
                    walk.offset + sum(piece.start * walk.strides[loop] for loop, piece in slices),
                    tuple(walk.strides[loop] for loop, _ in long),
                )
                for walk in (box.src, box.dst, box.tag)
            )
            shape = tuple(extent for _, extent in long)
            first = box.tag.offset == 0 and not any(piece.start for loop, piece in slices if loop in reducing)
            reduce_pass = ReducePass(
                self.kind, self.src.dtype, self.wide, src.offset, shape, src.strides, length, stride
            )
            yield Step(reduce_pass, out, tag, tag_stride, first)


@lru_cache(maxsize=1024)
def _short_part(plan: ReducePlan, limit: int) -> ReducePart | None:
    """Most plans are one part of a few steps, which is worth keeping."""
    parts = list(itertools.islice(plan._parts(limit), 2))
    if len(parts) != 1:
        return None
    steps = tuple(itertools.islice(parts[0].steps, _FEW_STEPS + 1))
    return parts[0]._replace(steps=steps) if len(steps) <= _FEW_STEPS else None


@lru_cache(maxsize=1024)
def single_pass(plan: ReducePlan) -> ReducePass | None:
    """The pass that has one state for each output, in their order, where there is such a one."""
    part = _short_part(plan, max(plan.src.size, 1))
    if part is None or len(steps := tuple(part.steps)) != 1:
        return None
    return steps[0].reduce_pass if steps[0].gives_whole_outputs(plan.reduced) else None


def longest_pass(plan: ReducePlan) -> int:
    """The most elements that any of its passes takes into one state."""
    boxes = _boxes(plan.src, plan.ranges, plan.axes, plan.kind in ("argmin", "argmax"))
    loops = (loop for box in boxes for loop in zip(box.shape, box.dst.strides, strict=True))
    return max((extent for extent, stride in loops if stride == 0), default=1)


@lru_cache(maxsize=1024)
def _boxes(spec: Spec, ranges: tuple[range, ...], axes: Shape, tagged: bool) -> tuple[Box, ...]:
    out_steps = iter(dense_steps([len(picked) for axis, picked in enumerate(ranges) if axis not in axes]))
    tag_steps = iter(dense_steps([spec.shape[axis] for axis in axes]))
    walked = [
        Axis(len(picked), track, STILL, Track(next(tag_steps)))
        if axis in axes
        else Axis(len(picked), track, Track(next(out_steps)))
        for axis, (picked, track) in enumerate(zip(ranges, tracks(spec, ranges), strict=True))
    ]
    return cover(walked, tagged=tagged)


@lru_cache(maxsize=1024)
def plan_reduce(src: Spec, op: str, axes: Shape | None = None, keepdims: bool = False, ddof: float = 0) -> ReducePlan:
    """`axes` count from the start; None means all of them."""
    if not is_number(src.dtype):
        raise InvalidArgumentError(f"it is {src}, which is stored and moved but not computed on")
    axes = tuple(range(len(src.shape)) if axes is None else sorted(axes))
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"axes {axes} name one axis twice")
    reduced = math.prod(src.shape[axis] for axis in axes)
    if not reduced and op in ("min", "max", "argmin", "argmax"):
        raise InvalidArgumentError(f"shape {src.shape} has no elements on axes {axes} to take the {op} of")
    kept = [axis for axis in range(len(src.shape)) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else src.shape[axis] for axis in kept)
    layout = "".join(src.layout.axes[axis] for axis in kept) if src.layout else None
    wide, dtypes = _types(op, src.dtype, reduced)
    results = tuple(make_spec(dtype, shape, layout) for dtype in dtypes)
    ranges = tuple(map(range, src.shape))
    return ReducePlan(op, _KIND_OF[op], wide, src, axes, reduced, max(reduced - ddof, 0), results, ranges)


def _types(op: str, dtype: DType, reduced: int) -> tuple[DType, tuple[DType, ...]]:
    """The type to accumulate in, and the types of the results."""
    wide: DType
    total: DType
    if is_float(dtype):
        wide = FLOAT64
        real = total = extreme = FLOAT64 if dtype == FLOAT64 else FLOAT32
    else:
        wide = total = UINT64 if dtype.kind == "u" else INT64
        real, extreme = FLOAT64, dtype
    match op:
        case "sum" | "prod":
            return wide, (total,)
        case "min" | "max":
            return wide, (extreme,)
        case "argmin" | "argmax":
            return wide, (np.dtype(np.int64),)
        case "stats":
            extreme = extreme if reduced else real  # the extremes of nothing are NaN
            return wide, (extreme, extreme, real, real, INT64, INT64)
        case "mean" if dtype.itemsize <= 2:  # their integer sums cannot wrap, and are the fastest
            return wide, (real,)
    return FLOAT64, (real,)
