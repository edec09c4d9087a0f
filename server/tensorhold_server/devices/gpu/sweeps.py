"""The launch that reads a sweep's elements. Its chunks depend on the sweep alone, so every run gives the same bits."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div, floor_power, round_up
from tensorhold_server.devices.gpu.program import (
    MAX_ITEMS,
    THREADS,
    TYPE_CODES,
    VECTOR_BYTES,
    Kernel,
    Launch,
    Loop,
)
from tensorhold_server.plan.reduce import Sweep

# What `states.h` reads, in every kernel that includes it.
STATE_SETTINGS = ("kind", "wide_type", "fields", "result", "result_type")
STATE_SIZES = ("dst_pitch", "reduced", "divisor")

_SETTINGS, _SIZES = (*STATE_SETTINGS, "src_type", "vector"), (*STATE_SIZES, "outputs", "stride")
ROW_REDUCE = Kernel("row_reduce", ("states", "tally"), _SETTINGS, (*_SIZES, "length", "chunk_length", "lane_bits"))
COLUMN_REDUCE = Kernel(
    "column_reduce",
    ("states", "tally"),
    _SETTINGS,
    (*_SIZES, "chunks", "columns", "pitch", "column_stride", "full_turns", "last_cells"),
)

_ROW_THREADS, _COLUMN_THREADS = 1 << 20, 1 << 18  # enough to fill the largest GPUs
_LOADS = 32  # by one thread, before another chunk is worth its state
_LANE_LOADS = 4  # by one thread, before another lane is worth its state
_MOST_TAKEN = 1 << 15  # elements in one tally, so that the sums and ranks of bytes fit 32 bits
_MOST_TALLIES = {"moments": 8, "stats": 4}  # that fit in one thread's registers


class Reader(NamedTuple):
    """It leaves dense states, of shape `(chunks, *sweep.shape)`."""

    chunks: int
    launch: Callable[..., Launch]  # given `dst` and the values that `states.h` reads


def reader_of(sweep: Sweep) -> Reader:
    loops = [Loop(*loop) for loop in sweep.output_loops()]
    across = loops and (loops[-1].src < sweep.stride or sweep.length == 1)
    chunks, launch = (_columns if across else _rows)(sweep, loops)
    source = {"src": sweep.offset, "src_type": TYPE_CODES[sweep.dtype], "stride": sweep.stride, "tag": 0}
    return Reader(chunks, partial(launch, outputs=math.prod(sweep.shape), **source))


def _rows(sweep: Sweep, loops: list[Loop]) -> Reader:
    outputs = math.prod(sweep.shape)
    vector = VECTOR_BYTES // sweep.dtype.itemsize if sweep.stride == 1 else 1
    lanes = floor_power(min(sweep.length // (_LANE_LOADS * vector), THREADS, MAX_ITEMS // outputs))
    wanted = ceil_div(_ROW_THREADS, outputs * lanes)
    chunk_length = max(ceil_div(sweep.length, wanted), _LOADS * lanes * vector)
    chunk_length = min(round_up(chunk_length, lanes * vector), _MOST_TAKEN * lanes)
    chunks = ceil_div(sweep.length, chunk_length)
    launch = partial(
        ROW_REDUCE.launch,
        ceil_div(outputs * chunks * lanes, THREADS),
        [*loops, Loop(chunks, chunk_length * sweep.stride, outputs)],
        vector=vector,
        length=sweep.length,
        chunk_length=chunk_length,
        lane_bits=lanes.bit_length() - 1,
    )
    return Reader(chunks, launch)


def _columns(sweep: Sweep, loops: list[Loop]) -> Reader:
    *outer, columns = loops
    vector = min(VECTOR_BYTES // sweep.dtype.itemsize, _MOST_TALLIES.get(sweep.kind, VECTOR_BYTES))
    vector = math.gcd(vector, sweep.offset, *(loop.src for loop in outer)) if columns.src == 1 else 1
    within_row = math.gcd(vector, sweep.stride)
    pitch = round_up(columns.extent, within_row)
    if pitch != sweep.stride:
        vector = within_row
    planes = math.prod(loop.extent for loop in outer)
    chunks = min(ceil_div(_COLUMN_THREADS * vector, planes * pitch), ceil_div(sweep.length, _LOADS))
    chunks = round_up(max(chunks, ceil_div(sweep.length, _MOST_TAKEN)), vector // math.gcd(vector, pitch))
    threads = chunks * pitch // vector
    launch = partial(
        COLUMN_REDUCE.launch,
        ceil_div(planes * threads, THREADS),
        [*outer, Loop(threads)],
        vector=vector,
        chunks=chunks,
        columns=columns.extent,
        pitch=pitch,
        column_stride=columns.src,
        full_turns=sweep.length // chunks,
        last_cells=sweep.length % chunks * pitch,
    )
    return Reader(chunks, launch)
