"""Who holds each buffer, and what happens when a device is full."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

from tensorhold._shared.devices import canonical_name
from tensorhold._shared.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold_server.alarm import Alarm
from tensorhold_server.devices.base import Device, Slab
from tensorhold_server.memory.loans import holder, is_held
from tensorhold_server.memory.pool import Buffer, Lock, Pool, room_for, stamps

IDLE_SECONDS = 5.0  # that a free slab waits for reuse
_SWEEP_SECONDS = 0.2
_QUICK_SWEEP = 8  # loans
_OVERDRAFT = 64 << 20  # for passing results, so that a full store can still be read and updated


class Usage(NamedTuple):
    """In bytes, as DeviceInfo explains them."""

    limit: int
    used: int
    held: int
    mirrored: int
    pinned: int
    reserved: int


class Memory:
    def __init__(self, devices: Sequence[Device], limit: int | None = None) -> None:
        self.pools = {device.name: Pool(device, limit or device.capacity) for device in devices}
        self.default, self.host = self.pools[devices[0].name], self.pools["cpu"]
        # Called before a refusal. It blocks until memory that is only passingly pinned (by a save) is free.
        self.wait_for_room: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._only_lent: dict[Lock, list[Buffer]] = {}  # by the loan that each waits for
        self._sweeper = Alarm("loan sweeper", self._sweep_all)
        self._trimmer = Alarm("slab trimmer", self._trim_all)

    def pool(self, name: str, default: Pool | None = None) -> Pool:
        if not name:
            return default or self.default
        pool = self.pools.get(name) or self.pools.get(canonical_name(name))
        if pool is None:
            served = ", ".join(self.pools)
            raise InvalidArgumentError(f"this server has no device {canonical_name(name)}; it serves {served}")
        return pool

    def usage(self, pool: Pool) -> Usage:
        with self._lock:
            mirrored = sum(mirror.nbytes for mirror in pool.mirrors)
            pinned = pool.used - pool.held - mirrored
            return Usage(pool.limit, pool.used, pool.held, mirrored, pinned, pool.reserved)

    def allocate(self, pool: Pool, sizes: Sequence[int], *, passing: bool = False) -> list[Buffer]:
        """Buffers with any contents, each pinned once."""
        total, limit = sum(sizes), pool.limit + (_OVERDRAFT if passing else 0)
        if self._only_lent:
            self.sweep(_QUICK_SWEEP)  # the last call's result is often the best fit for this one's
        buffers: list[Buffer] = []
        if not self._charge(pool, total, limit):
            self._make_room(pool, lambda: self._charge(pool, total, limit), pool.shortage, total)
        try:
            while True:
                with self._lock:
                    while len(buffers) < len(sizes) and (buffer := pool.take(sizes[len(buffers)])):
                        buffers.append(buffer)
                if len(buffers) == len(sizes):
                    return buffers
                buffers.append(self._in_new_slab(pool, sizes[len(buffers)]))
        except BaseException:
            with self._lock:
                pool.used -= sum(sizes[len(buffers) :])
            self.unpin(buffers)
            raise

    def pin(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                buffer.pins += 1

    def unpin(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                buffer.pins -= 1
                if not buffer.pins and not buffer.names:
                    self._free(buffer)

    def rename(self, gained: Iterable[Buffer], lost: Iterable[Buffer]) -> None:
        """Count a name more for each of `gained`, and a name less for each of `lost`."""
        with self._lock:
            for buffer in gained:
                if not buffer.names:
                    buffer.pool.held += buffer.nbytes
                buffer.names += 1
            for buffer in lost:
                buffer.names -= 1
                if not buffer.names:
                    buffer.pool.held -= buffer.nbytes
                    if not buffer.pins:
                        self._free(buffer)

    def is_private(self, buffer: Buffer) -> bool:
        """Whether only one name can see it."""
        with self._lock:
            return buffer.names == 1 and not buffer.pins and holder(buffer) is None

    def written(self, buffer: Buffer) -> None:
        """Its contents changed in place."""
        with self._lock:
            buffer.stamp = next(stamps)
            self._drop_mirrors(buffer)

    def mirror_of(self, buffer: Buffer, pool: Pool) -> Buffer | None:
        """Its mirror there, pinned once more, if it has one."""
        with self._lock:
            if mirror := buffer.mirrors and buffer.mirrors.get(pool):
                mirror.pins += 1
            return mirror or None

    def keep_mirror(self, buffer: Buffer, mirror: Buffer) -> None:
        with self._lock:
            buffer.mirrors = {**(buffer.mirrors or {}), mirror.pool: mirror}
            mirror.pool.mirrors[mirror] = buffer
            mirror.pins += 1

    def sweep(self, most: int | None = None) -> None:
        """Free the buffers whose last loan has ended; with `most`, look only at that many of the latest."""
        with self._lock:
            suspects = list(itertools.islice(reversed(self._only_lent), most))
        for lock in suspects:
            with self._lock:
                if lock in self._only_lent and not is_held(lock):
                    for buffer in self._only_lent.pop(lock):
                        self._free(buffer)

    def _charge(self, pool: Pool, nbytes: int, limit: int) -> bool:
        with self._lock:
            if nbytes and pool.used + nbytes > limit:
                return False
            pool.used += nbytes
            return True

    def _make_room(self, pool: Pool, fits: Callable[[], bool], shortage: Callable[[int], str], need: int) -> None:
        """Try each way to free memory that loses nothing, cheapest first."""
        if need <= pool.reserve_limit:
            for remedy in (self.sweep, partial(self._evict_mirrors, pool), self.wait_for_room):
                remedy()
                if fits():
                    return
        raise OutOfMemoryError(shortage(need))

    def _in_new_slab(self, pool: Pool, nbytes: int) -> Buffer:
        size = pool.slab_size(room_for(nbytes))
        slab = self._new_slab(pool, size, trim=pool.reserved + size > pool.limit)

        def fits() -> bool:
            nonlocal slab
            slab = self._new_slab(pool, size, trim=True)
            return slab is not None

        def shortage(need: int) -> str:
            cause = "scattered in gaps between tensors" if pool.reserved + size > pool.reserve_limit else None
            return f"{pool.shortage(need)}; the rest is {cause or 'more than the device can give now'}"

        if slab is None:
            self._make_room(pool, fits, shortage, nbytes)
        assert slab is not None
        with self._lock:
            return pool.take_from(slab, nbytes)

    def _new_slab(self, pool: Pool, size: int, *, trim: bool) -> Slab | None:
        if trim:
            self._trim(pool, math.inf)
        with self._lock:
            if pool.reserved + size > pool.reserve_limit:
                return None
            pool.reserved += size
        slab = None
        try:
            slab = pool.device.allocate(size)
        except MemoryError:
            pass
        finally:
            with self._lock:
                pool.reserved += (slab.nbytes if slab else 0) - size
        return slab

    def _free(self, buffer: Buffer) -> None:
        if buffer.mirrors:
            self._drop_mirrors(buffer)
        if buffer.loans and (lock := holder(buffer, self._only_lent)):
            self._only_lent.setdefault(lock, []).append(buffer)
            self._sweeper.within(_SWEEP_SECONDS)
        else:
            self._give(buffer)

    def _give(self, buffer: Buffer) -> None:
        if buffer.pool.give(buffer):
            self._trimmer.within(IDLE_SECONDS)

    def _drop_mirrors(self, buffer: Buffer) -> None:
        for mirror in list((buffer.mirrors or {}).values()):
            self._drop_mirror(mirror)

    def _drop_mirror(self, mirror: Buffer) -> None:
        siblings = mirror.pool.mirrors.pop(mirror).mirrors
        assert siblings is not None
        del siblings[mirror.pool]
        mirror.pins -= 1
        if not mirror.pins:
            self._free(mirror)

    def _evict_mirrors(self, pool: Pool) -> None:
        with self._lock:
            for mirror in [each for each in pool.mirrors if each.pins == 1 and holder(each) is None]:
                self._drop_mirror(mirror)

    def _sweep_all(self) -> None:
        started = time.thread_time()
        self.sweep()
        if self._only_lent:  # with very many loans, sweep less often rather than keep a core busy
            self._sweeper.within(max(_SWEEP_SECONDS, 20 * (time.thread_time() - started)))

    def _trim_all(self) -> None:
        for pool in self.pools.values():
            self._trim(pool, time.monotonic() - IDLE_SECONDS)

    def _trim(self, pool: Pool, before: float) -> None:
        with self._lock:
            slabs, next_oldest = pool.withdraw_idle(before)
        if next_oldest is not None:
            self._trimmer.by(max(next_oldest + IDLE_SECONDS, time.monotonic() + IDLE_SECONDS / 10))
        for slab in slabs:
            pool.device.free(slab)
            with self._lock:
                pool.reserved -= slab.nbytes


class Pins:
    """The buffers that one piece of work holds. All are let go when it ends, however it ends."""

    __slots__ = ("_buffers", "memory")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._buffers: list[Buffer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._buffers:
            self.memory.unpin(self._buffers)
            self._buffers = []

    def allocate(self, pool: Pool, nbytes: int, *, passing: bool = False) -> Buffer:
        """With `passing`, for a buffer that no name will hold, it may overdraw the quota a little."""
        return self.allocate_many(pool, (nbytes,), passing=passing)[0]

    def allocate_many(self, pool: Pool, sizes: Sequence[int], *, passing: bool = False) -> list[Buffer]:
        buffers = self.memory.allocate(pool, sizes, passing=passing)
        self._buffers += buffers
        return buffers

    def add(self, buffers: Sequence[Buffer]) -> None:
        """Pin buffers that something else is sure to hold meanwhile."""
        self.memory.pin(buffers)
        self._buffers += buffers

    def mirror_of(self, buffer: Buffer, pool: Pool) -> Buffer | None:
        if mirror := self.memory.mirror_of(buffer, pool):
            self._buffers.append(mirror)
        return mirror
