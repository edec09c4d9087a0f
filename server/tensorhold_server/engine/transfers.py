"""A buffer's bytes as chunks of host memory, on whichever device it lies.

Where the server can address the buffer, the chunks are its own memory and nothing is copied.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tensorhold._common.system.libc import PAGE
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import Device, Span
from tensorhold_server.memory import Buffer

CHUNK_BYTES = 8 << 20  # enough to hide the cost of starting a copy to or from a GPU
_SMALL_BYTES = 128 << 10  # less than this is copied sooner than the GIL could be released and taken back
_CACHED_BYTES = 1 << 20  # a chunk this small is still in the CPU's cache when its writer checksums it


def host_bytes(span: Span) -> Array | None:
    """The span's own memory, or None if the server cannot address it."""
    host = span.slab.host
    return None if host is None else host[span.offset : span.offset + span.nbytes]


def page_aligned(nbytes: int) -> Array:
    """New host memory. If it is a page or more, it starts on a page, as direct disk I/O needs."""
    if nbytes < PAGE:
        return np.empty(nbytes, np.uint8)
    memory = np.empty(nbytes + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:nbytes]


def read_chunks(buffer: Buffer, chunk_bytes: int = CHUNK_BYTES) -> Iterable[memoryview]:
    """The buffer's bytes in order. `chunk_bytes` bounds only the chunks that have to be copied."""
    if (view := buffer.slab.view) is not None:
        return (view[buffer.offset : buffer.offset + buffer.nbytes],)
    return copied_chunks(buffer.device, buffer, chunk_bytes)


def copied_chunks(device: Device, span: Span, chunk_bytes: int = CHUNK_BYTES) -> Iterator[memoryview]:
    """As `read_chunks`, but each chunk is a copy, which later writes to the span do not change."""
    for start in range(0, span.nbytes, chunk_bytes):
        chunk = page_aligned(min(chunk_bytes, span.nbytes - start))
        device.read(span, start, chunk)
        yield chunk.data


def write_chunks(buffer: Buffer) -> Iterator[memoryview]:
    """Chunks for the caller to fill in order. Each reaches the buffer by the time that the next is asked for."""
    if (host := host_bytes(buffer)) is not None:
        yield from (host.data[start : start + _CACHED_BYTES] for start in range(0, buffer.nbytes, _CACHED_BYTES))
        return
    for start in range(0, buffer.nbytes, CHUNK_BYTES):
        chunk = np.empty(min(CHUNK_BYTES, buffer.nbytes - start), np.uint8)
        yield chunk.data
        buffer.device.write(buffer, start, chunk)


def write_bytes(buffer: Buffer, start: int, data: bytes | memoryview) -> None:
    if (view := buffer.slab.view) is not None and (nbytes := len(data)) < _SMALL_BYTES:
        start += buffer.offset
        view[start : start + nbytes] = data
    else:
        buffer.device.write(buffer, start, np.frombuffer(data, np.uint8))
