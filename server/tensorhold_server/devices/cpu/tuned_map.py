"""Fits a box to the map kernel: a tile that reads and writes whole cache lines, and the loops around it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorhold._shared.dtypes import EXTENDED, FLOAT16, FLOAT32, Array, DType, is_float, is_number
from tensorhold_server.devices.cpu.kernels.library import Kernel
from tensorhold_server.devices.cpu.kernels.recipes import NEAR, VECTOR_BYTES, Loop, Move, floor_power
from tensorhold_server.plan.boxes import Box, Walk
from tensorhold_server.plan.map import MapPlan

_MAX_TILE_BYTES = 4096
_ITEM_BYTES = 128 << 10
_CROSSED_ROWS = 64  # of `src`, in an item of a transpose
_AHEAD, _AHEAD_OF_EACH = 2048, 128  # bytes to prefetch along one row, and along each of several
_ROWS_AHEAD = 32
_STREAM_BYTES = 16 << 20  # a result this large would only push everything else out of the cache


class MapLaunch(NamedTuple):
    recipe: Move
    nest: tuple[Loop, ...]
    strides: tuple[int, ...]  # of the tile, in bytes
    ahead: tuple[int, int, int]  # to prefetch: bytes of `src` and of `dst`, and indexed rows

    def run(self, kernel: Kernel, plan: MapPlan, box: Box, src: Array, dst: Array) -> None:
        *outer, rows, run = self.nest
        offsets = [np.ascontiguousarray(offsets, np.int64) for offsets in plan.rows or ()]
        count = len(offsets[0]) if offsets else 1
        if offsets:
            rows = rows._replace(extent=count)
        src_rows, dst_rows = offsets or (None, None)
        source = _address(src, box.src, box.shape, src_rows)
        target = _address(dst, box.dst, (*box.shape[:-1], box.shape[-1] + box.pad), dst_rows)
        assert target % VECTOR_BYTES == 0 or not self.recipe.streams  # spans start at cache lines
        tables = [
            None if table is None else np.ascontiguousarray(table) for table in plan.affine or (None, None)
        ]
        scale, bias = (0 if table is None else _address(table, box.tag, box.shape) for table in tables)
        operands = np.array([scale, bias, *self.strides], np.int64)
        kernel.run(
            (*outer, rows, run),
            count * math.prod(box.shape) * (src.itemsize + dst.itemsize),
            source,
            target,
            operands.ctypes.data,
            run.extent - run.extent % run.step if self.recipe.once else run.extent,
            *self.ahead,
            *([rows.ctypes.data for rows in offsets] or (0, 0)),
        )


def _address(flat: Array, walk: Walk, shape: tuple[int, ...], rows: Array | None = None) -> int:
    """Where the walk starts. Kernels check no bounds, so NumPy does that here."""
    for shift in (0,) if rows is None else (int(rows.min()), int(rows.max())):
        Walk(walk.offset + shift, walk.strides).view(flat, shape)
    return flat.ctypes.data + walk.offset * flat.itemsize


def trimmed(box: Box) -> tuple[Box, ...]:
    """A long, thin box as a body of whole tiles, which can stream, and a small rest."""
    length, *inner = box.shape
    rest = length % VECTOR_BYTES
    if not rest or length < _STREAM_BYTES // VECTOR_BYTES or math.prod(inner) > NEAR:
        return (box,)
    src, dst, tag = (
        Walk(w.offset + (length - rest) * w.strides[0], w.strides) for w in (box.src, box.dst, box.tag)
    )
    return box._replace(shape=(length - rest, *inner)), Box((rest, *inner), src, dst, tag, box.pad)


def fit_map(plan: MapPlan, box: Box, *, in_place: bool = False) -> MapLaunch | None:
    compute = None if plan.affine is None else plan.affine.compute
    adds = plan.affine is not None and plan.affine.bias is None
    once, indexed = adds or in_place, plan.rows is not None
    return _fit(box, plan.src_dtype, plan.dst_dtype, compute, adds, once, indexed)


@lru_cache(maxsize=1024)
def _fit(
    box: Box, src: DType, dst: DType, compute: DType | None, adds: bool, once: bool, indexed: bool
) -> MapLaunch | None:
    if not _casts_exactly(src, dst, compute) or (box.pad and box.shape[-1] + box.pad > VECTOR_BYTES):
        return None
    tile = _tile(box, src.itemsize, dst.itemsize, both_sides=not (once or indexed))
    sizes = src.itemsize, dst.itemsize, 0 if compute is None else compute.itemsize
    walks = box.src, box.dst, box.tag
    strides = [[stride * size for stride in walk.strides] for walk, size in zip(walks, sizes, strict=True)]
    last = len(tile) - 1
    axes = [axis for axis, extent in enumerate(tile) if extent > 1 or (box.pad and axis == last)] or [last]
    looped = [axis for axis, extent in enumerate(tile) if extent < box.shape[axis]]
    stepped = axes.index(looped[-1]) if once and looped and looped[-1] in axes else None
    near = [
        tuple(walk.strides[axis] * bool(size) if abs(walk.strides[axis]) <= NEAR else None for axis in axes)
        for walk, size in zip(walks, sizes, strict=True)
    ]
    shape = tuple(tile[axis] for axis in axes)
    streams = not (once or indexed) and _writes_whole_lines(box, tile, dst.itemsize)
    recipe = Move(src, dst, compute, adds, once, streams, shape, near[0], near[1], near[2], box.pad, stepped)
    loops = [Loop(box.shape[a], tile[a], tile[a], *(walk[a] for walk in strides)) for a in looped]
    rows = Loop(1 << 62, 1, 1, *sizes[:2]) if indexed else None
    nest = _nest(loops, rows, math.prod(shape) * max(sizes[:2]))
    ahead = (
        _AHEAD_OF_EACH if None in recipe.src else int(math.copysign(_AHEAD, nest[-1].src)),
        _AHEAD_OF_EACH if None in recipe.dst else _AHEAD,
        min(-(-_AHEAD // (math.prod(box.shape) * src.itemsize)), _ROWS_AHEAD) if indexed else 0,
    )
    return MapLaunch(recipe, nest, tuple(walk[axis] for walk in strides for axis in axes), ahead)


def _writes_whole_lines(box: Box, tile: Sequence[int], size: int) -> bool:
    """Whether a large box's tiles, the overlapping ones too, start and end all their rows at cache lines."""
    row, edges = 1, [box.dst.offset]
    for axis in reversed(range(len(tile))):
        stride = box.dst.strides[axis]
        if stride == row and (stride <= NEAR or tile[axis] == 1):
            row *= tile[axis] + box.pad * (axis == len(tile) - 1)
            edges.append(
                (box.shape[axis] - tile[axis]) * stride if tile[axis] > 1 or box.shape[axis] == 1 else stride
            )
        else:
            edges.append(stride)
    return math.prod(box.shape) * size >= _STREAM_BYTES and math.gcd(row, *edges) * size % VECTOR_BYTES == 0


