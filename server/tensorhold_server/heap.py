"""glibc's allocator: quick during transfers, and lean after them."""

import ctypes

from tensorhold_server.alarm import Alarm

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_TRIM_AFTER_SECONDS = 10.0

_libc = ctypes.CDLL(None)
_trimmer = Alarm("heap", lambda: _libc.malloc_trim(0))


def tune() -> None:
    """By default glibc maps and unmaps every chunk-sized block, which halves the speed of a transfer."""
    _libc.mallopt(_TRIM_THRESHOLD, 32 << 20)
    _libc.mallopt(_MMAP_THRESHOLD, 16 << 20)


def trim_soon() -> None:
    """A thread that served calls has ended: give the system the free pages that its transfers left."""
    _trimmer.within(_TRIM_AFTER_SECONDS)
