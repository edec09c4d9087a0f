"""The loops of the kernels. Each does work items `first` to `last` of a nest of `TiledLoop`s."""

from typing import NamedTuple

from tensorhold_server.devices.cpu.jit.access import prefetch_line
from tensorhold_server.devices.cpu.jit.folds import States
from tensorhold_server.devices.cpu.jit.kernel_keys import MAX_STRIP, VECTOR_BYTES, FoldKey, MoveKey, TiledLoop
from tensorhold_server.devices.cpu.jit.moves import move_tile
from tensorhold_server.devices.cpu.jit.scalars import WORD, Int, Variable, if_, range_, while_

_AHEAD = 4096  # bytes to prefetch along one stream


class _LoadedLoop(NamedTuple):
    """A `TiledLoop`, as a kernel reads it."""

    extent: Int
    step: Int
    block: Int
    src: Int
    dst: Int
    tag: Int

    def locate(self, item: Int) -> tuple[Int, Int, Int]:
        """Where the item's block of this loop starts and stops, and the item's number for the outer loops."""
        blocks = (self.extent + self.block - 1) // self.block
        outer = item // blocks
        start = (item - outer * blocks) * self.block
        return start, (start + self.block).min(self.extent), outer


class _Item(NamedTuple):
    """A work item's blocks of the two inner loops, and its offsets from the others."""

    i_start: Int
    i_stop: Int
    j_start: Int
    j_stop: Int
    src: Int
    dst: Int
    tag: Int


class _Nest:
    """The number of loops, and then the loops, innermost first."""

    def __init__(self, address: Int) -> None:
        self._rank, self._loops = address[0], address + WORD
        self.run, self.rows = self._loop(0), self._loop(1)

    def _loop(self, depth: Int | int) -> _LoadedLoop:
        fields = len(TiledLoop._fields)
        return _LoadedLoop(*(self._loops + depth * (fields * WORD)).words(fields))

    def locate(self, number: Int) -> _Item:
        j_start, j_stop, number = self.run.locate(number)
        i_start, i_stop, number = self.rows.locate(number)
        left, offsets = Variable(number), [Variable(number.constant(0)) for _ in range(3)]
        for depth in range_(2, self._rank):
            loop = self._loop(depth)
            start, _, outer = loop.locate(left)
            left.set(outer)
            at = start.min(loop.extent - loop.step)
            for offset, stride in zip(offsets, (loop.src, loop.dst, loop.tag), strict=True):
                offset.set(offset + at * stride)
        return _Item(i_start, i_stop, j_start, j_stop, *offsets)


def move_tiles(key: MoveKey, first: Int, last: Int, arguments: Int) -> None:
    """Its arguments are as `MapLaunch.call` gives them. Tiles prefetch so many bytes ahead.

    In an `indexed` kernel, the loop around the inner one runs over row offsets, and tiles prefetch `rows_ahead`.
    In a transpose, each tile also prefetches so many `lines` of the next item, in the order that they lie in.
    """
    src, dst, scale, bias, src_rows, dst_rows, tiled, src_ahead, dst_ahead, rows_ahead, *strides = arguments.words(
        count := 10 + 3 * len(key.shape)
    )
    scale, bias, nest = arguments + scale, arguments + bias, _Nest(arguments + count * WORD)
    rows, run = nest.rows, nest.run
    for number in range_(first, last):
        item = nest.locate(number)
        i_start, i_stop = _with_repeats(item, dst_rows, rows.extent) if key.indexed else item[:2]
        if key.lines:
            later = nest.locate(number + 1)
            next_row = Variable(src + later.src + later.i_start * rows.src + later.j_start * run.src)
            row_bytes, fetched = (later.i_stop - later.i_start) * rows.src, Variable(number.constant(0))
        for i in range_(i_start, i_stop, rows.step):
            from_row = to_row = row = i.min(rows.extent - rows.step)
            if key.indexed:
                from_row, to_row, coming = src_rows[row], dst_rows[row], (row + rows_ahead).min(rows.extent - 1)
                src_ahead, dst_ahead = (src_rows[coming] - from_row) * rows.src, (dst_rows[coming] - to_row) * rows.dst
            source, target = src + item.src + from_row * rows.src, dst + item.dst + to_row * rows.dst
            tag = item.tag + row * rows.tag
            starts = (source, run.src), (target, run.dst), (scale + tag, run.tag), (bias + tag, run.tag)
            for j in range_(item.j_start, item.j_stop.min(tiled), run.step):
                at = j.min(tiled - run.step)
                move_tile(key, strides, [start + at * stride for start, stride in starts], (src_ahead, dst_ahead))
                if key.lines:
                    for _ in range_(0, at.constant(key.lines)):
                        prefetch_line(at.builder, (next_row + fetched).value, level=2)
                        ends = row_bytes <= fetched + VECTOR_BYTES
                        next_row.set(next_row + ends.where(run.src, 0))
                        fetched.set(ends.where(0, fetched + VECTOR_BYTES))
            if key.stepped is not None:
                thin = key._replace(shape=(*key.shape[: key.stepped], 1, *key.shape[key.stepped + 1 :]))
                for at in range_(item.j_start.max(tiled), item.j_stop):
                    move_tile(thin, strides, [start + at * stride for start, stride in starts], None)


