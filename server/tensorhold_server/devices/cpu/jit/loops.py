"""The loops of the kernels, for numba. Each does work items `first` to `last` of a nest of `TiledLoop`s.

The steps that they call are only declared here: `moves` and `folds` write them for each kernel key.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic, register_jitable

from tensorhold_server.devices.cpu.jit.kernel_keys import MAX_STRIP, VECTOR_BYTES, TiledLoop

Table: TypeAlias = Any  # a pointer to int64s

_INT, _TABLE = numba.int64, numba.types.CPointer(numba.int64)
_STATE_BYTES = 64  # the most that one lane needs
_AHEAD = 4096  # bytes to prefetch along one stream


def _step(name: str, *arguments: object) -> Any:
    binding.add_symbol(name, 1)  # numba insists on linking its own copy of a loop, which never runs
    return numba.types.ExternalFunction(name, _INT(*arguments))


move_tile = _step("move_tile", _TABLE, _INT, _INT, _INT, _INT, _INT, _INT)
move_one = _step("move_one", _TABLE, _INT, _INT, _INT, _INT, _INT, _INT)
fetch_line = _step("fetch_line", _TABLE, _INT)
begin = _step("begin", _TABLE, _INT, _INT)
seek = _step("seek", _TABLE, _INT, _INT)
fold = _step("fold", _TABLE, _INT, _INT, _INT, _INT)
fold_rest = _step("fold_rest", _TABLE, _INT, _INT, _INT, _INT, _INT)
finish = _step("finish", _TABLE, _INT, _INT, _INT, _INT, _INT)


def _stack_space(typing_context: object) -> object:
    def generate(context: Any, builder: Any, signature: object, arguments: object) -> object:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(ir.IntType(8), (MAX_STRIP + VECTOR_BYTES) * _STATE_BYTES))
        space.align = VECTOR_BYTES
        return builder.bitcast(space, context.get_value_type(_TABLE))

    return _TABLE(), generate


new_states = intrinsic(_stack_space)


def _loop(nest: Table, axis: int) -> TiledLoop:
    at = axis * 6
    return TiledLoop(nest[at], nest[at + 1], nest[at + 2], nest[at + 3], nest[at + 4], nest[at + 5])


def _block(loop: TiledLoop, item: int) -> tuple[int, int, int]:
    """Where the item's block of this loop starts and stops, and the item's number for the outer loops."""
    blocks = (loop.extent + loop.block - 1) // loop.block
    outer = item // blocks
    start = (item - outer * blocks) * loop.block
    return start, min(start + loop.block, loop.extent), outer


def _locate(nest: Table, rank: int, item: int) -> tuple[int, int, int, int, int, int, int]:
    """An item's blocks of the two inner loops, and its offsets from the others."""
    j_start, j_stop, item = _block(_loop(nest, rank - 1), item)
    i_start, i_stop, item = _block(_loop(nest, rank - 2), item)
    src = dst = tag = 0
    for axis in range(rank - 3, -1, -1):
        loop = _loop(nest, axis)
        at, _, item = _block(loop, item)
        at = min(at, loop.extent - loop.step)
        src, dst, tag = src + at * loop.src, dst + at * loop.dst, tag + at * loop.tag
    return i_start, i_stop, j_start, j_stop, src, dst, tag


def _begin(states: Table, slot: int, at: int, stride: int, count: int) -> None:
    begin(states, slot, at)
    for position in range(count):
        if seek(states, slot, at + position * stride):
            break


for _helper in (_loop, _block, _locate, _begin):
    register_jitable(error_model="numpy")(_helper)