def _casts_exactly(src: DType, dst: DType, compute: DType | None) -> bool:
    """Kernels reach the narrow floats through float32, and compute on integers only with integers."""
    if not (is_number(src) and is_number(dst)):
        return False
    if compute is not None and not is_float(compute) and (is_float(src) or is_float(dst)):
        return False
    result = src if compute is None else compute
    return (
        dst not in (FLOAT16, *EXTENDED)
        or result == FLOAT32
        or result.itemsize <= 2
        or (dst == FLOAT16 and not is_float(result))
    )


def _tile(box: Box, src_size: int, dst_size: int, *, both_sides: bool) -> list[int]:
    """An extent for each axis: short axes whole, and of the next as much as fills a vector."""
    tile = [1] * len(box.shape)
    last = len(tile) - 1
    if box.pad:
        tile[last] = box.shape[last]

    def grow(order: Sequence[int], lanes: int) -> None:
        for axis in order:
            if box.shape[axis] < NEAR and box.shape[axis] <= lanes:
                tile[axis] = box.shape[axis]
            else:
                room = _MAX_TILE_BYTES // max(src_size, dst_size) * tile[axis] // math.prod(tile)
                tile[axis] = max(tile[axis], _step(box.shape[axis], min(lanes, room)))
            # A short axis of odd length takes as many vectors as it has elements, so that all are full.
            extent = tile[axis] + box.pad * (axis == last)
            lanes //= math.gcd(extent, lanes) if axis == order[0] else min(floor_power(extent), lanes)
            if lanes == 1 or tile[axis] < box.shape[axis]:
                return

    grow(range(last, -1, -1), VECTOR_BYTES // min(src_size, dst_size))
    if both_sides:
        moving = [axis for axis, stride in enumerate(box.src.strides) if stride]
        order = sorted(moving, key=lambda axis: abs(box.src.strides[axis]))
        if order and abs(box.src.strides[order[0]]) <= NEAR:
            grow(order, VECTOR_BYTES // src_size)
    return tile


def _step(extent: int, most: int) -> int:
    """A power of two whose last, overlapping step repeats little work."""
    step = floor_power(min(extent, most))
    return NEAR if step > NEAR and -extent % step > extent // 2 else step


def _nest(loops: list[Loop], rows: Loop | None, tile_bytes: int) -> tuple[Loop, ...]:
    """The two inner loops follow `dst` and `src`, in blocks that stay in the cache."""
    single = Loop(1, 1, 1, 0, 0)
    run = loops.pop() if loops else single
    if rows is None:
        rows = min(reversed(loops), key=lambda loop: abs(loop.src) or math.inf, default=single)
        loops = [loop for loop in loops if loop is not rows]
    tiles = max(_ITEM_BYTES // tile_bytes, 1)
    crossing = 0 < abs(rows.src) < abs(run.src) and rows.extent < 1 << 62
    across = min(max(_CROSSED_ROWS // run.step, 1) if crossing else tiles, -(-run.extent // run.step))
    down = max(tiles // across, 1)
    return *loops, rows._replace(block=down * rows.step), run._replace(block=across * run.step)
