"""Linux's open file description locks. One lasts while any descriptor or mapping of its description does."""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")


def share(fd: int, start: int = 0, length: int = 0) -> None:
    """Take a shared lock on a range of bytes; by default, on all."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, length, 0))


def is_held(fd: int, start: int = 0, length: int = 0) -> bool:
    """Whether another description of the file has a lock in the range."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