def move_tiles(
    first: int, last: int, nest: Table, rank: int, src: int, dst: int, scale: int, bias: int, strides: Table,
    tiled: int, src_ahead: int, dst_ahead: int, indexed: int, lines: int, src_rows: Table, dst_rows: Table,
) -> None:  # fmt: skip
    """Tiles cover the inner loop up to `tiled`, and prefetch so many bytes ahead.

    If `indexed`, the loop around it runs over row offsets, and tiles prefetch that many rows ahead.
    In a transpose, each tile also prefetches so many `lines` of the next item, in the order that they lie in.
    """
    rows, run = _loop(nest, rank - 2), _loop(nest, rank - 1)
    for item in range(first, last):
        i, i_stop, j_start, j_stop, src_at, dst_at, tag_at = _locate(nest, rank, item)
        next_row = row_bytes = fetched = 0
        if lines:
            next_i, next_stop, next_j, _, next_at, _, _ = _locate(nest, rank, item + 1)
            next_row, row_bytes = src + next_at + next_i * rows.src + next_j * run.src, (next_stop - next_i) * rows.src
        if indexed:  # repeats of a row belong to the item that has the first of them
            while 0 < i < i_stop and dst_rows[i] == dst_rows[i - 1]:
                i += 1
            while i < i_stop < rows.extent and dst_rows[i_stop] == dst_rows[i_stop - 1]:
                i_stop += 1
        while i < i_stop:
            from_row = to_row = row = min(i, rows.extent - rows.step)
            if indexed:
                from_row, to_row, later = src_rows[row], dst_rows[row], min(row + indexed, rows.extent - 1)
                src_ahead = (src_rows[later] - from_row) * rows.src
                dst_ahead = (dst_rows[later] - to_row) * rows.dst
            source, target = src + src_at + from_row * rows.src, dst + dst_at + to_row * rows.dst
            tag, j = tag_at + row * rows.tag, j_start
            while j < min(j_stop, tiled):
                at = min(j, tiled - run.step)
                here, there, entry = source + at * run.src, target + at * run.dst, tag + at * run.tag
                move_tile(strides, here, there, scale + entry, bias + entry, src_ahead, dst_ahead)
                j += run.step
                for _ in range(lines):
                    fetch_line(strides, next_row + fetched)
                    fetched += VECTOR_BYTES
                    if fetched >= row_bytes:
                        next_row, fetched = next_row + run.src, 0
            for at in range(j, j_stop):
                here, there, entry = source + at * run.src, target + at * run.dst, tag + at * run.tag
                move_one(strides, here, there, scale + entry, bias + entry, 0, 0)
            i += rows.step


def fold_along(first: int, last: int, nest: Table, rank: int, src: int, out: int, field_bytes: int) -> None:
    """Reduce each run by itself, with the lanes along it."""
    longest, runs = _loop(nest, rank - 2), _loop(nest, rank - 1)
    states = new_states()
    for item in range(first, last):
        start, stop, j_start, j_stop, src_at, out_at, _ = _locate(nest, rank, item)
        count, target = stop - start, out + out_at + start // longest.block * longest.dst
        for j in range(j_start, j_stop):
            run = src + src_at + start * longest.src + j * runs.src
            _begin(states, 0, run, longest.src, count)
            done, final = 0, count - longest.step
            while done <= final:
                fold(states, 0, run + done * longest.src, done, _AHEAD)
                done += longest.step
            if done < count:
                fold_rest(states, 0, run + final * longest.src, final, _AHEAD, done)
            finish(states, 0, target + j * runs.dst, field_bytes, start, count)


def fold_across(first: int, last: int, nest: Table, rank: int, src: int, out: int, field_bytes: int) -> None:
    """Reduce a strip of columns a step of rows at a time, with a lane for each column."""
    longest, columns = _loop(nest, rank - 2), _loop(nest, rank - 1)
    states = new_states()
    for item in range(first, last):
        start, stop, j_start, j_stop, src_at, out_at, _ = _locate(nest, rank, item)
        count, target = stop - start, out + out_at + start // longest.block * longest.dst
        slots = (j_stop - j_start + columns.step - 1) // columns.step
        if min((j_stop - j_start) * columns.src, longest.src) > _AHEAD // 2:  # each row is a stream
            ahead = 2 * _AHEAD // longest.step
        else:
            ahead = max(longest.step * longest.src, _AHEAD)
        bottom = 0
        while bottom < count:
            top, bottom = bottom, min(bottom + longest.step, count)
            for slot in range(slots):
                j = min(j_start + slot * columns.step, columns.extent - columns.step)
                column = src + src_at + start * longest.src + j * columns.src
                if top == 0:
                    _begin(states, slot, column, longest.src, count)
                for row in range(top, bottom):
                    fold(states, slot, column + row * longest.src, row, ahead)
                if bottom == count:
                    finish(states, slot, target + j * columns.dst, field_bytes, start, count)


@cache
def lowered(loop: Callable[..., None]) -> tuple[str, str]:
    """A loop's LLVM IR, and the name of its C entry point."""
    *arguments, _ = loop.__annotations__.values()
    signature = numba.void(*(_INT if kind is int else _TABLE for kind in arguments))
    compiled = numba.cfunc(signature, error_model="numpy")(loop)
    return compiled.inspect_llvm(), compiled.native_name
