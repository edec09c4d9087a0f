"""Host regions, mapped far apart, so that an index out of bounds is a fault and not another's memory."""

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_long, c_size_t, c_void_p

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.sizes import round_up
from tensorhold._common.system import libc
from tensorhold._common.system.libc import HUGE_PAGE
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.user_kernels.job import Region

GUARD_BYTES = 1 << 30  # of address space on each side of a region

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype, _mmap.argtypes = c_long, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)


@contextmanager
def guarded(regions: Sequence[Region], fds: Sequence[int]) -> Iterator[list[Array]]:
    """Each region's bytes, until the block ends. They are writable only if the region is."""
    strides = [round_up(region.nbytes, HUGE_PAGE) + HUGE_PAGE + GUARD_BYTES for region in regions]
    total = GUARD_BYTES + sum(strides)
    reserved = _map(0, total, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_NORESERVE, -1, 0)
    try:
        arrays, start = [], reserved + GUARD_BYTES
        for region, stride in zip(regions, strides, strict=True):
            address = start + (region.offset - start) % HUGE_PAGE  # so that huge pages stay huge
            protection = mmap.PROT_READ | mmap.PROT_WRITE * region.writable
            flags = mmap.MAP_SHARED | libc.MAP_FIXED | mmap.MAP_POPULATE
            _map(address, region.nbytes, protection, flags, fds[region.descriptor], region.offset)
            arrays.append(libc.bytes_at(address, region.nbytes, writable=region.writable))
            start += stride
        yield arrays
    finally:
        libc.unmap(reserved, total)


def _map(address: int, nbytes: int, protection: int, flags: int, fd: int, offset: int) -> int:
    mapped: int = _mmap(address, nbytes, protection, flags, fd, offset)
    if mapped == -1:
        raise OutOfMemoryError(f"its worker cannot map its tensors: {os.strerror(ctypes.get_errno())}")
    return mapped
