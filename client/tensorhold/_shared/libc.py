"""The Linux calls that shared memory needs and Python's own modules lack or wrap too tightly."""

import ctypes
import os
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import numpy as np

from tensorhold._shared.dtypes import Array
from tensorhold._shared.sizes import round_up

PAGE = 4096 if os.name == "nt" else os.sysconf("SC_PAGE_SIZE")
HUGE_PAGE = 2 << 20

MAP_SHARED, MAP_PRIVATE, MAP_FIXED, MAP_ANONYMOUS, MAP_NORESERVE = 0x1, 0x2, 0x10, 0x20, 0x4000
MADV_REMOVE, MADV_DONTFORK, MADV_COLLAPSE = 9, 10, 25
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


def own_pidfd() -> int:
    """A descriptor that turns readable when this process ends, in any PID namespace."""
    return _checked(_libc().syscall(c_long(_SYS_PIDFD_OPEN), c_long(os.getpid()), c_long(0)))


def map_file(fd: int, offset: int, nbytes: int, flags: int) -> int:
    """Map part of a file for reading and writing, so that its huge pages stay huge."""
    if nbytes < HUGE_PAGE:
        return _checked(_libc().mmap(None, nbytes, _PROT_READ_WRITE, flags, fd, offset))
    room = nbytes + HUGE_PAGE
    reserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE
    start = _checked(_libc().mmap(None, room, _PROT_NONE, reserve, -1, 0))
    address = start + (offset - start) % HUGE_PAGE
    try:
        remap_file(address, fd, offset, nbytes, flags)
    except OSError:
        unmap(start, room)
        raise
    end = round_up(address + nbytes, PAGE)
    unmap(start, address - start)
    unmap(end, start + room - end)
    return address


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
