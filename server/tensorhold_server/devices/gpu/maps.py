"""From a map plan to launches: which kernel runs a box, and with how wide a vector."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorhold._common.sizes import ceil_div, round_up
from tensorhold._common.tensor.dtypes import UINT8, Array, DType, raw_bytes
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.devices.gpu.program import (
    CODES,
    ITEMS_PER_THREAD,
    MAX_ITEMS,
    MAX_LOOPS,
    THREADS,
    TYPE_CODES,
    VECTOR_BYTES,
    KernelTemplate,
    Launch,
    Loop,
    Mode,
)
from tensorhold_server.devices.gpu.tiling import Tiling, tiling_of
from tensorhold_server.plan.boxes import Box
from tensorhold_server.plan.map import MapPlan, Rows

_OPERATION = ("mode", "src_type", "dst_type", "compute_type", "padded")
STRIDED_MAP = KernelTemplate(
    "strided_map",
    ("map",),
    (*_OPERATION, "vector", "packed", "indexed", "tag_step"),
    ("items", "run", "src_step", "rows_start", "first_row"),
)
TILED_TRANSPOSE = KernelTemplate("tiled_transpose", ("map",), _OPERATION + Tiling.SETTINGS, Tiling.SIZES)

_LONG_RUN = 1 << 16  # elements; a longer run's odd end is worth a launch of its own


class _ElementOp(NamedTuple):
    mode: Mode
    src: DType
    dst: DType
    compute: DType

    def settings(self) -> dict[str, int]:
        return {
            "mode": CODES[self.mode],
            "src_type": TYPE_CODES[self.src],
            "dst_type": TYPE_CODES[self.dst],
            "compute_type": TYPE_CODES[self.compute],
        }


class _RowTable(NamedTuple):
    start: int = 0  # in bytes, among the tables
    rows: int = 0  # distinct ones in `dst`, or 0 if the plan has none
    src_multiple: int = 0  # every offset is a multiple of these
    dst_multiple: int = 0


def map_launches(plan: MapPlan) -> tuple[list[Launch], Array]:
    """The launches, and the bytes of the tables that they read."""
    tables: Array = np.empty(0, UINT8)
    operation = _ElementOp(plan.mode, plan.src_dtype, plan.dst_dtype, plan.dst_dtype)
    if plan.affine is not None:
        scale, bias, combine = plan.affine
        operation = operation._replace(mode=combine if bias is None else "affine", compute=scale.dtype)
        tables = raw_bytes(np.stack([scale, scale if bias is None else bias], axis=1))
    table = _RowTable()
    if plan.rows is not None and plan.boxes:
        start = round_up(len(tables), 8)
        count, entries = _row_entries(plan.rows)
        multiples = (math.gcd(int(np.bitwise_or.reduce(offsets)), VECTOR_BYTES) for offsets in plan.rows)
        table = _RowTable(start, count, *multiples)
        tables = np.concatenate([np.resize(tables, start), raw_bytes(entries)])
    return [launch for box in plan.boxes for launch in _box_launches(operation, box, table)], tables


def _row_entries(rows: Rows) -> tuple[int, Array]:
    """The number of distinct rows in `dst`, and the table that `strided_map.h` describes."""
    firsts = np.flatnonzero(np.diff(rows.dst, prepend=rows.dst[0] - 1))
    heads = np.stack([np.append(rows.dst[firsts], 0), np.append(firsts, len(rows.dst))], axis=1)
    heads[:, 1] += heads.size
    return len(firsts), np.concatenate([heads.reshape(-1), rows.src], dtype=np.int64)


@lru_cache(maxsize=1024)
def _box_launches(operation: _ElementOp, box: Box, table: _RowTable) -> tuple[Launch, ...]:
    loops = list(map(Loop, box.shape, box.src.strides, box.dst.strides, box.tag.strides))
    origin = Loop(1, box.src.offset, box.dst.offset, box.tag.offset)
    if operation.mode in ("copy", "convert"):
        loops, origin = [loop._replace(tag=0) for loop in loops], origin._replace(tag=0)
    if not table.rows and operation.mode in ("copy", "convert", "affine"):
        tiled = _tiled(*_in_wider_words(operation, origin, loops, box.pad), box.pad)
        if tiled:
            return tiled
    return tuple(_strided(operation, origin, loops, box.pad, table))


def _in_wider_words(
    operation: _ElementOp, origin: Loop, loops: list[Loop], pad: int
) -> tuple[_ElementOp, Loop, list[Loop]]:
    """A copy of short runs, such as blocks of channels, has fewer elements to shuffle in a wider type."""
    *outer, run = loops
    if operation.mode != "copy" or pad or not outer or (run.src, run.dst) != (1, 1):
        return operation, origin, loops
    steps = (step for loop in (origin, *outer) for step in (loop.src, loop.dst))
    factor = math.gcd(8 // operation.src.itemsize, run.extent, *steps)
    word = np.dtype(f"u{operation.src.itemsize * factor}")
    origin, *outer = (Loop(loop.extent, loop.src // factor, loop.dst // factor) for loop in (origin, *outer))
    runs = [run._replace(extent=run.extent // factor)] if run.extent > factor else []
    return _ElementOp("copy", word, word, word), origin, outer + runs


def _tiled(operation: _ElementOp, origin: Loop, loops: list[Loop], pad: int) -> tuple[Launch, ...]:
    loops = list(loops)
    for place, loop in enumerate(loops[:-1]):
        if loop.src == -1:  # A tile is read forwards, so flipped channels are written backwards instead.
            origin = _moved(origin, [loop], [loop.extent - 1])
            loops[place] = Loop(loop.extent, 1, -loop.dst, -loop.tag)
    tiling = tiling_of(origin, loops, pad, operation.src.itemsize, operation.dst.itemsize)
    if tiling is None:
        return ()
    values = {**operation.settings(), **tiling.values, "padded": pad > 0}
    return tuple(
        TILED_TRANSPOSE.launch(_count(part), part, src=at.src, dst=at.dst, tag=at.tag, **values)
        for at, part in _parts(origin, tiling.loops, whole=2)
    )


def _strided(operation: _ElementOp, origin: Loop, loops: list[Loop], pad: int, table: _RowTable) -> Iterator[Launch]:
    *outer, run = loops
    vector = VECTOR_BYTES // max(operation.src.itemsize, operation.dst.itemsize) if run.dst == 1 else 1
    vector = math.gcd(vector, table.dst_multiple, origin.dst, *(loop.dst for loop in outer))
    if not pad and run.extent > _LONG_RUN and (odd := run.extent % vector):
        run = run._replace(extent=run.extent - odd)
        end = _moved(origin, [run], [run.extent])
        yield from _strided(operation, end, [*outer, run._replace(extent=odd)], 0, table)
    vector = math.gcd(vector, run.extent + pad)
    aligned = math.gcd(vector, table.src_multiple, origin.src, *(loop.src for loop in outer)) == vector
    values = {
        **operation.settings(),
        "padded": pad > 0,
        "vector": vector,
        "packed": run.src == 1 and aligned and not pad,
        "indexed": table.rows > 0,
        "tag_step": run.tag,
        "run": run.extent,
        "src_step": run.src,
        "rows_start": table.start,
    }
    vectors = Loop((run.extent + pad) // vector, *(vector * step for step in run[1:]))
    for at, part in _parts(origin, [*outer, vectors], whole=int(pad > 0)):
        rows, most = max(table.rows, 1), MAX_ITEMS // _count(part)
        for first in range(0, rows, most):
            items = min(rows - first, most) * _count(part)
            blocks = ceil_div(items, THREADS * ITEMS_PER_THREAD)
            yield STRIDED_MAP.launch(
                blocks, part, src=at.src, dst=at.dst, tag=at.tag, items=items, first_row=first, **values
            )


def _parts(origin: Loop, loops: Sequence[Loop], whole: int) -> Iterator[tuple[Loop, list[Loop]]]:
    """Cut a nest to what one launch can hold. The `whole` innermost loops stay as they are."""
    limit = max(min(MAX_ITEMS, _count(loops[-MAX_LOOPS:])), _count(loops[len(loops) - whole :]))
    for tile in tiles([loop.extent for loop in loops], limit):
        part = [loop._replace(extent=piece.stop - piece.start) for loop, piece in zip(loops, tile, strict=True)]
        yield _moved(origin, loops, [piece.start for piece in tile]), part[-MAX_LOOPS:]


def _moved(origin: Loop, loops: Sequence[Loop], indices: Sequence[int]) -> Loop:
    moves = list(zip(loops, indices, strict=True))
    return Loop(1, *(origin[walk] + sum(loop[walk] * index for loop, index in moves) for walk in (1, 2, 3)))


def _count(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)
