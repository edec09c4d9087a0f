"""Calling kernels, on as many cores as pay.

A large kernel leaves the caches cold, and each NumPy call then costs tens of microseconds. So this works on addresses.
"""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensorhold._common.sizes import ceil_div
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import Shape
from tensorhold_server.devices.cpu.jit.kernel_keys import TiledLoop
from tensorhold_server.plan.boxes import Walk

Region: TypeAlias = tuple[int, int]  # an address, and the bytes that may be touched from there

_SHARES_PER_THREAD, _MOST_SHARES = 8, 1 << 14
_CACHED_SHARE_BYTES = 1 << 20
_LONG_SHARE_BYTES = 8 << 20  # other calls get a core between such shares
_LEAST_THREAD_BYTES = 1 << 20  # less than this is done before another thread wakes
_WORD = ctypes.c_int64
_TakeShares = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _WORD, _WORD, ctypes.POINTER(_WORD), _WORD)  # without the GIL


class LinkedKernel(NamedTuple):
    """The two functions that `build.source` writes."""

    loop: int  # an address
    take_shares: Callable[[bytes, int, int, _WORD, int], None]


def kernel_at(loop: int, take_shares: int) -> LinkedKernel:
    return LinkedKernel(loop, _TakeShares(take_shares))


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


def packed(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


@lru_cache(maxsize=1024)
def tabulate(nest: tuple[TiledLoop, ...]) -> tuple[int, bytes]:
    """Its number of work items, and the nest as a kernel reads it."""
    items = math.prod(ceil_div(loop.extent, loop.block) for loop in nest)
    return items, packed(len(nest), *itertools.chain(*reversed(nest)))


KernelCall: TypeAlias = tuple[LinkedKernel, int, int, bytes]
"""A kernel, its number of work items, about how many bytes it touches, and its arguments in whole words."""


def run_together(calls: Sequence[KernelCall]) -> None:
    """Run the calls in parallel. Threads share out the work among themselves, without the GIL.

    The boxes of one plan share cache lines, so each share is a fraction of every call.
    """
    listed, total = b"", 0
    for kernel, items, nbytes, arguments in calls:
        listed += packed(kernel.loop, items, len(arguments)) + arguments
        total += nbytes
    threads = min(total // _LEAST_THREAD_BYTES, parallel.CORES) or 1
    few = threads * _SHARES_PER_THREAD
    shares = min(max(total // (_CACHED_SHARE_BYTES if len(calls) > 1 else _LONG_SHARE_BYTES), few), _MOST_SHARES)
    job = listed, len(calls), shares, _WORD(), total > few * _LONG_SHARE_BYTES
    take_shares = calls[0][0].take_shares  # Every kernel has the same one, and it runs the others' loops too.
    parallel.run(lambda _: take_shares(*job), range(threads))