def _with_repeats(item: _Item, dst_rows: Int, count: Int) -> tuple[Int, Int]:
    """The item's rows, given that repeats of a row belong to the item that has the first of them."""

    def repeats(row: Int) -> Int:
        return dst_rows[row.min(count - 1)].equals(dst_rows[(row - 1).max(0)]) & (row > 0)

    start, stop = Variable(item.i_start), Variable(item.i_stop)
    with while_(start, lambda row: (row < item.i_stop) & repeats(row)):
        start.set(start + 1)
    with while_(stop, lambda row: (start < row) & (row < count) & repeats(row)):
        stop.set(stop + 1)
    return start, stop


def fold_along(key: FoldKey, first: Int, last: Int, arguments: Int) -> None:
    """Reduce each run by itself, with the lanes along it. Its arguments are as `ReduceLaunch.write` gives them."""
    (src, out, field_bytes), nest = arguments.words(3), _Nest(arguments + 3 * WORD)
    longest, runs, states = nest.rows, nest.run, States(key, src)
    ahead = first.constant(_AHEAD)
    for number in range_(first, last):
        item = nest.locate(number)
        start, count = item.i_start, item.i_stop - item.i_start
        target, whole = out + item.dst + start // longest.block * longest.dst, count & -key.depth
        for j in range_(item.j_start, item.j_stop):
            run = src + item.src + start * longest.src + j * runs.src
            states.begin(run, longest.src, count)
            for position in range_(0, whole, key.depth):
                states.fold(run + position * longest.src, position, ahead)
            with if_(whole < count):
                position = count - key.depth
                states.fold(run + position * longest.src, position, ahead, done=whole)
            states.finish(target + j * runs.dst, field_bytes, start, count)


def fold_across(key: FoldKey, first: Int, last: Int, arguments: Int) -> None:
    """Reduce a strip of columns a step of rows at a time, with a lane for each column."""
    (src, out, field_bytes), nest = arguments.words(3), _Nest(arguments + 3 * WORD)
    longest, columns, states = nest.rows, nest.run, States(key, src)
    room = states.room(MAX_STRIP // key.width + 1)
    for number in range_(first, last):
        item = nest.locate(number)
        start, count, width = item.i_start, item.i_stop - item.i_start, item.j_stop - item.j_start
        target = out + item.dst + start // longest.block * longest.dst
        rows_are_streams = (width * columns.src).min(longest.src) > _AHEAD // 2
        ahead = rows_are_streams.where(
            first.constant(2 * _AHEAD) // longest.step, (longest.step * longest.src).max(_AHEAD)
        )
        for top in range_(0, count, longest.step):
            bottom = (top + longest.step).min(count)
            for slot in range_(0, (width + key.width - 1) // key.width):
                j = (item.j_start + slot * key.width).min(columns.extent - key.width)
                column = src + item.src + start * longest.src + j * columns.src
                with if_(top.equals(0)):
                    states.begin(column, longest.src, count)
                with if_(top > 0):
                    states.resume(room, slot)
                for row in range_(top, bottom):
                    states.fold(column + row * longest.src, row, ahead)
                with if_(bottom < count):
                    states.set_aside(room, slot)
                with if_(bottom.equals(count)):
                    states.finish(target + j * columns.dst, field_bytes, start, count)
