"""Calling kernels, on as many cores as pay.

A large kernel leaves the caches cold, and each NumPy call then costs tens of microseconds. So this works on addresses.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorhold._common.sizes import ceil_div
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import Shape
from tensorhold_server.devices.cpu.jit.kernel_keys import TiledLoop
from tensorhold_server.plan.boxes import Walk

KernelFunction: TypeAlias = Callable[..., None]
Region: TypeAlias = tuple[int, int]  # an address, and the bytes that may be touched from there

_LEAST_SHARE_BYTES = 1 << 20  # less than this is done before another thread wakes
_CACHED_SHARE_BYTES = 2 << 20
_MOST_SHARE_BYTES = 16 << 20  # other calls get a core between shares
_SHARES_PER_CORE = 4


def kernel_at(address: int) -> KernelFunction:
    return ctypes.CFUNCTYPE(None)(address)  # ctypes releases the GIL


class Reach(NamedTuple):
    """Where a walk starts, and the range that it stays in, all in bytes."""

    start: int
    low: int
    high: int
    itemsize: int

    def shifted(self, offsets: Array) -> "Reach":
        """For a walk that is repeated at each of these element offsets."""
        least, most = int(offsets.min()) * self.itemsize, int(offsets.max()) * self.itemsize
        return self._replace(low=self.low + least, high=self.high + most)

    def within(self, address: int, nbytes: int) -> int:
        """The address of its start in that region. Kernels check no bounds, so this does."""
        if self.low < 0 or self.high > nbytes:
            raise ValueError(f"a plan reaches from byte {self.low} to {self.high} of a buffer of {nbytes}")
        return address + self.start


def reach_of(walk: Walk, shape: Shape, itemsize: int) -> Reach:
    spans = [(extent - 1) * stride for extent, stride in zip(shape, walk.strides, strict=True)]
    low, high = (walk.offset + sum(side(span, 0) for span in spans) for side in (min, max))
    return Reach(walk.offset * itemsize, low * itemsize, (high + 1) * itemsize, itemsize)


class KernelCall:
    """A kernel with its arguments. Bytes and arrays stand for their addresses."""

    def __init__(
        self, kernel: KernelFunction, nest: tuple[TiledLoop, ...], nbytes: int, *arguments: int | bytes | Array
    ) -> None:
        self.nbytes = nbytes  # about how many it touches
        self._kernel = kernel
        self._items, table = _tabulate(nest)
        self._arguments = (table, len(nest), *arguments)  # which keeps the arrays alive
        self._words = [
            a if isinstance(a, bytes) else ctypes.c_int64(a if isinstance(a, int) else a.ctypes.data)
            for a in self._arguments
        ]

    def run(self, start: int, stop: int, whole: int) -> None:
        """Do the work from `start / whole` to `stop / whole`."""
        first, last = self._items * start // whole, self._items * stop // whole
        self._kernel(ctypes.c_int64(first), ctypes.c_int64(last), *self._words)


@lru_cache(maxsize=1024)
def _tabulate(nest: tuple[TiledLoop, ...]) -> tuple[int, bytes]:
    return math.prod(ceil_div(loop.extent, loop.block) for loop in nest), np.array(nest, np.int64).tobytes()


def run_together(calls: Sequence[KernelCall]) -> None:
    """Run the calls in parallel.

    The boxes of one plan share cache lines, so each thread does a fraction of every call.
    """
    nbytes = sum(call.nbytes for call in calls)
    shares = min(max(nbytes // _LEAST_SHARE_BYTES, 1), parallel.CORES * _SHARES_PER_CORE)
    shares = max(shares, nbytes // (_CACHED_SHARE_BYTES if len(calls) > 1 else _MOST_SHARE_BYTES))
    whole = shares**2

    def run_share(left: int) -> None:
        for call in calls:  # shares shrink, so that the cores finish together
            call.run(whole - left**2, whole - (left - 1) ** 2, whole)

    parallel.run(run_share, range(shares, 0, -1))
