"""The step of a map: read a tile in the order of `dst`, compute, and write it."""

import itertools
import operator
from collections.abc import Sequence

from tensorhold._common.tensor.spec import Shape
from tensorhold_server.devices.cpu.jit.access import ElementPlace, Pattern, prefetch, read, write
from tensorhold_server.devices.cpu.jit.casts import decode, encode
from tensorhold_server.devices.cpu.jit.kernel_keys import VECTOR_BYTES, MoveKey, Strides
from tensorhold_server.devices.cpu.jit.scalars import Int

_SRC, _DST, _TAG = range(3)
_COMBINE = {"add": operator.add, "multiply": operator.mul, "divide": operator.truediv}


def move_tile(move: MoveKey, table: Sequence[Int], addresses: Sequence[Int], ahead: tuple[Int, Int] | None) -> None:
    """`table` has the byte strides of the tile's axes, in `src`, `dst` and the affine's tables.

    It prefetches so many bytes `ahead` in `src` and in `dst`.
    """
    src, dst, scale, bias = addresses
    *outer, run = move.shape
    indices = list(itertools.product(*map(range, (*outer, run + move.pad))))
    lanes = VECTOR_BYTES // move.src_dtype.itemsize
    written = [indices[start : start + lanes] for start in range(0, len(indices), lanes)]
    # Padding is computed from its neighbour, and then cleared.
    fetched = [[(*index[:-1], min(index[-1], run - 1)) for index in group] for group in written]

    def pattern(walk: int, address: Int, groups: list[list[Shape]]) -> Pattern:
        """Each combination of the axes with run-time strides is a row."""
        strides = (move.src, move.dst, move.tag)[walk]
        rows, row_steps = [address], [0] * len(strides)
        for axis in reversed(range(len(strides))):
            if strides[axis] is None:
                distances = [table[walk * len(strides) + axis] * i for i in range(move.shape[axis])]
                row_steps[axis] = len(rows)
                rows = [row + distance for distance in distances for row in rows]
        places = [[ElementPlace(_dot(at, tuple(row_steps)), _dot(at, strides)) for at in group] for group in groups]
        return Pattern(address.builder, [row.value for row in rows], places)

    source, target = pattern(_SRC, src, fetched), pattern(_DST, dst, written)
    if ahead:
        prefetch(source, move.src_dtype, ahead[0].value)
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
    if ahead and not move.streams:
        prefetch(target, move.dst_dtype, ahead[1].value)
    write(target, results, stream=move.streams)


def _dot(index: Shape, strides: Strides) -> int:
    return sum(i * (stride or 0) for i, stride in zip(index, strides, strict=True))
