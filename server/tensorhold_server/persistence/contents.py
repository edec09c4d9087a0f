"""A buffer's bytes, on any device, a piece at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64

from tensorhold._common.system.libc import PAGE
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.engine.moves import host_bytes
from tensorhold_server.memory import Buffer

_CACHED_BYTES = 1 << 20  # it is still in the cache when it is summed
_BUS_BYTES = 8 << 20


def page_aligned(nbytes: int) -> Array:
    """Memory that the disk can read directly, if there is enough of it for that."""
    if nbytes < PAGE:
        return np.empty(nbytes, np.uint8)
    memory = np.empty(nbytes + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:nbytes]


def pieces(buffer: Buffer, *, steady: bool = False) -> Iterator[memoryview]:
    """Each lasts until the next. With `steady` it is a copy, which writes to a live buffer cannot reach."""
    host = host_bytes(buffer)
    if host is not None and not steady:
        yield host.data
        return
    bounce = page_aligned(min(buffer.nbytes, _BUS_BYTES))
    for start in range(0, buffer.nbytes, _BUS_BYTES):
        piece = bounce[: buffer.nbytes - start]
        buffer.device.read(buffer, start, piece)
        yield piece.data


def fill(buffer: Buffer, read_into: Callable[[memoryview], None]) -> None:
    if (host := host_bytes(buffer)) is not None:
        for start in range(0, buffer.nbytes, _CACHED_BYTES):
            read_into(host.data[start : start + _CACHED_BYTES])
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
