"""Fits a pass to one of the two reduction kernels, by the pass's own numbers alone."""

import math
from functools import lru_cache
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div, floor_power, round_up
from tensorhold_server.devices.cpu.jit.calls import (
    LinkedKernel,
    Reach,
    Region,
    packed,
    reach_of,
    run_together,
    tabulate,
)
from tensorhold_server.devices.cpu.jit.kernel_keys import MAX_CHUNK, MAX_STRIP, NEAR, VECTOR_BYTES, FoldKey, TiledLoop
from tensorhold_server.devices.cpu.states import State, empty_state
from tensorhold_server.plan.boxes import Walk
from tensorhold_server.plan.reduce import ReducePass, ReducePlan, single_pass

_FIELD_BYTES = 8
_LANES = 16  # of float32 or int32, in a vector
_ENOUGH_ITEMS = 32
_FEW_ROWS, _LONG_ROW_BYTES = 64, 64 << 10
_LEAST_CHUNK_BYTES = 1024  # of one column; shorter chunks cost more to merge than they gain from more cores


class ReduceLaunch(NamedTuple):
    key: FoldKey
    nest: tuple[TiledLoop, ...]

    @property
    def chunk(self) -> int:
        """The positions of the pass that share a state."""
        return self.nest[-2].block

    def run(self, kernel: LinkedKernel, reduce_pass: ReducePass, src: Region) -> State:
        state = empty_state(reduce_pass, ceil_div(reduce_pass.length, self.chunk))
        self.write(kernel, reduce_pass, src, state[0].ctypes.data, state[0].nbytes)
        return state

    def write(self, kernel: LinkedKernel, reduce_pass: ReducePass, src: Region, out: int, field_bytes: int) -> None:
        source = _reach(reduce_pass).within(*src)
        nbytes = reduce_pass.length * math.prod(reduce_pass.shape) * reduce_pass.dtype.itemsize + field_bytes
        items, table = tabulate(self.nest)
        run_together([(kernel, items, nbytes, packed(source, out, field_bytes) + table)])


@lru_cache(maxsize=1024)
def fit_finished(plan: ReducePlan) -> tuple[ReducePass, ReduceLaunch] | None:
    """A launch that writes the result itself, where no states need merging."""
    ddof = plan.reduced - plan.divisor
    reduce_pass = single_pass(plan) if plan.kind != "stats" and ddof in (0, 1) else None  # each ddof is a kernel
    if reduce_pass is None or (launch := fit_reduce(reduce_pass)) is None or launch.chunk < reduce_pass.length:
        return None
    dtype = plan.results[0].dtype
    nest = tuple(loop._replace(dst=loop.dst // _FIELD_BYTES * dtype.itemsize) for loop in launch.nest)
    divides, takes_root = plan.op in ("mean", "var", "std"), plan.op == "std"
    key = launch.key._replace(result=dtype, divides=divides, ddof=int(ddof), takes_root=takes_root)
    return reduce_pass, ReduceLaunch(key, nest)


@lru_cache(maxsize=1024)
def _reach(reduce_pass: ReducePass) -> Reach:
    walk = Walk(reduce_pass.offset, (reduce_pass.stride, *reduce_pass.strides))
    return reach_of(walk, (reduce_pass.length, *reduce_pass.shape), reduce_pass.dtype.itemsize)


@lru_cache(maxsize=1024)
def fit_reduce(reduce_pass: ReducePass) -> ReduceLaunch | None:
    return _fit(reduce_pass._replace(offset=0))


@lru_cache(maxsize=1024)
def _fit(reduce_pass: ReducePass) -> ReduceLaunch | None:
    size = reduce_pass.dtype.itemsize
    loops = [
        TiledLoop(extent, 1, 1, stride * size, step * _FIELD_BYTES)
        for extent, stride, step in reduce_pass.output_loops()
    ]
    # Runs that interleave, such as the channels of pixels, share their vectors.
    interleaved = bool(loops) and loops[-1].src == size and loops[-1].extent <= reduce_pass.stride
    width = loops[-1].extent if interleaved else 1
    if reduce_pass.stride <= NEAR and reduce_pass.length * width >= (_LANES // 2 if size >= 4 else _LANES):
        return _along(reduce_pass, loops[:-1] if interleaved else loops, width)
    if loops and loops[-1].src <= NEAR * size:
        return _across(reduce_pass, loops)
    return None


def _along(reduce_pass: ReducePass, loops: list[TiledLoop], width: int) -> ReduceLaunch:
    size, elements = reduce_pass.dtype.itemsize, reduce_pass.length * width
    # Several vectors at a step hide latency, if their states fit in registers and the run is long enough
    # to pay for combining them.
    most = 4 * _LANES if size == 1 or (size == 2 and reduce_pass.kind not in ("moments", "stats")) else 2 * _LANES
    depth = floor_power(min(reduce_pass.length, min(max(elements // 4, _LANES), most) // width))
    *outer, runs = loops or [TiledLoop(1, 1, 1, 0, 0)]
    nest = *outer, _reduced_loop(reduce_pass, depth, MAX_CHUNK), runs._replace(block=max(MAX_CHUNK // elements, 1))
    return ReduceLaunch(
        FoldKey(reduce_pass.kind, reduce_pass.dtype, reduce_pass.wide, True, depth, reduce_pass.stride, width, 1), nest
    )


def _across(reduce_pass: ReducePass, loops: list[TiledLoop]) -> ReduceLaunch:
    size, (*outer, columns) = reduce_pass.dtype.itemsize, loops
    width = floor_power(min(columns.extent, max(VECTOR_BYTES // size, _LANES)))
    strips = ceil_div(columns.extent, MAX_STRIP)
    strip = columns._replace(step=width, block=round_up(ceil_div(columns.extent, strips), width))
    wanted = _ENOUGH_ITEMS // (strips * math.prod(loop.extent for loop in outer))
    chunks = max(min(wanted, reduce_pass.length * size // _LEAST_CHUNK_BYTES), 1)
    nest = (
        *outer,
        _reduced_loop(reduce_pass, _rows_at_once(reduce_pass), min(ceil_div(reduce_pass.length, chunks), MAX_CHUNK)),
        strip,
    )
    key = FoldKey(reduce_pass.kind, reduce_pass.dtype, reduce_pass.wide, False, 1, 0, width, columns.src // size)
    return ReduceLaunch(key, nest)


def _rows_at_once(reduce_pass: ReducePass) -> int:
    """Memory serves two streams faster than many, but the states are then loaded and stored more often."""
    large = reduce_pass.kind in ("argmin", "argmax", "moments", "stats")
    light = reduce_pass.kind in ("min", "max") or (reduce_pass.dtype.itemsize >= 4 and not large)
    return (
        2
        if light
        and reduce_pass.length <= _FEW_ROWS
        and reduce_pass.stride * reduce_pass.dtype.itemsize >= _LONG_ROW_BYTES
        else 16
    )


def _reduced_loop(reduce_pass: ReducePass, step: int, chunk: int) -> TiledLoop:
    """The loop along the reduced axis. Its `dst` stride is the distance between the states of two chunks."""
    states = math.prod(reduce_pass.shape) * _FIELD_BYTES
    return TiledLoop(reduce_pass.length, step, chunk, reduce_pass.stride * reduce_pass.dtype.itemsize, states)
