"""Boxes of a tensor's elements, as a range of positions on each axis."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor.spec import Shape

Region: TypeAlias = tuple[range, ...]


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def placed(offset: Sequence[int], shape: Sequence[int]) -> Region:
    return tuple(range(start, start + extent) for start, extent in zip(offset, shape, strict=True))


def offset_of(region: Region) -> Shape:
    return tuple(axis.start for axis in region)


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def intersection(one: Region, other: Region) -> Region:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def relative(region: Region, outer: Region) -> Region:
    """The region, counted from the first element of `outer`."""
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True))


def absolute(region: Region, outer: Region) -> Region:
    """The inverse of `relative`. The region may have steps."""
    return tuple(range(a.start + b.start, a.stop + b.start, a.step) for a, b in zip(region, outer, strict=True))


def chunk_of(shape: Shape, axis: int, rank: int, ranks: int) -> Region:
    """One rank's piece, as `torch.chunk` cuts an axis. A rank for which that has no piece gets an empty one."""
    run = ceil_div(shape[axis], ranks)
    start, stop = (min(place * run, shape[axis]) for place in (rank, rank + 1))
    return (*whole(shape[:axis]), range(start, stop), *whole(shape[axis + 1 :]))


def describe(region: Region) -> str:
    return f"[{', '.join(f'{axis.start}:{axis.stop}' for axis in region)}]"
