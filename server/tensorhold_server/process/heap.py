"""glibc's allocator: quick during transfers, and lean after them."""

import ctypes
from functools import cache

from tensorhold_server.process.alarm import Alarm

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_TRIM_AFTER_SECONDS = 10.0

_libc = ctypes.CDLL(None)


def tune() -> None:
    """By default glibc maps and unmaps every chunk-sized block, which halves the speed of a transfer."""
    _libc.mallopt(_TRIM_THRESHOLD, 32 << 20)
    _libc.mallopt(_MMAP_THRESHOLD, 16 << 20)
    _libc.mallopt(_ARENA_MAX, 1)  # malloc_trim can shrink only the main arena
    _trimmer()


def trim_soon() -> None:
    """Give the system the free pages that a thread's transfers, or many deleted names, have left."""
    _trimmer().within(_TRIM_AFTER_SECONDS)


@cache
def _trimmer() -> Alarm:
    """Made on first use. If its thread started before `tune`, glibc would create a second arena for it."""
    return Alarm("heap", lambda: _libc.malloc_trim(0))
