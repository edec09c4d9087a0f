"""Fits a box to the map kernel: the kernel key of its tile, and the arguments of a call."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple

from tensorhold._common.tensor.dtypes import FLOAT16, FLOAT32, INT64, DType, is_extended, is_float, is_number
from tensorhold_server.devices.cpu.jit.calls import KernelCall, LinkedKernel, Reach, Region, packed, reach_of, tabulate
from tensorhold_server.devices.cpu.jit.kernel_keys import NEAR, VECTOR_BYTES, MoveKey, TiledLoop
from tensorhold_server.devices.cpu.tiling import can_stream, choose_tile, nest_loops, plan_prefetch
from tensorhold_server.plan.boxes import Box
from tensorhold_server.plan.map import Combine, MapPlan

_ADDRESSES = struct.Struct("6q")


class MapLaunch(NamedTuple):
    key: MoveKey
    nest: tuple[TiledLoop, ...]
    items: int
    table: bytes  # of the nest
    settings: bytes  # the arguments that every call has
    reaches: tuple[Reach, ...]  # in `src`, `dst` and the affine's tables
    nbytes: int  # that it touches, for each row

    def call(self, kernel: LinkedKernel, plan: MapPlan, src: Region, dst: Region) -> KernelCall:
        """The plan must outlive the call, which has the addresses of its rows."""
        key, nest, items, table, settings, (src_reach, dst_reach, tag_reach), nbytes = self
        src_rows = dst_rows = 0
        if rows := plan.rows:
            assert all(each.dtype == INT64 and each.flags.c_contiguous for each in rows)
            src_rows, dst_rows = rows.src.ctypes.data, rows.dst.ctypes.data
            src_reach, dst_reach = src_reach.shifted(rows.src), dst_reach.shifted(rows.dst)
            items, table = tabulate((*nest[:-2], nest[-2]._replace(extent=len(rows.src)), nest[-1]))
            nbytes *= len(rows.src)
        source, target = src_reach.within(*src), dst_reach.within(*dst)
        assert not key.streams or target % VECTOR_BYTES == 0  # as every span is
        tables, scale, bias = b"", 0, 0
        if affine := plan.affine:  # its tables are equally long, and come last among the arguments
            scale = tag_reach.within(_ADDRESSES.size + len(settings) + len(table), affine.scale.nbytes)
            bias = scale + affine.scale.nbytes
            tables = affine.scale.tobytes() + (b"" if affine.bias is None else affine.bias.tobytes())
            tables += bytes(-len(tables) % 8)
        addresses = _ADDRESSES.pack(source, target, scale, bias, src_rows, dst_rows)
        return kernel, items, nbytes, addresses + settings + table + tables


def fit_map(plan: MapPlan, box: Box, *, in_place: bool = False) -> MapLaunch | None:
    compute = None if plan.affine is None else plan.affine.compute
    combine = plan.affine.combine if plan.affine is not None and plan.affine.bias is None else None
    once, indexed = combine is not None or in_place, plan.rows is not None
    return _fit(box, plan.src_dtype, plan.dst_dtype, compute, combine, once, indexed)


@lru_cache(maxsize=1024)
def _fit(
    box: Box, src: DType, dst: DType, compute: DType | None, combine: Combine | None, once: bool, indexed: bool
) -> MapLaunch | None:
    if not _casts_exactly(src, dst, compute) or (box.pad and box.shape[-1] + box.pad > VECTOR_BYTES):
        return None
    tile = choose_tile(box, src.itemsize, dst.itemsize, both_sides=not (once or indexed))
    sizes = src.itemsize, dst.itemsize, 0 if compute is None else compute.itemsize
    walks = box.src, box.dst, box.tag
    strides = [[stride * size for stride in walk.strides] for walk, size in zip(walks, sizes, strict=True)]

    # The kernel key has only the axes that the tile spans, so that boxes of any rank share it.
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
    key = MoveKey(
        src, dst, compute, combine, once, streams, shape, near[0], near[1], near[2], box.pad, stepped, indexed
    )

    loops = [TiledLoop(box.shape[a], tile[a], tile[a], *(walk[a] for walk in strides)) for a in looped]
    rows = TiledLoop(0, 1, 1, *sizes[:2]) if indexed else None  # as long as each call's rows
    nest = nest_loops(loops, rows, math.prod(shape) * max(sizes[:2]))
    *ahead, lines = plan_prefetch(box, tile, key, nest)
    tiled = nest[-1].extent - (nest[-1].extent % nest[-1].step if once else 0)
    settings = packed(tiled, *ahead, *(walk[axis] for walk in strides for axis in axes))
    shapes = box.shape, (*box.shape[:-1], box.shape[-1] + box.pad), box.shape
    reaches = tuple(map(reach_of, walks, shapes, sizes))
    nbytes = math.prod(shapes[0]) * src.itemsize + math.prod(shapes[1]) * dst.itemsize
    return MapLaunch(key._replace(lines=lines), nest, *tabulate(nest), settings, reaches, nbytes)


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
