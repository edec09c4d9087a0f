"""One pool of threads for work that releases the GIL: copies, and the server's CPU kernels."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from tensorhold._common.sizes import ceil_div
from tensorhold._common.system import cgroups
from tensorhold._common.system.threads import NoThreadError, start_daemon
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.tiles import tiles

Item = TypeVar("Item")

_VISIBLE_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# More threads than a container's quota would spend it early in each period, and then all stand still.
CORES = math.ceil(min(_VISIBLE_CORES, cgroups.cpu_quota()))
_SHARE_BYTES = 2 << 20  # less than this is copied before another thread wakes
_SMALL_BYTES = 128 << 10
_LONG_JOB = 4  # items for each core


class _ThreadPool:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._threads = 0

    def submit(self, jobs: Sequence[Callable[[], None]]) -> None:
        with suppress(NoThreadError):
            while self._threads < len(jobs):
                start_daemon("tensorhold-compute", self._serve)
                self._threads += 1
        for job in jobs[: self._threads]:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_pool = cache(_ThreadPool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run(work: Callable[[Item], object], items: Iterable[Item], stop: Callable[[], None] = lambda: None) -> None:
    """Call `work` on every item. The caller works too, so a busy pool delays nobody.

    If one fails or the caller is interrupted, `stop` should make the others end soon.
    """
    items = list(items)
    if len(items) < 2:
        for item in items:
            work(item)
        return
    pending = iter(items)
    errors: list[BaseException] = []
    gives_way = len(items) > _LONG_JOB * CORES and sys.platform == "linux"

    def take_items() -> None:
        for item in pending:
            work(item)
            if gives_way:  # or each thread that a small call wakes would wait for the scheduler's next tick
                os.sched_yield()

    def assist(turn: threading.Lock) -> None:
        with turn:
            try:
                take_items()
            except BaseException as error:
                errors.append(error)
                stop()

    def await_helpers() -> None:
        for turn in turns:
            with turn:  # a helper that begins later finds no items
                pass

    turns = [threading.Lock() for _ in range(min(CORES, len(items)) - 1)]
    try:
        _pool().submit([partial(assist, turn) for turn in turns])
        take_items()
        await_helpers()
    except BaseException:
        items.clear()  # so that each helper stops after the item that it has
        stop()
        await_helpers()  # since they write to memory that the caller will free
        raise
    if errors:
        raise errors.pop()


def run_by_size(work: Callable[[int], object], sizes: Sequence[int]) -> None:
    """Call `work` on each position, largest first. Small jobs share a thread, or they would fight for the GIL."""
    small = [position for position, nbytes in enumerate(sizes) if nbytes < _SMALL_BYTES]
    large = sorted((p for p, nbytes in enumerate(sizes) if nbytes >= _SMALL_BYTES), key=lambda p: -sizes[p])
    jobs = [[position] for position in large]
    run(lambda positions: list(map(work, positions)), [small, *jobs] if small else jobs)


def copy(dst: Array, src: Array) -> None:
    """Copy between arrays of one shape, in any strides or byte order, on as many cores as pay."""
    if dst.nbytes < 2 * _SHARE_BYTES:
        dst[...] = src
    else:
        share = max(ceil_div(dst.size, CORES), _SHARE_BYTES // dst.itemsize)
        run(lambda tile: np.copyto(dst[tile], src[tile]), tiles(dst.shape, share))


def copy_bytes(dst: Array, src: memoryview) -> None:
    """As `copy`, to flat uint8."""
    if len(src) < _SMALL_BYTES:
        dst.data[:] = src
    else:
        copy(dst, np.frombuffer(src, np.uint8))
