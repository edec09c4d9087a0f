"""Map plans. Reorder, cast, slice, gather, scatter, fill and arithmetic in place are all one map."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import Array, DType
from tensorhold._common.tensor.index import Selection, select
from tensorhold._common.tensor.spec import Shape, Spec, dense_steps
from tensorhold_server.plan.boxes import STILL, Axis, Box, Track, Walk, cover, tracks

Combine: TypeAlias = Literal["add", "multiply", "divide"]

_SPARSE = 16  # rows of a table for each that an index picks


class Affine(NamedTuple):
    """`x * scale[tag] + bias[tag]`. Where there is no bias, `combine(dst, x * scale[tag])`.

    The tables are 1-D, equally long, and in the compute type: float32, float64, or an integer type that
    wraps around. `x` and `dst` come to that type as in C. The product is rounded before the sum (no fused
    multiply-add), and the result goes to the destination's type by `dtypes.cast`. Only floats divide, and the
    quotient is correctly rounded.
    """

    scale: Array
    bias: Array | None
    combine: Combine = "add"

    @property
    def compute(self) -> DType:
        return self.scale.dtype


class Rows(NamedTuple):
    """Every box runs once for each pair of these int64 element offsets, which add to its own.

    `dst` repeats only in a plan that adds to it. The repeats are then neighbours, and apply in turn.
    """

    src: Array
    dst: Array


@dataclass(frozen=True, slots=True)
class MapPlan:
    """Boxes never overlap in `dst`. If `src` is `dst`, each element is read only by its own write.

    In `copy` mode both dtypes are the same unsigned integer, and no bit changes. `convert` follows
    `dtypes.cast`. Strides of `dst` are positive; those of `src` may be zero or negative.
    """

    src_dtype: DType
    dst_dtype: DType
    boxes: tuple[Box, ...]
    affine: Affine | None = None
    rows: Rows | None = None

    @property
    def mode(self) -> Literal["copy", "convert", "affine"]:
        if self.affine is not None:
            return "affine"
        return "copy" if self.src_dtype == self.dst_dtype else "convert"

    def shifted(self, nbytes: int) -> "MapPlan":
        """The same plan, writing that much further into `dst`."""
        step = nbytes // self.dst_dtype.itemsize
        boxes = tuple(box._replace(dst=Walk(box.dst.offset + step, box.dst.strides)) for box in self.boxes)
        return MapPlan(self.src_dtype, self.dst_dtype, boxes, self.affine, self.rows)


def plan_reorder(
    src: Spec,
    dst: Spec,
    order: Shape | None = None,
    affine: Affine | None = None,
    channel: int | None = None,
    picked: Selection | None = None,
) -> MapPlan:
    """Write all of `dst`, padding included, from `src` or from the elements `picked` of it by a basic index.

    Axis i of `dst` is axis `order[i]` of those elements; by default, the axis of the same letter. `channel` is their
    axis along which the affine's tables run.
    """
    return _plan(src.dtype, dst.dtype, _reorder_axes(src, dst, order, channel, picked), affine, padded=True)


@lru_cache(maxsize=1024)
def _reorder_axes(
    src: Spec, dst: Spec, order: Shape | None, channel: int | None, picked: Selection | None
) -> tuple[Axis, ...]:
    picked = picked or select(src.shape)
    if order is None:
        order = tuple(range(len(dst.shape)))
        if src.layout and dst.layout:
            axis_of = dict(zip(src.layout.axes, picked.result_axes, strict=True))
            order = tuple(axis for letter in dst.layout.axes if (axis := axis_of[letter]) is not None)
    walks = list(zip(picked.result_axes, tracks(src, picked.ranges), strict=True))
    dropped = [Axis(1, track, STILL) for axis, track in walks if axis is None]
    track_of = dict(walks)  # which lacks the axes that the index adds
    return *dropped, *(
        Axis(picked.shape[axis], track_of.get(axis, STILL), track, Track(1) if axis == channel else STILL)
        for axis, track in zip(order, tracks(dst), strict=True)
    )


def plan_gather(src: Spec, picked: Selection, dtype: DType) -> MapPlan:
    """Write the selected elements, densely and in logical order."""
    steps = dense_steps(picked.shape)
    axes, rows = _selection_axes(src, picked, steps), None
    if picked.rows is not None:
        places = _row_places(np.arange(picked.rows.size), picked.rows.shape, steps)
        rows = Rows(axes.pop(0).src.offset(picked.rows.reshape(-1)), places)
    return _plan(src.dtype, dtype, axes, rows=rows)


def plan_scatter(src: Spec, dst: Spec, picked: Selection, affine: Affine | None = None) -> MapPlan:
    """Write the unblocked `src`, broadcast as NumPy does, to the selected elements."""
    steps = _broadcast_steps(src.shape, picked.shape)
    axes, rows = _selection_axes(dst, picked, steps), None
    if picked.rows is not None:
        targets, order = _grouped(picked.rows.reshape(-1), dst.shape[0])
        if affine is None and (repeated := targets[1:] == targets[:-1]).any():  # the last assignment to a row wins
            last = np.flatnonzero(np.append(~repeated, True))
            targets, order = targets[last], order[last]
        rows = Rows(_row_places(order, picked.rows.shape, steps), axes.pop(0).src.offset(targets))
    return _plan(src.dtype, dst.dtype, [Axis(axis.extent, axis.dst, axis.src) for axis in axes], affine, rows)


def plan_broadcast(src: Spec, dst: Spec, affine: Affine | None = None) -> MapPlan:
    """As `plan_scatter`, to every element."""
    return _plan(src.dtype, dst.dtype, _broadcast_axes(src.shape, dst), affine)


@lru_cache(maxsize=1024)
def _broadcast_axes(shape: Shape, dst: Spec) -> tuple[Axis, ...]:
    axes = _selection_axes(dst, select(dst.shape), _broadcast_steps(shape, dst.shape))
    return tuple(Axis(axis.extent, axis.dst, axis.src) for axis in axes)


def _grouped(rows: Array, extent: int) -> tuple[Array, Array]:
    """The rows with their repeats side by side and in turn, and the position that each had.

    Marking off rows shows that they are distinct in far less time than a sort takes, unless they are sparse.
    """
    order = np.arange(len(rows))
    if (rows[1:] >= rows[:-1]).all():
        return rows, order
    if extent <= _SPARSE * len(rows):
        marks = np.zeros(extent, bool)
        marks[rows] = True
        if np.count_nonzero(marks) == len(rows):
            return rows, order
    # A stable argsort, ten times as fast: each row carries its position in its low bits.
    bits = (len(rows) - 1).bit_length()  # at most 22, which leaves room for trillions of rows
    keys: Array = rows << bits
    keys |= order
    keys.sort()
    np.bitwise_and(keys, (1 << bits) - 1, out=order)
    keys >>= bits
    return keys, order


def _row_places(positions: Array, shape: Shape, steps: Shape) -> Array:
    """Turns flat positions in an index of that shape, in place, into offsets in an array that has these steps."""
    walked = [(extent, step) for extent, step in zip(shape, steps, strict=False) if extent > 1]
    if all(outer == extent * step for (_, outer), (extent, step) in itertools.pairwise(walked)):
        positions *= walked[-1][1] if walked else 0
    elif len(positions):  # the array is broadcast along only some of the index's axes
        indices = np.unravel_index(positions, shape)
        positions[:] = sum(index * step for index, step in zip(indices, steps, strict=False))
    return positions


def plan_clear_padding(spec: Spec) -> MapPlan:
    """Copy one element, a zero, to all of the padding."""
    *outer, block = spec.storage_shape
    split = spec.split_axis
    assert split is not None
    used = spec.shape[split] % block or block
    axes = [Axis(extent, STILL, Track(step)) for extent, step in zip(outer, spec.steps, strict=False)]
    axes[split] = Axis(min(outer[split], 1), STILL, Track(spec.steps[split], start=outer[split] - 1))
    return _plan(spec.dtype, spec.dtype, [*axes, Axis(block - used, STILL, Track(1, start=used))])


def plan_bytes(nbytes: int, *, start: int = 0, repeat: bool = False) -> MapPlan:
    """Copy the first `nbytes` of `src` to byte `start` of `dst`, or with `repeat` its first 8 bytes over
    and over, which is for zeros."""
    unit = np.dtype(f"u{math.gcd(nbytes, start, 8)}")
    axis = Axis(nbytes // unit.itemsize, STILL if repeat else Track(1), Track(1, start // unit.itemsize))
    return _plan(unit, unit, [axis])


def _selection_axes(spec: Spec, picked: Selection, steps: Shape) -> list[Axis]:
    """Axes that walk the tensor as `src`, and an array with these `steps` as `dst`."""
    return [
        Axis(len(positions), track, STILL if result_axis is None else Track(steps[result_axis]))
        for positions, track, result_axis in zip(
            picked.ranges, tracks(spec, picked.ranges), picked.result_axes, strict=True
        )
    ]


def _broadcast_steps(shape: Shape, target: Shape) -> Shape:
    extra = len(shape) - len(target)
    fitted = shape[extra:] if extra > 0 else (1,) * -extra + shape
    if math.prod(shape[: max(extra, 0)]) != 1 or any(
        extent not in (1, wanted) for extent, wanted in zip(fitted, target, strict=True)
    ):
        raise InvalidArgumentError(f"an array of shape {shape} does not broadcast to shape {target}")
    return tuple(0 if extent == 1 else step for extent, step in zip(fitted, dense_steps(fitted), strict=True))


def _plan(
    src: DType,
    dst: DType,
    axes: Sequence[Axis],
    affine: Affine | None = None,
    rows: Rows | None = None,
    *,
    padded: bool = False,
) -> MapPlan:
    words = 1
    if affine is None and src == dst:
        unit = math.gcd(src.itemsize, 8)
        words, src = src.itemsize // unit, np.dtype(f"u{unit}")
        dst = src
    if rows is not None and words > 1:
        rows = Rows(rows.src * words, rows.dst * words)
    boxes = () if rows is not None and not len(rows.src) else _boxes(tuple(axes), words, padded)
    return MapPlan(src, dst, boxes, affine, rows)


@lru_cache(maxsize=1024)
def _boxes(axes: tuple[Axis, ...], words: int, padded: bool) -> tuple[Box, ...]:
    boxes = cover(axes, padded=padded)
    return boxes if words == 1 else tuple(part for box in boxes for part in _in_words(box, words))


def _in_words(box: Box, words: int) -> list[Box]:
    """The same copy, where each element is several machine words: text, or complex128."""
    *outer, run = box.shape
    joined = run == 1 or box.src.strides[-1] == box.dst.strides[-1] == 1
    if box.pad and not joined:  # padding follows the innermost run, which is now one element's words
        src, dst = (Walk(w.offset + (run - 1) * w.strides[-1], w.strides) for w in (box.src, box.dst))
        parts = (box._replace(shape=(*outer, run - 1), pad=0), Box((*outer, 1), src, dst, box.tag, box.pad))
        return [piece for part in parts for piece in _in_words(part, words)]
    shape = (*outer, run * words) if joined else (*box.shape, words)
    src, dst = (
        Walk(walk.offset * words, (*(stride * words for stride in walk.strides[: len(shape) - 1]), 1))
        for walk in (box.src, box.dst)
    )
    return [Box(shape, src, dst, Walk(0, (0,) * len(shape)), box.pad * words)]
