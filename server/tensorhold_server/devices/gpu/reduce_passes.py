"""The launch that reads a pass's elements. Its chunks depend on the pass alone, so every run gives the same bits."""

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
    KernelTemplate,
    Launch,
    Loop,
)
from tensorhold_server.plan.reduce import ReducePass

# What `states.h` reads, in every kernel that includes it.
STATE_SETTINGS = ("kind", "wide_type", "fields", "result", "result_type")
STATE_SIZES = ("dst_pitch", "reduced", "divisor")

_SETTINGS, _SIZES = (*STATE_SETTINGS, "src_type", "vector"), (*STATE_SIZES, "outputs", "stride")
ROW_REDUCE = KernelTemplate(
    "row_reduce", ("states", "accumulator"), _SETTINGS, (*_SIZES, "length", "chunk_length", "lane_bits")
)
COLUMN_REDUCE = KernelTemplate(
    "column_reduce",
    ("states", "accumulator"),
    _SETTINGS,
    (*_SIZES, "chunks", "columns", "pitch", "column_stride", "full_rounds", "last_cells"),
)

_ROW_THREADS, _COLUMN_THREADS = 1 << 20, 1 << 18  # enough to fill the largest GPUs
_LOADS = 32  # by one thread, before another chunk is worth its state
_LANE_LOADS = 4  # by one thread, before another lane is worth its state
_MOST_TAKEN = 1 << 15  # elements in one accumulator, so that the sums and ranks of bytes fit 32 bits
_MOST_ACCUMULATORS = {"moments": 8, "stats": 4}  # that fit in one thread's registers


class Reader(NamedTuple):
    """It leaves dense states, of shape `(chunks, *pass.shape)`."""

    chunks: int
    launch: Callable[..., Launch]  # given `dst` and the values that `states.h` reads


def reader_of(reduce_pass: ReducePass) -> Reader:
    loops = [Loop(*loop) for loop in reduce_pass.output_loops()]
    across = loops and (loops[-1].src < reduce_pass.stride or reduce_pass.length == 1)
    chunks, launch = (_columns if across else _rows)(reduce_pass, loops)
    source = {
        "src": reduce_pass.offset,
        "src_type": TYPE_CODES[reduce_pass.dtype],
        "stride": reduce_pass.stride,
        "tag": 0,
    }
    return Reader(chunks, partial(launch, outputs=math.prod(reduce_pass.shape), **source))


def _rows(reduce_pass: ReducePass, loops: list[Loop]) -> Reader:
    outputs = math.prod(reduce_pass.shape)
    vector = VECTOR_BYTES // reduce_pass.dtype.itemsize if reduce_pass.stride == 1 else 1
    lanes = floor_power(min(reduce_pass.length // (_LANE_LOADS * vector), THREADS, MAX_ITEMS // outputs))
    wanted = ceil_div(_ROW_THREADS, outputs * lanes)
    chunk_length = max(ceil_div(reduce_pass.length, wanted), _LOADS * lanes * vector)
    chunk_length = min(round_up(chunk_length, lanes * vector), _MOST_TAKEN * lanes)
    chunks = ceil_div(reduce_pass.length, chunk_length)
    launch = partial(
        ROW_REDUCE.launch,
        ceil_div(outputs * chunks * lanes, THREADS),
        [*loops, Loop(chunks, chunk_length * reduce_pass.stride, outputs)],
        vector=vector,
        length=reduce_pass.length,
        chunk_length=chunk_length,
        lane_bits=lanes.bit_length() - 1,
    )
    return Reader(chunks, launch)


def _columns(reduce_pass: ReducePass, loops: list[Loop]) -> Reader:
    *outer, columns = loops
    vector = min(VECTOR_BYTES // reduce_pass.dtype.itemsize, _MOST_ACCUMULATORS.get(reduce_pass.kind, VECTOR_BYTES))
    vector = math.gcd(vector, reduce_pass.offset, *(loop.src for loop in outer)) if columns.src == 1 else 1
    within_row = math.gcd(vector, reduce_pass.stride)
    pitch = round_up(columns.extent, within_row)
    if pitch != reduce_pass.stride:
        vector = within_row
    planes = math.prod(loop.extent for loop in outer)
    chunks = min(ceil_div(_COLUMN_THREADS * vector, planes * pitch), ceil_div(reduce_pass.length, _LOADS))
    chunks = round_up(max(chunks, ceil_div(reduce_pass.length, _MOST_TAKEN)), vector // math.gcd(vector, pitch))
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
        full_rounds=reduce_pass.length // chunks,
        last_cells=reduce_pass.length % chunks * pitch,
    )
    return Reader(chunks, launch)
