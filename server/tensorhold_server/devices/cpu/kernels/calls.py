"""Calling kernels, on as many cores as pay."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorhold._shared import parallel
from tensorhold._shared.dtypes import Array
from tensorhold_server.devices.cpu.kernels.recipes import Loop

Kernel: TypeAlias = Callable[..., None]

_LEAST_SHARE_BYTES = 1 << 20  # less than this is done before another thread wakes
_CACHED_SHARE_BYTES = 2 << 20
_SHARES_PER_CORE = 4


def kernel_at(address: int) -> Kernel:
    return ctypes.CFUNCTYPE(None)(address)  # ctypes releases the GIL


class Call:
    """A kernel with its arguments. An array stands for the address of its first element."""

    def __init__(self, kernel: Kernel, nest: tuple[Loop, ...], nbytes: int, *arguments: int | Array) -> None:
        self.nbytes = nbytes  # about how many it touches
        self._kernel = kernel
        self._items, table = _tabulate(nest)
        self._arguments = (table, len(nest), *arguments)  # which keeps the arrays alive
        self._words = [ctypes.c_int64(a if isinstance(a, int) else a.ctypes.data) for a in self._arguments]

    def run(self, start: int, stop: int, whole: int) -> None:
        """Do the work from `start / whole` to `stop / whole`."""
        first, last = self._items * start // whole, self._items * stop // whole
        self._kernel(ctypes.c_int64(first), ctypes.c_int64(last), *self._words)


@lru_cache(maxsize=1024)
def _tabulate(nest: tuple[Loop, ...]) -> tuple[int, Array]:
    return math.prod(-(-loop.extent // loop.block) for loop in nest), np.array(nest, np.int64)


def run_together(calls: Sequence[Call]) -> None:
    """The boxes of one plan share cache lines, so each share does the same fraction of all of them."""
    nbytes = sum(call.nbytes for call in calls)
    shares = min(max(nbytes // _LEAST_SHARE_BYTES, 1), parallel.CORES * _SHARES_PER_CORE)
    if len(calls) > 1:
        shares = max(shares, nbytes // _CACHED_SHARE_BYTES)
    whole = shares**2

    def run_share(left: int) -> None:
        for call in calls:  # shares shrink, so that the cores finish together
            call.run(whole - left**2, whole - (left - 1) ** 2, whole)

    parallel.run(run_share, range(shares, 0, -1))
