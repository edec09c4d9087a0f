"""One pool of threads for work that releases the GIL: copies, and the server's CPU kernels."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeVar

import numpy as np

from tensorhold._shared.dtypes import Array
from tensorhold._shared.tiles import tiles

Item = TypeVar("Item")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_SHARE_BYTES = 2 << 20  # less than this is copied before another thread wakes
_SMALL_BYTES = 128 << 10


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORES - 1, 1), "tensorhold-compute")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `work` on every item. The caller works too, so a busy pool delays nobody."""
    items = list(items)
    if len(items) == 1:
        work(items[0])
        return
    pending = iter(items)

    def drain() -> None:
        for item in pending:
            work(item)

    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # no threads start once the interpreter is exiting
            helpers.extend(_pool().submit(drain) for _ in range(min(CORES, len(items)) - 1))
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)  # even after an error, since they write to memory that the caller will free
    for helper in started:
        helper.result()


def run_by_size(work: Callable[[int], object], sizes: Sequence[int]) -> None:
    """Call `work` on each position. Small jobs stay on this thread, where they do not fight for the GIL."""
    for position, nbytes in enumerate(sizes):
        if nbytes < _SMALL_BYTES:
            work(position)
    run(work, [position for position, nbytes in enumerate(sizes) if nbytes >= _SMALL_BYTES])


def copy(dst: Array, src: Array) -> None:
    """Copy between arrays of one shape, in any strides or byte order, on as many cores as pay."""
    if dst.nbytes < 2 * _SHARE_BYTES:
        dst[...] = src
    else:
        share = max(-(-dst.size // CORES), _SHARE_BYTES // dst.itemsize)
        run(lambda tile: np.copyto(dst[tile], src[tile]), tiles(dst.shape, share))
