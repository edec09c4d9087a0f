"""Cutting an array into pieces of bounded size."""

import itertools
from collections.abc import Iterator, Sequence


def tiles(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices of at most `limit` elements each. They follow one another in row-major order."""
    if 0 in shape:
        return
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    whole = tuple(slice(0, extent) for extent in shape[axis:])
    if axis == 0:
        yield whole
        return
    extent, step = shape[axis - 1], max(limit // inner, 1)
    for outer in itertools.product(*map(range, shape[: axis - 1])):
        for start in range(0, extent, step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, extent)), *whole)
