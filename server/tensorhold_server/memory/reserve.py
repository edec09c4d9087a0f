"""What one pool has taken from its device, and giving it back: idle slabs whole, and gaps by compaction.

Compaction closes the slabs with the most gaps, and packs their buffers into new slabs of exactly the size needed.
A buffer that is in use cannot move. On the host, the pages around it are discarded instead.
"""

import math
import threading
from collections.abc import Collection, Container, Sequence
from operator import attrgetter

import numpy as np

from tensorhold._common.sizes import round_up
from tensorhold._common.system.libc import PAGE
from tensorhold._common.tensor.dtypes import UINT64
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.base import ALIGNMENT, DeviceSlab, Span
from tensorhold_server.memory.buffer import PAGE_ALIGNED_FROM, Buffer
from tensorhold_server.memory.loan_locks import LoanLock
from tensorhold_server.memory.pool import Pool
from tensorhold_server.memory.slabs import Arena
from tensorhold_server.plan.map import plan_bytes, plan_gather

# The share of a slab that must be gaps for compaction to take it: when memory is short, and when it only lies unused.
_PRESSED, _AT_LEISURE = 1 / 64, 1 / 8


class Reserve:
    def __init__(self, pool: Pool, lock: threading.Lock) -> None:
        self._pool, self._slabs, self._lock = pool, pool.slabs, lock
        self._compacting = threading.Lock()  # also keeps a slab from being freed while it is being copied from

    def new_slab(self, size: int, *, bounded: bool = True) -> DeviceSlab | None:
        """None if the device has no room for it, or if it is `bounded` and the pool's reserve limit has none."""
        with self._lock:
            if bounded and self._slabs.reserved + size > self._pool.reserve_limit:
                return None
            self._slabs.reserved += size
        slab = None
        try:
            slab = self._pool.device.allocate(size)
        except MemoryError:
            pass
        finally:
            with self._lock:
                self._slabs.reserved += (slab.nbytes if slab else 0) - size
        return slab

    def trim(self, before: float = math.inf) -> float | None:
        """Free the slabs that fell idle by then. Returns when the oldest other did."""
        with self._compacting:
            return self._trim(before)

    def compact_for(self, size: int, fresh: Container[Buffer]) -> None:
        """Make room for a new slab. `fresh` buffers are referenced by the caller alone, and have no contents yet."""
        excess = self._slabs.reserved + size - self._pool.reserve_limit
        # Go a little further than is needed, or each of the next few slabs would need this again.
        self._compact(excess + self._pool.limit // 64 if excess > 0 else math.inf, _PRESSED, fresh)

    def compact_unused(self) -> bool:
        """Give back the gaps that have not been needed since the last call. Returns whether the next may give more."""
        pool = self._pool
        with self._lock:
            lately_used, pool.peak = max(pool.peak - pool.used, 0), pool.used
            waste = sum(arena.waste for arena in self._slabs.arenas.values()) - pool.device.slab_bytes
        if waste - lately_used > pool.used * _AT_LEISURE:
            blocked = self.awaits_readers(())
            self._compact(waste - lately_used, _AT_LEISURE, ())
            return blocked or lately_used > 0
        return lately_used > 0 and waste > 0

    def awaits_readers(self, own: Collection[Buffer]) -> bool:
        """Whether there are gaps that compaction can close only once others' work has ended."""
        mine = set(own)
        with self._lock:
            for arena in self._wasteful(_PRESSED):
                busy = [each for each in arena.buffers if each.retains or each.is_read() or each.is_viewed()]
                if busy and not any(each in mine or each in self._pool.mirrors or each.is_viewed() for each in busy):
                    return True
        return False

    def _trim(self, before: float) -> float | None:
        with self._lock:
            arenas, next_oldest = self._slabs.withdraw_idle(before)
        for arena in arenas:
            self._pool.device.free(arena.slab)
            with self._lock:
                self._slabs.reserved -= arena.reserved
        return next_oldest

    def _is_wasteful(self, arena: Arena, share: float) -> bool:
        """Whether gaps take over that share of the slab. Less than a new slab is rounded up by is not worth a move."""
        rounding = PAGE if arena.slab.discards else self._pool.device.slab_bytes // 128
        return arena.waste > max(arena.reserved * share, rounding)

    def _wasteful(self, share: float) -> list[Arena]:
        """The slabs that are worth compacting, emptiest first."""
        found = [arena for arena in self._slabs.arenas.values() if self._is_wasteful(arena, share)]
        return sorted(found, key=lambda arena: arena.occupied / arena.reserved)

    def _compact(self, goal: float, share: float, fresh: Container[Buffer]) -> None:
        """Give back about `goal` bytes, from slabs that have more than that share of gaps."""
        with self._compacting:
            with self._lock:
                arenas, target = self._wasteful(share)[::-1], self._slabs.reserved - goal
            most = math.inf
            while arenas and self._slabs.reserved > target:
                batch = self._close_batch(arenas, most, share, fresh)
                nbytes = sum(buffer.room for leaving in batch.values() for buffer in leaving)
                if batch and not self._evacuate(batch, nbytes, fresh) and len(batch) > 1:
                    arenas += reversed(batch)  # the device may yet have room for less at a time
                    most = nbytes // 2

    def _close_batch(
        self, arenas: list[Arena], most: float, share: float, fresh: Container[Buffer]
    ) -> dict[Arena, list[Buffer]]:
        """Take slabs of one kind off the end of the list, for as long as the buffers that will leave fit in one."""
        batch: dict[Arena, list[Buffer]] = {}
        free = arenas[-1].free
        left = min(self._slabs.shared_size(free), most) if free else 0
        while arenas and arenas[-1].free is free and not (batch and arenas[-1].occupied > left):
            with self._lock:
                if leaving := self._close(arena := arenas.pop(), share, fresh):
                    batch[arena] = leaving
                    left -= sum(buffer.room for buffer in leaving)
            if not batch:
                break  # discarding may have been enough
        return batch

    def _close(self, arena: Arena, share: float, fresh: Container[Buffer]) -> list[Buffer]:
        """Close it to new buffers if that gains anything, and return those that should move out."""
        if not arena.buffers:
            return []
        # Discarding is cheaper than moving, but costs the huge pages around each gap. So it suits a full slab.
        if arena.slab.discards and (arena.free is None or arena.occupied > arena.waste):
            self._discard_gaps(arena)
            if arena.free is None or not self._is_wasteful(arena, share):
                return []
        held: set[LoanLock] = set()
        leaving = [buffer for buffer in arena.buffers if buffer in fresh or _can_move(buffer, held)]
        if len(leaving) < len(arena.buffers) and not arena.slab.discards:
            return []
        if not leaving:
            self._discard_gaps(arena)
        self._slabs.close(arena)
        for buffer in leaving:
            buffer.moving = True
        return leaving

    def _evacuate(self, batch: dict[Arena, list[Buffer]], nbytes: int, fresh: Container[Buffer]) -> bool:
        """Move the buffers to one new slab. Returns whether the device had room for that."""
        slab, offsets, touched = None, {}, list(batch)
        try:
            if slab := self.new_slab(nbytes, bounded=False):
                offsets = self._copy(list(batch.values()), slab, fresh)
        finally:
            with self._lock:
                if slab:
                    packed = self._slabs.begin(slab, next(iter(batch)).free)
                    for buffer, offset in offsets.items():
                        if buffer.moving:
                            self._slabs.move(buffer, packed, offset)
                    if not packed.buffers:
                        self._slabs.end(packed, -math.inf)
                    touched.append(packed)
                for arena in touched:
                    if arena.buffers and arena.slab.discards and self._is_wasteful(arena, _PRESSED):
                        self._discard_gaps(arena)
                    self._slabs.open(arena)
            self._trim(-math.inf)
        return slab is not None

    def _copy(self, sources: Sequence[list[Buffer]], slab: DeviceSlab, fresh: Container[Buffer]) -> dict[Buffer, int]:
        """Pack the buffers of some slabs into another, and return their offsets there. Page-aligned ones go first."""
        runs = [[buffer] for source in sources for buffer in source if buffer.room >= PAGE_ALIGNED_FROM]
        runs += [[buffer for buffer in source if buffer.room < PAGE_ALIGNED_FROM] for source in sources]
        offsets, end = {}, 0
        for run in filter(None, runs):
            run.sort(key=attrgetter("offset"))
            start = end
            for buffer in run:
                offsets[buffer] = end
                end += buffer.room
            if not all(buffer in fresh for buffer in run):
                _gather(run, Span(slab, start, end - start))
        return offsets

    def _discard_gaps(self, arena: Arena) -> None:
        """Return the whole pages in a slab's gaps to the system. The slab takes no new buffers after this.

        Hold the lock, or a gap might be reused meanwhile.
        """
        pages = [(round_up(start, PAGE), end // PAGE * PAGE) for start, end in arena.gaps()]
        pages = [(start, end) for start, end in pages if start < end]
        reserved = arena.slab.nbytes - sum(end - start for start, end in pages)
        if reserved < arena.reserved:
            self._slabs.close(arena)
            for start, end in pages:
                arena.slab.discard(start, end)
            self._slabs.reserved -= arena.reserved - reserved
            arena.reserved = reserved


def _can_move(buffer: Buffer, held: set[LoanLock]) -> bool:
    """Whether only names hold the buffer. `held` caches the loans found to be held, to save system calls."""
    if buffer.references or buffer.retains or buffer.prefix or not buffer.names:
        return False
    if lock := buffer.loan(held):
        held.add(lock)
    return lock is None


def _gather(buffers: Sequence[Buffer], dst: Span) -> None:
    """Copy buffers of one slab, one after another. It is one map however many they are, as a GPU needs."""
    first = buffers[0]
    if len(buffers) == 1:
        first.device.map(plan_bytes(first.nbytes), first, dst)
        return
    counts = np.array([buffer.room for buffer in buffers]) // ALIGNMENT
    firsts = np.array([buffer.offset for buffer in buffers]) // ALIGNMENT
    rows = np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
    units = make_spec(UINT64, (first.slab.nbytes // ALIGNMENT, ALIGNMENT // UINT64.itemsize))
    plan = plan_gather(units, select(units.shape, (rows,)), UINT64)
    first.device.map(plan, Span(first.slab, 0, first.slab.nbytes), dst)
