"""One pool of threads for work that releases the GIL: copies, and the server's CPU kernels."""

import os
from collections.abc import Callable, Iterable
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


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(CORES - 1, 1), "tensorhold-compute")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `work` on every item. The caller works too, so a busy pool delays nobody."""
    items = list(items)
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


def _pieces(dst: Array, src: Array) -> list[tuple[Array, Array]]:
    if dst.nbytes < 2 * _SHARE_BYTES:
        return [(dst, src)]
    share = max(-(-dst.size // CORES), _SHARE_BYTES // dst.itemsize)
    return [(dst[tile], src[tile]) for tile in tiles(dst.shape, share)]


def copy_all(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Copy each (destination, source), of equal shapes and in any strides or byte order."""
    pieces = [piece for dst, src in pairs for piece in _pieces(dst, src)]
    if sum(dst.nbytes for dst, _ in pieces) < 2 * _SHARE_BYTES:
        for dst, src in pieces:
            np.copyto(dst, src)
    else:
        run(lambda piece: np.copyto(*piece), pieces)


def copy(dst: Array, src: Array) -> None:
    if dst.nbytes < 2 * _SHARE_BYTES:
        dst[...] = src
    else:
        copy_all([(dst, src)])
