"""From a sweep to launches: one that reads the tensor, then a few that merge its states.

The chunks depend on the sweep alone and merge in a fixed order, so every run gives the same bits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from tensorhold._shared.dtypes import FLOAT64, INT64, DType
from tensorhold._shared.sizes import round_up
from tensorhold_server.devices.gpu.program import (
    CODES,
    MAX_ITEMS,
    THREADS,
    TYPE_CODES,
    VECTOR_BYTES,
    Kernel,
    Launch,
    Loop,
    ceil_div,
    power_below,
)
from tensorhold_server.plan.reduce import Sweep

_STATE = ("kind", "wide_type", "fields")
_READER = (*_STATE, "src_type", "vector")
ROW_REDUCE = Kernel(
    "row_reduce",
    ("states", "tally"),
    _READER,
    ("chunks", "outputs", "length", "stride", "chunk_length", "lane_bits"),
)
COLUMN_REDUCE = Kernel(
    "column_reduce",
    ("states", "tally"),
    _READER,
    ("chunks", "outputs", "columns", "pitch", "stride", "column_stride", "full_turns", "last_cells"),
)
MERGE_STATES = Kernel("merge_states", ("states",), _STATE, ("chunks", "outputs", "src_chunks"))

_ROW_THREADS, _COLUMN_THREADS = 1 << 20, 1 << 18  # enough to fill the largest GPUs
_LOADS = 32  # by one thread, before another chunk is worth its state
_FAN_IN = 32
_HOST_STATES = 2048  # the host merges this many faster than another launch would
_MOST_TALLIES = {"moments": 8, "stats": 4}  # that fit in one thread's registers


class Stage(NamedTuple):
    launch: Launch
    chunks: int  # that it leaves for each output


def state_types(sweep: Sweep) -> tuple[DType, ...]:
    """The types of a state's fields, each of 8 bytes."""
    match sweep.kind:
        case "argmin" | "argmax":
            return sweep.wide, INT64
        case "moments":
            return INT64, FLOAT64, FLOAT64
        case "stats":
            return INT64, FLOAT64, FLOAT64, sweep.wide, sweep.wide, INT64
    return (sweep.wide,)


@lru_cache(maxsize=1024)
def sweep_stages(sweep: Sweep) -> tuple[Stage, ...]:
    outputs = math.prod(sweep.shape)
    common = {
        "kind": CODES[sweep.kind],
        "wide_type": TYPE_CODES[sweep.wide],
        "fields": len(state_types(sweep)),
        "outputs": outputs,
        "dst": 0,
        "tag": 0,
    }
    loops = _output_loops(sweep)
    across = loops and (loops[-1].src < sweep.stride or sweep.length == 1)
    reader = {**common, "src": sweep.offset, "src_type": TYPE_CODES[sweep.dtype], "stride": sweep.stride}
    stages = [(_columns if across else _rows)(sweep, loops, reader)]
    while (before := stages[-1].chunks) > 1 and before * outputs > _HOST_STATES:
        chunks = ceil_div(before, _FAN_IN)
        blocks = ceil_div(chunks * outputs, THREADS)
        launch = MERGE_STATES.launch(blocks, [Loop(outputs)], src=0, chunks=chunks, src_chunks=before, **common)
        stages.append(Stage(launch, chunks))
    return tuple(stages)


def _output_loops(sweep: Sweep) -> list[Loop]:
    """The sweep's shape in as few loops as will do, with `dst` counting outputs."""
    loops: list[Loop] = []
    outputs = 1
    for extent, stride in zip(reversed(sweep.shape), reversed(sweep.strides), strict=True):
        if loops and stride == loops[0].extent * loops[0].src:
            loops[0] = loops[0]._replace(extent=loops[0].extent * extent)
        else:
            loops.insert(0, Loop(extent, stride, outputs))
        outputs *= extent
    return loops


def _rows(sweep: Sweep, loops: list[Loop], values: dict[str, int]) -> Stage:
    vector = VECTOR_BYTES // sweep.dtype.itemsize if sweep.stride == 1 else 1
    lanes = min(power_below(sweep.length // (4 * vector)), THREADS)
    wanted = ceil_div(_ROW_THREADS, values["outputs"] * lanes)
    chunk_length = max(ceil_div(sweep.length, wanted), _LOADS * lanes * vector)
    chunk_length = min(round_up(chunk_length, lanes * vector), MAX_ITEMS)
    chunks = ceil_div(sweep.length, chunk_length)
    launch = ROW_REDUCE.launch(
        ceil_div(values["outputs"] * chunks * lanes, THREADS),
        [*loops, Loop(chunks, chunk_length * sweep.stride)],
        vector=vector,
        chunks=chunks,
        length=sweep.length,
        chunk_length=chunk_length,
        lane_bits=lanes.bit_length() - 1,
        **values,
    )
    return Stage(launch, chunks)


def _columns(sweep: Sweep, loops: list[Loop], values: dict[str, int]) -> Stage:
    *outer, columns = loops
    vector = min(VECTOR_BYTES // sweep.dtype.itemsize, _MOST_TALLIES.get(sweep.kind, VECTOR_BYTES))
    vector = math.gcd(vector, sweep.offset, *(loop.src for loop in outer)) if columns.src == 1 else 1
    within_row = math.gcd(vector, sweep.stride)
    pitch = round_up(columns.extent, within_row)
    if pitch != sweep.stride:
        vector = within_row
    planes = values["outputs"] // columns.extent
    chunks = min(ceil_div(_COLUMN_THREADS * vector, planes * pitch), ceil_div(sweep.length, _LOADS))
    chunks = round_up(chunks, vector // math.gcd(vector, pitch))
    threads = chunks * pitch // vector
    launch = COLUMN_REDUCE.launch(
        ceil_div(planes * threads, THREADS),
        [*outer, Loop(threads)],
        vector=vector,
        chunks=chunks,
        columns=columns.extent,
        pitch=pitch,
        column_stride=columns.src,
        full_turns=sweep.length // chunks,
        last_cells=sweep.length % chunks * pitch,
        **values,
    )
    return Stage(launch, chunks)
