"""NumPy runs any plan, block by block, so that temporaries stay small and every core helps."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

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
_TILE_BYTES = 1 << 20  # of a map, whose several passes then find it in the cache
_FEW_LANES, _MANY_RUNS = 7, 2048
_SHORT_RUN_BYTES = 256
_CROSSED_ROWS, _FAR_BYTES = 64, 1024  # a transpose reads so many rows at once, if they lie at least that far apart
_COMBINE = {"add": np.add, "multiply": np.multiply, "divide": np.divide}

Tile: TypeAlias = tuple[slice, ...]


def map_box(plan: MapPlan, box: Box, src: Array, dst: Array) -> None:
    if plan.rows is not None:
        _map_rows(plan.rows, plan.affine, box, src, dst)
        return
    source, target, affine = box.src.view(src, box.shape), box.dst.view(dst, box.shape), plan.affine
    *outer, run = box.shape
    # Clearing whole runs before they are written is faster than clearing only their padding, unless they are read.
    reads_dst = np.may_share_memory(src, dst) or (affine is not None and affine.bias is None)
    cleared = box.dst.view(dst, (*outer, run + box.pad))[..., run if reads_dst else 0 :]
    if plan.mode == "copy":
        source, target = _in_wider_elements(source, target)
    if affine is not None:
        scale = box.tag.view(affine.scale, box.shape)
        other = target if affine.bias is None else box.tag.view(affine.bias, box.shape)

    def map_tile(tile: Tile) -> None:
        if box.pad:
            cleared[tile[:-1]].view(np.uint8).fill(0)
        for part in _by_lane(tile, source.shape):
            if affine is None:
                target[part] = cast(source[part], target.dtype)
            else:
                _affine(source[part], scale[part], other[part], affine.combine, target[part])

    size = max(source.itemsize, target.itemsize * (run + box.pad) // run, affine.compute.itemsize if affine else 0)
    parallel.run(map_tile, _tiles(source, max(_TILE_BYTES // size, run if box.pad else 1)))


def _in_wider_elements(source: Array, target: Array) -> tuple[Array, Array]:
    """NumPy pays for each run of a copy, and for each element of a strided one. So a short run becomes one element."""
    nbytes = source.shape[-1] * source.itemsize
    if nbytes > _SHORT_RUN_BYTES or not source.strides[-1] == target.strides[-1] == source.itemsize:
        return source, target
    wider = np.dtype(f"V{nbytes if nbytes > 16 else math.gcd(nbytes, 16)}")
    return source.view(wider), target.view(wider)


def _tiles(source: Array, limit: int) -> Iterable[Tile]:
    """Tiles in the order of `dst`. A transpose's are narrow, so that the rows that each reads stay in the cache."""
    *outer, run = source.shape
    if run <= 4 * _CROSSED_ROWS or abs(source.strides[-1]) < _FAR_BYTES:
        return tiles(source.shape, limit)
    return (
        (*tile, *rows) for tile in tiles(outer, max(limit // _CROSSED_ROWS, 1)) for rows in tiles((run,), _CROSSED_ROWS)
    )


def _by_lane(tile: Tile, shape: Shape) -> list[Tile]:
    """NumPy's inner loop runs along the last axis. Where that is very short, a pass for each position is faster."""
    if shape[-1] > _FEW_LANES or math.prod(shape[:-1]) < _MANY_RUNS:
        return [tile]
    return [(*tile[:-1], slice(lane, lane + 1)) for lane in range(tile[-1].start, tile[-1].stop)]


@np.errstate(all="ignore")
def _affine(values: Array, scale: Array, other: Array, combine: Combine, out: Array) -> None:
    product: Array = values.astype(scale.dtype, order="C")  # as `dst` lies
    product *= scale
    result = out if out.dtype == scale.dtype else product
    _COMBINE[combine](other.astype(scale.dtype, copy=False), product, out=result)
    if result is not out:
        out[...] = cast(result, out.dtype)


def _map_rows(rows: Rows, affine: Affine | None, box: Box, src: Array, dst: Array) -> None:
    # With a leading axis of stride 1, a row's offset is its index.
    source, target = (
        Walk(walk.offset, (1, *walk.strides)).view(array, (int(offsets.max()) + 1, *box.shape))
        for walk, array, offsets in ((box.src, src, rows.src), (box.dst, dst, rows.dst))
    )

    def map_tile(tile: Tile) -> None:
        origin: Any = (rows.src[tile[0]], *tile[1:])
        place: Any = (rows.dst[tile[0]], *tile[1:])
        values = source[origin]
        if affine is None:
            target[place] = cast(values, dst.dtype)
        elif repeats:
            with np.errstate(all="ignore"):
                _COMBINE[affine.combine].at(target, place, values.astype(affine.compute) * affine.scale[0])
        else:
            _affine(values, affine.scale, old := target[place], affine.combine, old)
            target[place] = old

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
