"""Fits a sweep to one of the two reduction kernels, by the sweep's own numbers alone."""

import math
from functools import lru_cache
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div, floor_power, round_up
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.cpu.jit.calls import Call, Kernel, Reach, Region, reach_of, run_together
from tensorhold_server.devices.cpu.jit.recipes import MAX_CHUNK, MAX_STRIP, NEAR, VECTOR_BYTES, Fold, Loop
from tensorhold_server.devices.cpu.states import State, empty_state
from tensorhold_server.plan.boxes import Walk
from tensorhold_server.plan.reduce import ReducePlan, Sweep, single_sweep

_FIELD_BYTES = 8
_LANES = 16  # of float32 or int32, in a vector
_ENOUGH_ITEMS = 32
_FEW_ROWS, _LONG_ROW_BYTES = 64, 64 << 10
_LEAST_CHUNK_BYTES = 1024  # of one column; shorter chunks cost more to merge than they gain from more cores


class ReduceLaunch(NamedTuple):
    recipe: Fold
    nest: tuple[Loop, ...]

    @property
    def chunk(self) -> int:
        """The positions of the sweep that share a state."""
        return self.nest[-2].block

    def run(self, kernel: Kernel, sweep: Sweep, src: Region) -> State:
        state = empty_state(sweep, ceil_div(sweep.length, self.chunk))
        self.write(kernel, sweep, src, state[0], state[0].nbytes)
        return state

    def write(self, kernel: Kernel, sweep: Sweep, src: Region, out: int | Array, field_bytes: int) -> None:
        source = _reach(sweep).within(*src)
        nbytes = sweep.length * math.prod(sweep.shape) * sweep.dtype.itemsize + field_bytes
        run_together([Call(kernel, self.nest, nbytes, source, out, field_bytes)])


@lru_cache(maxsize=1024)
def fit_finished(plan: ReducePlan) -> tuple[Sweep, ReduceLaunch] | None:
    """A launch that writes the result itself, where no states need merging."""
    ddof = plan.reduced - plan.divisor
    sweep = single_sweep(plan) if plan.kind != "stats" and ddof in (0, 1) else None  # each ddof is a kernel
    if sweep is None or (launch := fit_reduce(sweep)) is None or launch.chunk < sweep.length:
        return None
    dtype = plan.results[0].dtype
    nest = tuple(loop._replace(dst=loop.dst // _FIELD_BYTES * dtype.itemsize) for loop in launch.nest)
    divides, takes_root = plan.op in ("mean", "var", "std"), plan.op == "std"
    recipe = launch.recipe._replace(result=dtype, divides=divides, ddof=int(ddof), takes_root=takes_root)
    return sweep, ReduceLaunch(recipe, nest)


@lru_cache(maxsize=1024)
def _reach(sweep: Sweep) -> Reach:
    walk = Walk(sweep.offset, (sweep.stride, *sweep.strides))
    return reach_of(walk, (sweep.length, *sweep.shape), sweep.dtype.itemsize)


def fit_reduce(sweep: Sweep) -> ReduceLaunch | None:
    return _fit(sweep._replace(offset=0))


@lru_cache(maxsize=1024)
def _fit(sweep: Sweep) -> ReduceLaunch | None:
    size = sweep.dtype.itemsize
    loops = [Loop(extent, 1, 1, stride * size, step * _FIELD_BYTES) for extent, stride, step in sweep.output_loops()]
    # Runs that interleave, such as the channels of pixels, share their vectors.
    interleaved = bool(loops) and loops[-1].src == size and loops[-1].extent <= sweep.stride
    width = loops[-1].extent if interleaved else 1
    if sweep.stride <= NEAR and sweep.length * width >= (_LANES // 2 if size >= 4 else _LANES):
        return _along(sweep, loops[:-1] if interleaved else loops, width)
    if loops and loops[-1].src <= NEAR * size:
        return _across(sweep, loops)
    return None


def _along(sweep: Sweep, loops: list[Loop], width: int) -> ReduceLaunch:
    size, elements = sweep.dtype.itemsize, sweep.length * width
    # Several vectors at a step hide latency, if their states fit in registers and the run is long enough
    # to pay for combining them.
    most = 4 * _LANES if size == 1 or (size == 2 and sweep.kind not in ("moments", "stats")) else 2 * _LANES
    depth = floor_power(min(sweep.length, min(max(elements // 4, _LANES), most) // width))
    *outer, runs = loops or [Loop(1, 1, 1, 0, 0)]
    nest = *outer, _swept(sweep, depth, MAX_CHUNK), runs._replace(block=max(MAX_CHUNK // elements, 1))
    return ReduceLaunch(Fold(sweep.kind, sweep.dtype, sweep.wide, True, depth, sweep.stride, width, 1), nest)


def _across(sweep: Sweep, loops: list[Loop]) -> ReduceLaunch:
    size, (*outer, columns) = sweep.dtype.itemsize, loops
    width = floor_power(min(columns.extent, max(VECTOR_BYTES // size, _LANES)))
    strips = ceil_div(columns.extent, MAX_STRIP)
    strip = columns._replace(step=width, block=round_up(ceil_div(columns.extent, strips), width))
    wanted = _ENOUGH_ITEMS // (strips * math.prod(loop.extent for loop in outer))
    chunks = max(min(wanted, sweep.length * size // _LEAST_CHUNK_BYTES), 1)
    nest = *outer, _swept(sweep, _rows_at_once(sweep), min(ceil_div(sweep.length, chunks), MAX_CHUNK)), strip
    recipe = Fold(sweep.kind, sweep.dtype, sweep.wide, False, 1, 0, width, columns.src // size)
    return ReduceLaunch(recipe, nest)


def _rows_at_once(sweep: Sweep) -> int:
    """Memory serves two streams faster than many, but the states are then loaded and stored more often."""
    large = sweep.kind in ("argmin", "argmax", "moments", "stats")
    light = sweep.kind in ("min", "max") or (sweep.dtype.itemsize >= 4 and not large)
    return 2 if light and sweep.length <= _FEW_ROWS and sweep.stride * sweep.dtype.itemsize >= _LONG_ROW_BYTES else 16


def _swept(sweep: Sweep, step: int, chunk: int) -> Loop:
    """Its stride in the states is that between chunks."""
    states = math.prod(sweep.shape) * _FIELD_BYTES
    return Loop(sweep.length, step, chunk, sweep.stride * sweep.dtype.itemsize, states)
