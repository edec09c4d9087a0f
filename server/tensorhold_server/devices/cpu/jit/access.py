"""Reading and writing any pattern of elements with whole-vector loads, shuffles and stores."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from tensorhold._common.sizes import floor_power
from tensorhold._common.tensor.dtypes import FLOAT32, FLOAT64, DType
from tensorhold_server.devices.cpu.jit.kernel_keys import VECTOR_BYTES
from tensorhold_server.devices.cpu.jit.scalars import INT, Value
from tensorhold_server.devices.cpu.jit.vectors import Vector, vector_type


class ElementPlace(NamedTuple):
    """An element: `offset` elements after the address that is known only at run time as `rows[row]`."""

    row: int
    offset: int


class Pattern(NamedTuple):
    """Where the lanes of some vectors lie in memory."""

    builder: Any
    rows: Sequence[Value]
    places: Sequence[Sequence[ElementPlace]]


_Lane: TypeAlias = tuple[int, int]  # which of several vectors, and where in it


def held_as(dtype: DType) -> DType:
    """LLVM has no portable type for narrow floats and stored bools, so vectors hold their bits."""
    return dtype if dtype.kind in "iu" or dtype in (FLOAT32, FLOAT64) else np.dtype(f"u{dtype.itemsize}")


def _pointer(builder: Any, address: Value, offset: int, dtype: DType, lanes: int) -> Value:
    address = builder.add(address, INT(offset * dtype.itemsize))
    return builder.inttoptr(address, vector_type(dtype, lanes).as_pointer())


def read(pattern: Pattern, dtype: DType) -> list[Vector]:
    """No load strays before the first place of its row, or past the last."""
    builder, rows, wanted = pattern
    dtype, lanes = held_as(dtype), max(map(len, wanted))
    loaded: list[Vector] = []
    found: dict[ElementPlace, _Lane] = {}
    for row, in_row in itertools.groupby(sorted(set(itertools.chain(*wanted))), lambda place: place.row):
        places = list(in_row)
        end = places[-1].offset + 1
        size = floor_power(min(lanes, end - places[0].offset))
        for place in places:
            if place not in found:
                start = min(place.offset, end - size)
                for lane in range(size):
                    found.setdefault(ElementPlace(row, start + lane), (len(loaded), lane))
                value = builder.load(_pointer(builder, rows[row], start, dtype, size), align=1)
                loaded.append(Vector(builder, value, dtype))
    return _route(dict(enumerate(loaded)), [[found[place] for place in places] for places in wanted], lanes)


def _route(vectors: dict[int, Vector], wanted: Sequence[Sequence[_Lane]], lanes: int) -> list[Vector]:
    """Build the wanted vectors with shuffles of two, in about n log n of them.

    Each is one shuffle of what it needs from either half of `vectors`. Neighbours share those
    intermediate vectors, as far as they fit. For a transpose this gives the usual butterfly.
    """
    if len(vectors) == 1:
        (only,) = vectors.values()
        return [only.take([lane for _, lane in picks]) for picks in wanted]
    numbers, middle = list(vectors), (len(vectors) + 1) // 2
    sources: list[list[tuple[Vector, list[_Lane]]]] = [[] for _ in wanted]
    for half in (numbers[:middle], numbers[middle:]):
        shared: list[set[_Lane]] = []
        users = {}
        for user, picks in enumerate(wanted):
            if needs := {pick for pick in picks if half[0] <= pick[0] <= half[-1]}:
                if not shared or len(shared[-1] | needs) > lanes:
                    shared.append(set())
                shared[-1] |= needs
                users[user] = len(shared) - 1
        if len(half) == 1:
            shared = [{(half[0], lane) for lane in range(len(vectors[half[0]]))} for _ in shared]
        contents = [sorted(picks) for picks in shared]
        built = _route({number: vectors[number] for number in half}, contents, lanes)
        for user, index in users.items():
            sources[user].append((built[index], contents[index]))
    return [_shuffle(parts, picks) for parts, picks in zip(sources, wanted, strict=True)]


def _shuffle(sources: Sequence[tuple[Vector, list[_Lane]]], picks: Sequence[_Lane]) -> Vector:
    size = max(len(vector) for vector, _ in sources)
    first, *second = (v if len(v) == size else v.take([i % len(v) for i in range(size)]) for v, _ in sources)
    lane_of = {pick: n * size + i for n, (_, held) in enumerate(sources) for i, pick in enumerate(held)}
    return first.take([lane_of[pick] for pick in picks], *second)


def write(pattern: Pattern, vectors: Sequence[Vector], *, stream: bool = False) -> None:
    """One store for each run of neighbouring places.

    Streamed stores are weakly ordered. The kernel's thread flushes them when it locks the GIL again.
    """
    builder, rows, wanted = pattern
    for vector, places in zip(vectors, wanted, strict=True):
        for _, run in itertools.groupby(enumerate(places), lambda at: (at[1].row, at[1].offset - at[0])):
            lanes = [lane for lane, _ in run]
            row, offset = places[lanes[0]]
            pointer = _pointer(builder, rows[row], offset, vector.dtype, len(lanes))
            store = builder.store(vector.take(lanes).value, pointer, align=1)
            if stream:
                store.align = math.gcd(offset * vector.dtype.itemsize, VECTOR_BYTES)
                store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def prefetch(pattern: Pattern, dtype: DType, ahead: Value) -> None:
    """Ask for the cache lines that lie `ahead` bytes after these places. No address can fault."""
    builder, rows, wanted = pattern
    lines = {(row, offset * dtype.itemsize // VECTOR_BYTES) for row, offset in itertools.chain(*wanted)}
    for row, line in sorted(lines):
        prefetch_line(builder, builder.add(builder.add(rows[row], ahead), INT(line * VECTOR_BYTES)), level=1)


def prefetch_line(builder: Any, address: Value, level: int) -> None:
    """Ask for one line in the cache of that level."""
    byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [byte, flag, flag, flag])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    builder.call(function, [builder.inttoptr(address, byte), flag(0), flag(4 - level), flag(1)])
