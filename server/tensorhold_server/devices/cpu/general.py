"""NumPy runs any plan, block by block, so that temporaries stay small and every core helps."""

import math
from typing import Any

import numpy as np

from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import FLOAT64, Array, cast, is_float
from tensorhold._common.tensor.spec import Shape
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.devices.cpu.states import State, merge, stack
from tensorhold_server.plan.boxes import Box, Walk
from tensorhold_server.plan.map import Affine, Combine, MapPlan, Rows
from tensorhold_server.plan.reduce import ReducePass

_BLOCK = 1 << 17  # elements
_FEW_LANES, _MANY_RUNS = 4, 2048
_COMBINE = {"add": np.add, "multiply": np.multiply, "divide": np.divide}


def map_box(plan: MapPlan, box: Box, src: Array, dst: Array) -> None:
    if plan.rows is not None:
        _map_rows(plan.rows, plan.affine, box, src, dst)
        return
    source, target = box.src.view(src, box.shape), box.dst.view(dst, box.shape)
    affine = plan.affine

    def map_tile(tile: tuple[slice, ...]) -> None:
        for part in _by_lane(tile, box.shape):
            values = source[part]
            if affine is not None:
                other = target if affine.bias is None else box.tag.view(affine.bias, box.shape)
                values = _affine(values, box.tag.view(affine.scale, box.shape)[part], other[part], affine.combine)
            target[part] = cast(values, dst.dtype)

    parallel.run(map_tile, tiles(box.shape, _BLOCK))
    if box.pad:
        *outer, run = box.shape
        padding = Walk(box.dst.offset + run, box.dst.strides).view(dst, (*outer, box.pad))
        for part in _by_lane((slice(None),) * padding.ndim, padding.shape):
            padding[part] = 0


def _by_lane(tile: tuple[slice, ...], shape: Shape) -> list[tuple[slice, ...]]:
    """NumPy's inner loop runs along the last axis. Where that is very short, a pass for each position is faster."""
    if shape[-1] > _FEW_LANES or math.prod(shape[:-1]) < _MANY_RUNS:
        return [tile]
    return [(*tile[:-1], slice(lane, lane + 1)) for lane in range(shape[-1])]


@np.errstate(all="ignore")
def _affine(values: Array, scale: Array, other: Array, combine: Combine) -> Array:
    result: Array = values.astype(scale.dtype, order="C")  # as `dst` lies
    result *= scale
    _COMBINE[combine](other.astype(scale.dtype, copy=False), result, out=result)
    return result


def _map_rows(rows: Rows, affine: Affine | None, box: Box, src: Array, dst: Array) -> None:
    # With a leading axis of stride 1, a row's offset is its index.
    source, target = (
        Walk(walk.offset, (1, *walk.strides)).view(array, (int(offsets.max()) + 1, *box.shape))
        for walk, array, offsets in ((box.src, src, rows.src), (box.dst, dst, rows.dst))
    )

    def map_tile(tile: tuple[slice, ...]) -> None:
        origin: Any = (rows.src[tile[0]], *tile[1:])
        place: Any = (rows.dst[tile[0]], *tile[1:])
        values = source[origin]
        if affine is None:
            target[place] = cast(values, dst.dtype)
        elif repeats:
            with np.errstate(all="ignore"):
                _COMBINE[affine.combine].at(target, place, values.astype(affine.compute) * affine.scale[0])
        else:
            target[place] = cast(_affine(values, affine.scale, target[place], affine.combine), dst.dtype)

    repeats = affine is not None and bool((rows.dst[1:] == rows.dst[:-1]).any())
    work = tiles((len(rows.src), *box.shape), _BLOCK)
    if repeats:
        for tile in work:
            map_tile(tile)
    else:
        parallel.run(map_tile, work)


def reduce(reduce_pass: ReducePass, src: Array) -> State:
    values = reduce_pass.view(src)
    rows = max(_BLOCK // math.prod(reduce_pass.shape), 1)
    if reduce_pass.length <= rows:
        with np.errstate(all="ignore"):
            return tuple(field[np.newaxis] for field in block_state(reduce_pass, values, 0))
    starts = range(0, reduce_pass.length, rows)
    group = -(-len(starts) // 16)  # blocks to a chunk: a few chunks, however long the pass
    chunks: dict[int, State] = {}

    @np.errstate(all="ignore")
    def reduce_chunk(first: int) -> None:
        for start in starts[first : first + group]:
            state = block_state(reduce_pass, values[start : start + rows], start)
            if first in chunks:
                state = merge(reduce_pass.kind, stack([chunks[first], state]), (0,))
            chunks[first] = state

    parallel.run(reduce_chunk, range(0, len(starts), group))
    return stack([chunks[first] for first in sorted(chunks)])


def block_state(reduce_pass: ReducePass, block: Array, start: int) -> State:
    values = block.astype(reduce_pass.wide)
    match reduce_pass.kind:
        case "asum":
            return (np.abs(values).sum(0),)
        case "sumsq":
            return (np.square(values).sum(0),)
        case "argmin":
            return values.min(0), values.argmin(0) + start
        case "argmax":
            return values.max(0), values.argmax(0) + start
        case "moments":
            mean = values.mean(0)
            return np.full(reduce_pass.shape, len(values)), mean, np.square(values - mean).sum(0)
        case "stats":
            return _stats(values)
    return merge(reduce_pass.kind, (values,), (0,))


def _stats(values: Array) -> State:
    finite = np.isfinite(values)
    count = finite.sum(0)
    mean = values.sum(0, FLOAT64, where=finite) / np.maximum(count, 1)
    m2 = np.square(values - mean).sum(0, where=finite)
    if not is_float(values.dtype):
        return count, mean, m2, values.min(0), values.max(0), np.zeros_like(count)
    least, most = values.min(0, where=finite, initial=np.inf), values.max(0, where=finite, initial=-np.inf)
    return count, mean, m2, least, most, np.isnan(values).sum(0)
