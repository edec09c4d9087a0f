"""What an edit of a live tensor changed, so that it can be committed without touching the other elements."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor.dtypes import UINT8, Array, DType, raw_bytes

_PIECE_BYTES = 1 << 20


class Changes(NamedTuple):
    mask: Array  # a bit for each element of the storage, least significant first
    values: Array  # the bytes of the marked elements, as they are to be
    digest: bytes  # the SHA-256 of the marked elements as they were


def bits_dtype(itemsize: int) -> DType:
    """A type whose values are equal only if their bits are, so that a NaN is unchanged and -0.0 is not 0.0."""
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")


def piece_size(itemsize: int) -> int:
    """How many elements to work on at a time: a whole number of the mask's bytes."""
    return 8 * ceil_div(_PIECE_BYTES, 8 * itemsize)


def between(before: Array, after: Array) -> Changes:
    """Both are C-contiguous. The values are gathered in the memory of `before`, which is lost."""
    import hashlib  # which loads OpenSSL, and is too slow for `import tensorhold`

    old, new = (raw_bytes(array).view(bits_dtype(before.itemsize)) for array in (before, after))
    mask, digest = np.zeros(ceil_div(len(old), 8), UINT8), hashlib.sha256()
    count, size = 0, piece_size(old.itemsize)
    for start in range(0, len(old), size):
        piece = slice(start, start + size)
        if (changed := old[piece] != new[piece]).any():
            mask[start // 8 : (start + size) // 8] = np.packbits(changed, bitorder="little")
            digest.update(raw_bytes(old[piece][changed]).data)
            values = new[piece][changed]
            old[count : count + len(values)] = values
            count += len(values)
    return Changes(mask, raw_bytes(old[:count]), digest.digest())


def marked(mask: Array, itemsize: int) -> Iterator[Array]:
    """The positions that a mask marks, in order, a piece at a time."""
    size = piece_size(itemsize) // 8
    for start in range(0, len(mask), size):
        if (piece := mask[start : start + size]).any():
            yield 8 * start + np.flatnonzero(np.unpackbits(piece, bitorder="little"))
