"""A buffer's bytes, on any device, a piece at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64

from tensorhold_server.engine.moves import host_bytes
from tensorhold_server.memory import Buffer

PIECE_BYTES = 1 << 20  # it is still in the cache when it is summed
_BUS_BYTES = 8 << 20


def pieces(buffer: Buffer, *, steady: bool = False) -> Iterator[memoryview]:
    """Each lasts until the next. With `steady` it is a copy, which writes to a live buffer cannot reach."""
    host = host_bytes(buffer)
    if host is not None and not steady:
        for start in range(0, buffer.nbytes, PIECE_BYTES):
            yield host.data[start : start + PIECE_BYTES]
        return
    step = _BUS_BYTES if host is None else PIECE_BYTES
    bounce = np.empty(min(buffer.nbytes, step), np.uint8)
    for start in range(0, buffer.nbytes, step):
        piece = bounce[: buffer.nbytes - start]
        buffer.device.read(buffer, start, piece)
        yield piece.data


def fill(buffer: Buffer, read_into: Callable[[memoryview], None]) -> None:
    if host_bytes(buffer) is not None:
        for piece in pieces(buffer):
            read_into(piece)
        return
    bounce = np.empty(min(buffer.nbytes, _BUS_BYTES), np.uint8)
    for start in range(0, buffer.nbytes, _BUS_BYTES):
        piece = bounce[: buffer.nbytes - start].data
        read_into(piece)
        buffer.device.write(buffer, start, np.asarray(piece))


def digest(buffer: Buffer) -> int:
    total = xxh3_64()
    for piece in pieces(buffer):
        total.update(piece)
    return total.intdigest()
