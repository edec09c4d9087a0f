"""The elements of a chunk that differ from an earlier value, as bits. FetchShardsResponse gives the format."""

import numpy as np

from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor.dtypes import Array, DType

_BLOCK = 1 << 16
_COUNT, _POSITION = np.dtype("<u4"), np.dtype("<u2")


def unit_of(dtype: DType) -> DType | None:
    """The integers as which elements are compared, so that NaNs and zeros keep their bits. None if there are none."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.itemsize in (1, 2, 4, 8) else None


def between(old: Array, new: Array) -> bytes | None:
    """None if it is not worth having."""
    changed = old != new
    if not _is_worthwhile(int(np.count_nonzero(changed)), len(new), new.dtype):
        return None
    positions = np.flatnonzero(changed)
    return encode(positions, new.take(positions), len(new))


def encode(positions: Array, values: Array, size: int) -> bytes | None:
    """`positions` rise, and lie in a chunk of `size` elements."""
    if not _is_worthwhile(len(positions), size, values.dtype):
        return None
    counts = np.diff(positions.searchsorted(np.arange(0, size + _BLOCK, _BLOCK)))
    return b"".join((counts.astype(_COUNT).data, values.data, positions.astype(_POSITION).data))


def decode(delta: bytes, size: int, unit: DType) -> tuple[Array, Array]:
    """The positions and their values. Raises ValueError if the delta is too short."""
    counts = np.frombuffer(delta, _COUNT, ceil_div(size, _BLOCK))
    values = np.frombuffer(delta, unit, int(counts.sum()), counts.nbytes)
    positions = np.arange(0, size, _BLOCK).repeat(counts)
    positions += np.frombuffer(delta, _POSITION, len(values), counts.nbytes + values.nbytes)
    return positions, values


def _is_worthwhile(changed: int, size: int, unit: DType) -> bool:
    """A delta costs every host time and memory, which one of over half of the bytes does not repay."""
    return 2 * changed * (unit.itemsize + _POSITION.itemsize) <= size * unit.itemsize
