"""The steps of a map: read a tile in the order of `dst`, compute, and write it."""

import itertools
from typing import Any

from tensorhold._shared.spec import Shape
from tensorhold_server.devices.cpu.kernels.access import Place, prefetch, read, write
from tensorhold_server.devices.cpu.kernels.casts import decode, encode
from tensorhold_server.devices.cpu.kernels.recipes import VECTOR_BYTES, Move, Strides
from tensorhold_server.devices.cpu.kernels.vectors import INT, Value, step


def define(module: Any, move: Move) -> None:
    """Their table of operands holds the addresses of scale and bias, then the byte strides of the tile's
    axes in `src`, `dst` and the tables."""
    with step(module, "move_tile", 5) as arguments:
        _move(move, *arguments)
    with step(module, "move_one", 5) as arguments:
        if move.stepped is not None:
            shape = tuple(1 if axis == move.stepped else extent for axis, extent in enumerate(move.shape))
            _move(move._replace(shape=shape), *arguments)


def _move(
    move: Move,
    builder: Any,
    operands: Value,
    src: Value,
    dst: Value,
    tag: Value,
    src_ahead: Value,
    dst_ahead: Value,
) -> None:
    *outer, run = move.shape
    indices = list(itertools.product(*map(range, (*outer, run + move.pad))))
    lanes = VECTOR_BYTES // move.src_dtype.itemsize
    written = [indices[start : start + lanes] for start in range(0, len(indices), lanes)]
    # Padding is computed from its neighbour, and then cleared.
    fetched = [[(*index[:-1], min(index[-1], run - 1)) for index in group] for group in written]

    def operand(number: int) -> Value:
        value = builder.load(builder.gep(operands, [INT(number)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    def walk(
        number: int, address: Value, strides: Strides, groups: list[list[Shape]]
    ) -> tuple[list[Value], list[list[Place]]]:
        far = [axis for axis, stride in enumerate(strides) if stride is None]
        rows, row_of = [address], [0] * len(strides)
        for axis in reversed(far):
            stride, row_of[axis] = operand(2 + number * len(strides) + axis), len(rows)
            steps = [builder.mul(stride, INT(i)) for i in range(move.shape[axis])]
            rows = [builder.add(row, distance) for distance in steps for row in rows]
        return rows, [[Place(_dot(at, tuple(row_of)), _dot(at, strides)) for at in group] for group in groups]

    def fetch(number: int, address: Value, strides: Strides, dtype: Any) -> list[Any]:
        rows, places = walk(number, address, strides, fetched)
        return read(builder, rows, dtype, places)

    rows, places = walk(0, src, move.src, fetched)
    prefetch(builder, rows, move.src_dtype, places, src_ahead)
    vectors = [decode(held, move.src_dtype) for held in read(builder, rows, move.src_dtype, places)]
    if move.compute is not None:
        scales = fetch(2, builder.add(operand(0), tag), move.tag, move.compute)
        if move.adds:
            addends = [decode(held, move.dst_dtype) for held in fetch(1, dst, move.dst, move.dst_dtype)]
        else:
            addends = fetch(2, builder.add(operand(1), tag), move.tag, move.compute)
        vectors = [
            x.astype(move.compute) * scale + addend.astype(move.compute)
            for x, scale, addend in zip(vectors, scales, addends, strict=True)
        ]
    rows, places = walk(1, dst, move.dst, written)
    if not move.streams:
        prefetch(builder, rows, move.dst_dtype, places, dst_ahead)
    for vector, group, targets in zip(vectors, written, places, strict=True):
        held = encode(vector, move.dst_dtype)
        kept = [lane if index[-1] < run else len(held) + lane for lane, index in enumerate(group)]
        write(rows, targets, held.take(kept, held.full(0)), stream=move.streams)


def _dot(index: Shape, strides: Strides) -> int:
    return sum(i * (stride or 0) for i, stride in zip(index, strides, strict=True))
