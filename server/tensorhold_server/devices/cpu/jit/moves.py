"""The steps of a map: read a tile in the order of `dst`, compute, and write it."""

import itertools
import operator
from typing import Any

from tensorhold._common.tensor.spec import Shape
from tensorhold_server.devices.cpu.jit.access import ElementPlace, Pattern, prefetch, prefetch_line, read, write
from tensorhold_server.devices.cpu.jit.casts import decode, encode
from tensorhold_server.devices.cpu.jit.kernel_keys import VECTOR_BYTES, MoveKey, Strides
from tensorhold_server.devices.cpu.jit.vectors import INT, Value, step

_SRC, _DST, _TAG = range(3)
_COMBINE = {"add": operator.add, "multiply": operator.mul, "divide": operator.truediv}


def define(module: Any, move: MoveKey) -> None:
    with step(module, "fetch_line", 1) as (builder, _, address):
        prefetch_line(builder, address, level=2)
    with step(module, "move_tile", 6) as arguments:
        _move(move, *arguments)
    with step(module, "move_one", 6) as arguments:
        if move.stepped is not None:
            shape = tuple(1 if axis == move.stepped else extent for axis, extent in enumerate(move.shape))
            _move(move._replace(shape=shape), *arguments)


def _move(
    move: MoveKey, builder: Any, table: Value, src: Value, dst: Value, scale: Value, bias: Value,
    src_ahead: Value, dst_ahead: Value,
) -> None:  # fmt: skip
    """`table` holds the byte strides of the tile's axes, in `src`, `dst` and the affine's tables."""
    *outer, run = move.shape
    indices = list(itertools.product(*map(range, (*outer, run + move.pad))))
    lanes = VECTOR_BYTES // move.src_dtype.itemsize
    written = [indices[start : start + lanes] for start in range(0, len(indices), lanes)]
    # Padding is computed from its neighbour, and then cleared.
    fetched = [[(*index[:-1], min(index[-1], run - 1)) for index in group] for group in written]

    def pattern(walk: int, address: Value, groups: list[list[Shape]]) -> Pattern:
        """Each combination of the axes with run-time strides is a row."""
        strides = (move.src, move.dst, move.tag)[walk]
        rows, row_steps = [address], [0] * len(strides)
        for axis in reversed(range(len(strides))):
            if strides[axis] is None:
                stride = builder.load(builder.gep(table, [INT(walk * len(strides) + axis)]))
                stride.set_metadata("invariant.load", builder.module.add_metadata([]))
                distances = [builder.mul(stride, INT(i)) for i in range(move.shape[axis])]
                row_steps[axis] = len(rows)
                rows = [builder.add(row, distance) for distance in distances for row in rows]
        places = [[ElementPlace(_dot(at, tuple(row_steps)), _dot(at, strides)) for at in group] for group in groups]
        return Pattern(builder, rows, places)

    source, target = pattern(_SRC, src, fetched), pattern(_DST, dst, written)
    prefetch(source, move.src_dtype, src_ahead)
    vectors = [decode(held, move.src_dtype) for held in read(source, move.src_dtype)]
    if move.compute is not None:
        factors = read(pattern(_TAG, scale, fetched), move.compute)
        if move.combine:
            others = [decode(held, move.dst_dtype) for held in read(pattern(_DST, dst, fetched), move.dst_dtype)]
        else:
            others = read(pattern(_TAG, bias, fetched), move.compute)
        vectors = [
            _COMBINE[move.combine or "add"](other.astype(move.compute), x.astype(move.compute) * factor)
            for x, factor, other in zip(vectors, factors, others, strict=True)
        ]
    results = []
    for vector, group in zip(vectors, written, strict=True):
        held = encode(vector, move.dst_dtype)
        kept = [lane if index[-1] < run else len(held) + lane for lane, index in enumerate(group)]
        results.append(held.take(kept, held.full(0)))
    if not move.streams:
        prefetch(target, move.dst_dtype, dst_ahead)
    write(target, results, stream=move.streams)


def _dot(index: Shape, strides: Strides) -> int:
    return sum(i * (stride or 0) for i, stride in zip(index, strides, strict=True))
