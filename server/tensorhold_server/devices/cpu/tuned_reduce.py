"""Fits a sweep to one of the two reduction kernels, by the sweep's own numbers alone."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorhold._shared.dtypes import FLOAT64, INT64, Array
from tensorhold._shared.sizes import round_up
from tensorhold_server.devices.cpu.kernels.library import Kernel
from tensorhold_server.devices.cpu.kernels.recipes import (
    MAX_CHUNK,
    MAX_STRIP,
    NEAR,
    VECTOR_BYTES,
    Fold,
    Loop,
    floor_power,
)
from tensorhold_server.plan.boxes import Walk
from tensorhold_server.plan.reduce import Sweep
from tensorhold_server.plan.states import State

_FIELD_BYTES = 8
_ITEM_ELEMENTS = 1 << 16
_ENOUGH_ITEMS = 16
_MIN_CHUNK = 1024  # shorter chunks cost more to merge than they gain from more cores


class ReduceLaunch(NamedTuple):
    recipe: Fold
    nest: tuple[Loop, ...]

    def run(self, kernel: Kernel, sweep: Sweep, src: Array) -> State:
        values = Walk(sweep.offset, (sweep.stride, *sweep.strides)).view(src, (sweep.length, *sweep.shape))
        moments, wide = (INT64, FLOAT64, FLOAT64), sweep.wide
        dtypes = {
            "argmin": (wide, INT64),
            "argmax": (wide, INT64),
            "moments": moments,
            "stats": (*moments, wide, wide, INT64),
        }.get(sweep.kind, (wide,))
        fields = np.empty((len(dtypes), -(-sweep.length // self.nest[-2].block), *sweep.shape), INT64)
        nbytes = values.nbytes + fields.nbytes
        kernel.run(self.nest, nbytes, values.ctypes.data, fields.ctypes.data, fields[0].nbytes)
        return tuple(field.view(dtype) for field, dtype in zip(fields, dtypes, strict=True))


def fit_reduce(sweep: Sweep) -> ReduceLaunch | None:
    return _fit(sweep._replace(offset=0))


@lru_cache(maxsize=1024)
def _fit(sweep: Sweep) -> ReduceLaunch | None:
    size, length = sweep.dtype.itemsize, sweep.length
    loops = _kept_loops(sweep)
    # Runs that interleave, such as the channels of pixels, share their vectors.
    interleaved = bool(loops) and loops[-1].src == size and loops[-1].extent <= sweep.stride
    width = loops[-1].extent if interleaved else 1
    lanes = max(VECTOR_BYTES // size, 16)
    if sweep.stride <= NEAR and length * width >= NEAR // (2 if interleaved else 1):
        if interleaved:
            loops.pop()
        # Several vectors at a step hide latency, but a short run cannot pay for combining them.
        most = 64 if size == 1 or (size == 2 and sweep.kind not in ("moments", "stats")) else 32
        depth = floor_power(min(length, min(max(length * width // 4, 16), most) // width))
        recipe = Fold(sweep.kind, sweep.dtype, sweep.wide, True, depth, sweep.stride, width, 1)
        runs = loops.pop() if loops else Loop(1, 1, 1, 0, 0)
        chunk = MAX_CHUNK
        runs = runs._replace(block=max(_ITEM_ELEMENTS // (length * width), 1))
    elif loops and loops[-1].src <= NEAR * size:
        runs = loops.pop()
        depth, width = 1, floor_power(min(runs.extent, lanes))
        recipe = Fold(sweep.kind, sweep.dtype, sweep.wide, False, 1, 0, width, runs.src // size)
        strips = -(-runs.extent // MAX_STRIP)
        runs = runs._replace(step=width, block=round_up(-(-runs.extent // strips), width))
        chunks = -(-_ENOUGH_ITEMS // (strips * math.prod(loop.extent for loop in loops)))
        chunk = min(max(-(-length // chunks), _MIN_CHUNK), MAX_CHUNK)
    else:
        return None
    swept = Loop(length, depth, chunk, sweep.stride * size, math.prod(sweep.shape) * _FIELD_BYTES)
    return ReduceLaunch(recipe, (*loops, swept, runs))


def _kept_loops(sweep: Sweep) -> list[Loop]:
    """The sweep's `shape`, with neighbouring axes joined where they are evenly strided."""
    loops: list[Loop] = []
    out = _FIELD_BYTES
    for extent, stride in zip(reversed(sweep.shape), reversed(sweep.strides), strict=True):
        if loops and stride * sweep.dtype.itemsize == loops[0].src * loops[0].extent:
            loops[0] = loops[0]._replace(extent=loops[0].extent * extent)
        else:
            loops.insert(0, Loop(extent, 1, 1, stride * sweep.dtype.itemsize, out))
        out *= extent
    return loops
