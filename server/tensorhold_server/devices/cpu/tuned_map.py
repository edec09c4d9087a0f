"""Fits a box to the map kernel: the recipe of its tile, and the arguments of a call."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorhold._shared.dtypes import FLOAT16, FLOAT32, Array, DType, is_extended, is_float, is_number
from tensorhold._shared.spec import Shape
from tensorhold_server.devices.cpu.kernels.calls import Call, Kernel
from tensorhold_server.devices.cpu.kernels.recipes import NEAR, VECTOR_BYTES, Loop, Move
from tensorhold_server.devices.cpu.tiling import Prefetch, can_stream, choose_tile, nest_loops, plan_prefetch
from tensorhold_server.plan.boxes import Box, Walk
from tensorhold_server.plan.map import MapPlan

_NO_SHIFT = np.zeros(1, np.int64)


class MapLaunch(NamedTuple):
    recipe: Move
    nest: tuple[Loop, ...]
    strides: Array  # of the tile, in bytes
    ahead: Prefetch

    def call(self, kernel: Kernel, plan: MapPlan, box: Box, src: Array, dst: Array) -> Call:
        *outer, rows, run = self.nest
        src_rows = dst_rows = _NO_SHIFT
        if plan.rows is not None:
            src_rows, dst_rows = (np.ascontiguousarray(offsets, np.int64) for offsets in plan.rows)
            rows = rows._replace(extent=len(src_rows))
        source = _view(src, box.src, box.shape, src_rows)
        target = _view(dst, box.dst, (*box.shape[:-1], box.shape[-1] + box.pad), dst_rows)
        assert not self.recipe.streams or target.ctypes.data % VECTOR_BYTES == 0  # as every span is
        scale, bias = (
            0 if table is None else _view(np.ascontiguousarray(table), box.tag, box.shape)
            for table in plan.affine or (None, None)
        )
        nbytes = len(src_rows) * (source.nbytes + target.nbytes)
        tiled = run.extent - run.extent % run.step if self.recipe.once else run.extent
        arguments = source, target, scale, bias, self.strides, tiled, *self.ahead, src_rows, dst_rows
        return Call(kernel, (*outer, rows, run), nbytes, *arguments)


def _view(flat: Array, walk: Walk, shape: Shape, shifts: Array = _NO_SHIFT) -> Array:
    """Kernels check no bounds, so NumPy does that here."""
    if shifts is not _NO_SHIFT:
        for shift in (shifts.min(), shifts.max()):
            Walk(walk.offset + int(shift), walk.strides).view(flat, shape)
    return walk.view(flat, shape)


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
    tile = choose_tile(box, src.itemsize, dst.itemsize, both_sides=not (once or indexed))
    sizes = src.itemsize, dst.itemsize, 0 if compute is None else compute.itemsize
    walks = box.src, box.dst, box.tag
    strides = [[stride * size for stride in walk.strides] for walk, size in zip(walks, sizes, strict=True)]

    # The recipe has only the axes that the tile spans, so that boxes of any rank share it.
    last = len(tile) - 1
    axes = [axis for axis, extent in enumerate(tile) if extent > 1 or (box.pad and axis == last)] or [last]
    looped = [axis for axis, extent in enumerate(tile) if extent < box.shape[axis]]
    stepped = axes.index(looped[-1]) if once and looped and looped[-1] in axes else None
    near = [
        tuple(walk.strides[axis] * bool(size) if abs(walk.strides[axis]) <= NEAR else None for axis in axes)
        for walk, size in zip(walks, sizes, strict=True)
    ]
    shape = tuple(tile[axis] for axis in axes)
    streams = not (once or indexed) and can_stream(box, tile, dst.itemsize)
    recipe = Move(src, dst, compute, adds, once, streams, shape, near[0], near[1], near[2], box.pad, stepped)

    loops = [Loop(box.shape[a], tile[a], tile[a], *(walk[a] for walk in strides)) for a in looped]
    rows = Loop(0, 1, 1, *sizes[:2]) if indexed else None  # as long as each call's rows
    nest = nest_loops(loops, rows, math.prod(shape) * max(sizes[:2]))
    tile_strides = np.array(strides, np.int64)[:, axes].copy()
    return MapLaunch(recipe, nest, tile_strides, plan_prefetch(box, tile, recipe, nest, indexed=indexed))


def _casts_exactly(src: DType, dst: DType, compute: DType | None) -> bool:
    """Kernels reach the narrow floats through float32, and compute on integers only with integers."""
    if not (is_number(src) and is_number(dst)):
        return False
    if compute is not None and not is_float(compute) and (is_float(src) or is_float(dst)):
        return False
    result = src if compute is None else compute
    return (
        not (dst == FLOAT16 or is_extended(dst))
        or result == FLOAT32
        or result.itemsize <= 2
        or (dst == FLOAT16 and not is_float(result))
    )
