"""How a box is cut into tiles that read and write whole cache lines, and in what order they are visited."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div, floor_power
from tensorhold_server.devices.cpu.jit.kernel_keys import NEAR, VECTOR_BYTES, MoveKey, TiledLoop
from tensorhold_server.plan.boxes import Box, Walk

_MAX_TILE_BYTES = 4096
_ITEM_BYTES = 128 << 10
_CROSSED_ROWS = 128  # of `src`, in a work item of a transpose
_STREAM_BYTES = 16 << 20  # a result this large would only push everything else out of the cache
_AHEAD, _AHEAD_OF_EACH = 8192, 128  # bytes to prefetch along one row, and along each of several
_SHORT_BYTES = 64 << 10
_INDEXED_BYTES, _INDEXED_ROWS = 2048, 32  # to prefetch of indexed rows, and the most of them


class Prefetch(NamedTuple):
    src: int  # bytes ahead of the tile
    dst: int
    rows: int  # indexed rows ahead, in place of those
    lines: int  # of the next work item, for each tile of a transpose


def trimmed(box: Box) -> tuple[Box, ...]:
    """A long, thin box as a body of whole tiles, which can stream, and a small rest."""
    length, *inner = box.shape
    rest = length % VECTOR_BYTES
    if not rest or length < _STREAM_BYTES // VECTOR_BYTES or math.prod(inner) > NEAR:
        return (box,)
    src, dst, tag = (Walk(w.offset + (length - rest) * w.strides[0], w.strides) for w in (box.src, box.dst, box.tag))
    return box._replace(shape=(length - rest, *inner)), Box((rest, *inner), src, dst, tag, box.pad)


def choose_tile(box: Box, src_size: int, dst_size: int, *, both_sides: bool) -> list[int]:
    """An extent for each axis: short axes whole, and of the next as much as fills a vector."""
    tile = [1] * len(box.shape)
    last, limit = len(tile) - 1, _MAX_TILE_BYTES // max(src_size, dst_size)
    if box.pad:
        tile[last] = box.shape[last]

    def grow(order: Sequence[int], lanes: int) -> None:
        for axis in order:
            most = min(lanes, limit * tile[axis] // math.prod(tile))
            whole = box.shape[axis] < NEAR and box.shape[axis] <= most
            tile[axis] = max(tile[axis], box.shape[axis] if whole else _step(box.shape[axis], most))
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


def nest_loops(loops: list[TiledLoop], rows: TiledLoop | None, tile_bytes: int) -> tuple[TiledLoop, ...]:
    """The two inner loops follow `dst` and `src`, in blocks that stay in the cache. `rows` is indexed."""
    single = TiledLoop(1, 1, 1, 0, 0)
    run = loops.pop() if loops else single
    crossing = False
    if rows is None:
        rows = min(reversed(loops), key=lambda loop: abs(loop.src) or math.inf, default=single)
        loops = [loop for loop in loops if loop is not rows]
        crossing = 0 < abs(rows.src) < abs(run.src)
    tiles = max(_ITEM_BYTES // tile_bytes, 1)
    across = min(max(_CROSSED_ROWS // run.step, 1) if crossing else tiles, ceil_div(run.extent, run.step))
    down = max(tiles // across, 1)
    return *loops, rows._replace(block=down * rows.step), run._replace(block=across * run.step)


def plan_prefetch(box: Box, tile: Sequence[int], move: MoveKey, nest: Sequence[TiledLoop]) -> Prefetch:
    """The hardware follows only a few long rows by itself, and not far enough ahead."""
    size, (rows, run) = move.src_dtype.itemsize, nest[-2:]
    if move.indexed:
        return Prefetch(0, 0, min(-(-_INDEXED_BYTES // (math.prod(box.shape) * size)), _INDEXED_ROWS), 0)
    dst = _AHEAD_OF_EACH if None in move.dst else _AHEAD
    if 0 < rows.src * rows.step <= VECTOR_BYTES < run.src:
        return Prefetch(_AHEAD_OF_EACH, dst, 0, -(-math.prod(tile) * size // VECTOR_BYTES))
    reach = size * sum(abs(stride) * (extent - 1) for stride, extent in zip(box.src.strides, tile, strict=True))
    if None not in move.src or reach < abs(run.src) * run.step:  # tiles follow one another
        row_bytes = abs(run.src) * run.extent
        if 0 < row_bytes < min(abs(rows.src), _AHEAD):  # as in a crop, where what follows a row is not wanted
            return Prefetch(rows.src * ceil_div(_AHEAD // 2, row_bytes), dst, 0, 0)
        return Prefetch(int(math.copysign(_AHEAD, run.src)), dst, 0, 0)
    # Short rows end before a prefetch along them pays, so ask for the next set of them.
    return Prefetch(rows.src if 0 < rows.src <= _SHORT_BYTES else _AHEAD_OF_EACH, dst, 0, 0)


def can_stream(box: Box, tile: Sequence[int], size: int) -> bool:
    """Whether a large box's tiles, the overlapping ones too, start and end all their rows at cache lines."""
    row, edges = 1, [box.dst.offset]
    for axis in reversed(range(len(tile))):
        stride = box.dst.strides[axis]
        if stride == row and (stride <= NEAR or tile[axis] == 1):
            row *= tile[axis] + box.pad * (axis == len(tile) - 1)
            last_start = (box.shape[axis] - tile[axis]) * stride
            edges.append(stride if tile[axis] == 1 < box.shape[axis] else last_start)
        else:
            edges.append(stride)
    return math.prod(box.shape) * size >= _STREAM_BYTES and math.gcd(row, *edges) * size % VECTOR_BYTES == 0
