"""The Linux calls that shared memory and the data directory need and Python does not offer.

`mmap.mmap` cannot choose an address, and keeps a descriptor for each mapping. `os.memfd_create` and `os.pidfd_open`
are missing from builds of Python that were made for an old glibc, as conda's are.
"""

import ctypes
import mmap
import os
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from functools import cache
from itertools import chain, starmap
from typing import Any

import numpy as np

from tensorhold._common.sizes import round_up
from tensorhold._common.system.finalizers import Finalizer, step
from tensorhold._common.tensor.dtypes import Array

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20

MAP_FIXED, MAP_NORESERVE, MADV_COLLAPSE = 0x10, 0x4000, 25
_PROT_NONE, _PROT_READ_WRITE = 0, 3
_MAP_FAILED = c_void_p(-1).value
_SYS_PIDFD_OPEN = 434


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = c_void_p
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    libc.munmap.argtypes = (c_void_p, c_size_t)
    libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
    libc.fallocate.argtypes = (c_int, c_int, c_long, c_long)
    libc.memfd_create.argtypes = (c_char_p, c_uint)
    return libc


def _checked(result: int) -> int:
    if result in (-1, _MAP_FAILED):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def memfd(name: str) -> int:
    close_on_exec_and_allow_sealing = 0x3
    return _checked(_libc().memfd_create(name.encode(), close_on_exec_and_allow_sealing))


def fallocate(fd: int, offset: int, nbytes: int) -> None:
    """It fails on a file system that lacks the call, where `os.posix_fallocate` would write to every block instead."""
    _checked(_libc().fallocate(fd, 0, offset, nbytes))


def own_pidfd() -> int:
    """A descriptor that turns readable when this process ends, in any PID namespace."""
    return _checked(_libc().syscall(c_long(_SYS_PIDFD_OPEN), c_long(os.getpid()), c_long(0)))


def map_file(fd: int, offset: int, nbytes: int, flags: int, span: list[int] | None = None) -> int:
    """Map part of a file for reading and writing, so that its huge pages stay huge.

    At every point where an interrupt can fall, `span` holds the address and length of what is mapped so far.
    """
    span, map_, munmap = span or [0, 0], _libc().mmap, _libc().munmap
    span[:] = chain(step(map_, None, nbytes, _PROT_READ_WRITE, flags, fd, offset), [nbytes])
    start = _checked(span[0])
    if nbytes < HUGE_PAGE or (start - offset) % HUGE_PAGE == 0:  # as it is if it lies just below an earlier one
        return start
    span[1] = 0
    munmap(start, nbytes)
    room = nbytes + HUGE_PAGE
    placeholder = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    span[:] = chain(step(map_, None, room, _PROT_NONE, placeholder, -1, 0), [room])
    start = _checked(span[0])
    address = start + (offset - start) % HUGE_PAGE
    end = round_up(address + nbytes, PAGE)
    try:
        remap_file(address, fd, offset, nbytes, flags)
    except OSError:
        span[1] = 0
        munmap(start, room)
        raise
    span[:] = address, start + room - address
    munmap(start, address - start)
    span[1] = nbytes
    munmap(end, start + room - end)
    return address


def unmapping(span: list[int]) -> Finalizer:
    """The owner of whatever `map_file` records in `span`."""
    return Finalizer(starmap(_libc().munmap, [span]))


def remap_file(address: int, fd: int, offset: int, nbytes: int, flags: int) -> None:
    _checked(_libc().mmap(address, nbytes, _PROT_READ_WRITE, flags | MAP_FIXED, fd, offset))


def unmap(address: int, nbytes: int) -> None:
    if nbytes > 0:
        _checked(_libc().munmap(address, nbytes))


def advise(address: int, nbytes: int, advice: int) -> bool:
    """Whether the kernel took the advice."""
    return bool(_libc().madvise(address, nbytes, advice) == 0)


class _Memory:
    def __init__(self, address: int, nbytes: int, writable: bool, owner: object) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def bytes_at(address: int, nbytes: int, *, writable: bool = True, owner: object = None) -> Array:
    """Mapped memory as a uint8 array, which keeps `owner` alive."""
    return np.asarray(_Memory(address, nbytes, writable, owner))
