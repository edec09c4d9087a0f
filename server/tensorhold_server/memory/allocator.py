"""Allocation within each device's quota, and what happens when a device is full."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from tensorhold._common.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol.wire import total_bytes
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.devices import canonical_name
from tensorhold_server.devices.base import Device, DeviceSlab
from tensorhold_server.memory import loan_locks
from tensorhold_server.memory.buffer import Buffer, room_for
from tensorhold_server.memory.growth import GrowingReserve
from tensorhold_server.memory.loan_locks import LoanLock
from tensorhold_server.memory.pool import OVERDRAFT, Pool
from tensorhold_server.memory.reference_counts import ReferenceCounts
from tensorhold_server.process import heap
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.process.peers import Peer

IDLE_SECONDS = 5.0  # that freed memory waits for reuse
_WORTH_A_HEAP_TRIM = 16 << 20  # bytes
_COLLECTED_PER_ALLOCATION = 8  # loans
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02  # seconds between polls, since nothing signals the end of a loan
_MOST_SECONDS_FOR_READS = 120.0  # a client that was stopped in the middle of a read may never end it

Taken = TypeVar("Taken")


class PoolUsage(NamedTuple):
    """In bytes, as DeviceInfo explains them."""

    limit: int
    used: int
    held: int
    mirrored: int
    pinned: int
    reserved: int


class Requester(Protocol):
    """The work that asks for memory."""

    pause: Callable[[float], None]
    label: str
    peer: Callable[[], Peer]
    since: float  # by time.monotonic()

    def held(self) -> Collection[Buffer]:
        """The buffers that it holds itself, whose release it must not wait for."""


class Allocator(ReferenceCounts):
    def __init__(self, devices: Sequence[Device], limit: int | None = None) -> None:
        self._trimmer = Alarm("slab trimmer", self._return_unused)
        super().__init__(on_free=partial(self._trimmer.within, IDLE_SECONDS))
        self.pools = {device.name: Pool(device, limit or device.capacity) for device in devices}
        self.default, self.host = self.pools[devices[0].name], self.pools["cpu"]
        self._reserves = {pool: GrowingReserve(pool, self._lock) for pool in self.pools.values()}
        self.work: set[Requester] = set()  # all that is under way and has a label
        self._next_compaction = 0.0
        self._freed_name_bytes = 0  # since the heap was last trimmed for them

    def pool(self, name: str, default: Pool | None = None) -> Pool:
        if not name:
            return default or self.default
        pool = self.pools.get(name) or self.pools.get(canonical_name(name))
        if pool is None:
            served = ", ".join(self.pools)
            raise InvalidArgumentError(f"this server has no device {canonical_name(name)}; it serves {served}")
        return pool

    def usage(self, pool: Pool) -> PoolUsage:
        with self._lock:
            mirrored = total_bytes(pool.mirrors)
            reserved = pool.slabs.reserved + pool.adopted + pool.name_charge(0)
            return PoolUsage(pool.limit, pool.used, pool.held, mirrored, pool.used - pool.held - mirrored, reserved)

    def unnamed(self) -> tuple[list[tuple[Buffer, LoanLock]], set[Buffer]]:
        """The loans of buffers that no name holds, and the buffers that only reads and saves under way keep."""
        self._reclaim()
        with self._lock:
            leaving = {buffer for pool in self.pools.values() for buffer in pool.leaving}
            buffers = leaving.union(*self._only_lent.values())
            loans = [(buffer, lock) for buffer in buffers for lock in tuple(buffer.loans or ())]
            held = {lock for lock in {lock for _, lock in loans} if lock.is_held()}
        return [(buffer, lock) for buffer, lock in loans if lock in held], leaving

    def allocate(
        self, pool: Pool, sizes: Sequence[int], work: Requester, *, temporary: bool = False, scratch: bool = False
    ) -> list[Buffer]:
        """Buffers with any contents, each referenced once. `References` explains the options."""
        if self._only_lent:
            self.collect_loans(_COLLECTED_PER_ALLOCATION)  # the last call's result is often the best fit for this one's
        total = sum(sizes)
        if not self._charge(pool, total, temporary, scratch):
            self._charge_when_free(pool, total, work, temporary, scratch)
        buffers: list[Buffer] = []
        try:
            while True:
                with self._lock:
                    for nbytes in sizes[len(buffers) :]:
                        if not (buffer := pool.slabs.take(nbytes)):
                            break
                        buffer.temporary = temporary
                        buffers.append(buffer)
                    else:
                        if scratch:
                            pool.scratch_on_order -= total
                            pool.leaving.update(buffers)
                        return buffers
                buffers.append(self._in_new_slab(pool, nbytes, work, buffers))
                buffers[-1].temporary = temporary
        except BaseException:
            with self._lock:
                pool.scratch_on_order -= total if scratch else 0
                pool.count(-sum(sizes[len(buffers) :]), temporary=temporary)
            self.drop_references(buffers)
            raise

    def grow(self, buffer: Buffer, nbytes: int, work: Requester, own_retains: int) -> bool:
        """Make the buffer longer, with any contents in its new bytes, unless it should be copied instead.

        It may move if no view maps it, and nothing but this work retains it.
        """
        if buffer.on_free:  # its slab is not the pool's
            return False
        pool, more = buffer.pool, nbytes - buffer.nbytes
        if not self._charge(pool, more, False, False):
            self._charge_when_free(pool, more, work)
        try:
            for _ in _attempts(work):
                with self._lock:
                    copy_fits, viewed = pool.fits(buffer.nbytes, temporary=False), buffer.loan() is not None
                    worth_a_slab = nbytes >= pool.slabs.least_growing or not copy_fits
                    may_move = worth_a_slab and not viewed and buffer.retains <= own_retains
                if self._grow_or_move(buffer, nbytes, work, may_move):
                    more = 0
                    return True
                if copy_fits or viewed:  # otherwise a save is reading it, which will end
                    break
        finally:
            if more:
                with self._lock:
                    pool.count(-more, temporary=False)
        return False

    def shrink(self, buffer: Buffer, nbytes: int) -> None:
        """Undo a `grow`, for a write that has failed."""
        with self._lock:
            buffer.pool.shrink(buffer, nbytes)

    def adopt(
        self, slab: DeviceSlab, nbytes: int, on_free: Callable[[], None], work: Requester, replacing: Buffer | None
    ) -> Buffer:
        if replacing is None:
            self._charge_when_free(self.host, nbytes, work)
        else:
            self.admit((replacing,))
        with self._lock:
            if replacing is not None:
                self.host.take_over_charge(replacing)
            self.host.adopted += nbytes
        return Buffer(slab, 0, nbytes, self.host, None, on_free=on_free)

    def admit(self, gained: Iterable[Buffer], name_bytes: int = 0) -> None:
        """Refuse a commit whose names would overdraw a quota, by their own bytes or by holding temporary buffers.

        Buffers that are admitted count in full from then on. It never waits.
        """
        temporary = [buffer for buffer in gained if buffer.temporary]
        if not temporary and (name_bytes <= 0 or not self.host.name_charge(name_bytes)):
            return
        if self._admit(temporary, name_bytes):
            self._reclaim(*self.pools.values())
            if shortage := self._admit(temporary, name_bytes):
                raise OutOfMemoryError(shortage)

    def rename(self, gained: Iterable[Buffer], lost: Iterable[Buffer], name_bytes: int = 0) -> None:
        """Update the counts after a commit: each of `gained` has one more name, and each of `lost` one fewer."""
        with self._lock:
            if name_bytes:
                self.host.count_names(name_bytes)
                self._freed_name_bytes = max(self._freed_name_bytes - name_bytes, 0)
                if self._freed_name_bytes > _WORTH_A_HEAP_TRIM:
                    self._freed_name_bytes = 0
                    heap.trim_soon()
            self._rename(gained, lost)

    def _admit(self, temporary: Collection[Buffer], name_bytes: int) -> str | None:
        """Count the temporary buffers in full if they and the names fit. Otherwise return the reason."""
        with self._lock:
            for pool in self.pools.values():
                own = total_bytes({buffer for buffer in temporary if buffer.pool is pool})
                names = max(pool.name_charge(name_bytes) - pool.name_charge(0), 0) if pool is self.host else 0
                if own + names and pool.used - pool.temporary + own + names > pool.limit:
                    shortage = pool.shortage(own + names, own)
                    return shortage if own else f"for its names and metadata {shortage}"
            for buffer in temporary:
                buffer.pool.settle(buffer)
        return None

    def _reclaim(self, *pools: Pool) -> None:
        """Free what is only being kept for convenience: buffers whose loans have ended, and unused mirrors."""
        loan_locks.settle_all(even_busy_files=True)
        self.collect_loans()
        for pool in pools:
            self._evict_mirrors(pool)

    def _charge(self, pool: Pool, nbytes: int, temporary: bool, scratch: bool) -> bool:
        """Count that much more as used, if it fits."""
        with self._lock:
            if fits := pool.fits(nbytes, temporary=temporary):
                pool.count(nbytes, temporary=temporary)
                if scratch:
                    pool.scratch_on_order += nbytes
            return fits

    def _charge_when_free(
        self, pool: Pool, nbytes: int, work: Requester, temporary: bool = False, scratch: bool = False
    ) -> None:
        """Make room in each way that loses nothing, cheapest first. The last is to wait for reads under way."""
        if nbytes <= pool.limit + OVERDRAFT:
            self.collect_loans()
            own = set(work.held())
            for _ in _attempts(work):
                if self._charge(pool, nbytes, temporary, scratch):
                    return
                self._reclaim(pool)
                with self._lock:
                    if not pool.will_fit(nbytes, own, temporary=temporary):
                        break
                if self._charge(pool, nbytes, temporary, scratch):
                    return
        raise OutOfMemoryError(pool.shortage(nbytes))

    def _grow_or_move(self, buffer: Buffer, nbytes: int, work: Requester, may_move: bool) -> bool:
        """Where a GPU cannot hold the buffer twice, it moves by way of the host."""
        pool, more, device = buffer.pool, nbytes - buffer.nbytes, buffer.device
        attempt = partial(self._reserves[pool].grow, buffer, nbytes, may_move=may_move)
        if nbytes > device.largest_slab:
            raise OutOfMemoryError(f"a tensor on {device.name} has at most {format_size(int(device.largest_slab))}")
        try:
            return self._from_device(pool, more, more, attempt, work, [])
        except OutOfMemoryError:
            if pool is self.host or not buffer.nbytes or pool.slabs.reserved + more > pool.reserve_limit:
                raise
        cause = f"it must move to grow, and {device.name} has no room for it twice"
        if buffer.place is not None:
            raise OutOfMemoryError(f"{cause}: that takes {format_size(nbytes)} more")
        try:
            (staged,) = self.allocate(self.host, (buffer.nbytes,), work, temporary=True)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{cause}. To move by way of the host {error}") from None
        try:
            assert staged.slab.host is not None
            through = staged.slab.host[staged.offset : staged.offset + staged.nbytes]
            return self._from_device(pool, more, more, partial(attempt, through=through), work, [])
        finally:
            self.drop_references((staged,))

    def _in_new_slab(self, pool: Pool, nbytes: int, work: Requester, fresh: list[Buffer]) -> Buffer:
        size = pool.slabs.size_for(room_for(nbytes))
        slab = self._from_device(pool, nbytes, size, partial(self._reserves[pool].new_slab, size), work, fresh)
        with self._lock:
            return pool.slabs.take_from(slab, nbytes)

    def _from_device(
        self, pool: Pool, nbytes: int, size: int, take: Callable[[], Taken | None], work: Requester, fresh: list[Buffer]
    ) -> Taken:
        """Call `take`, which reserves about `size` bytes for `nbytes`, and compact for as long as it gives None."""
        reserve = self._reserves[pool]
        if pool.slabs.reserved + size > pool.limit:
            reserve.trim()
        if (taken := take()) is not None:
            return taken
        for _ in _attempts(work):
            self._reclaim(pool)
            reserve.trim()
            if (taken := take()) is not None:
                return taken
            # Asked first, since a reader that keeps a buffer from moving may have gone by the end of the compaction.
            worth_retrying = reserve.awaits_readers([*work.held(), *fresh])
            reserve.compact_for(size, set(fresh))
            if (taken := take()) is not None:
                return taken
            if not worth_retrying:
                break
        in_gaps = pool.slabs.reserved + size > pool.reserve_limit
        cause = "in gaps between tensors that views keep in place" if in_gaps else "more than the device can give now"
        raise OutOfMemoryError(f"{pool.shortage(nbytes, nbytes)}; what is free is {cause}")

    def _return_unused(self) -> None:
        now = time.monotonic()
        for reserve in self._reserves.values():
            if (oldest := reserve.trim(now - IDLE_SECONDS)) is not None:
                self._trimmer.by(max(oldest + IDLE_SECONDS, now + IDLE_SECONDS / 10))
        if now >= self._next_compaction:
            self._next_compaction = now + IDLE_SECONDS
            unfinished = [reserve.compact_unused() for reserve in self._reserves.values()]
            if not any(unfinished):
                return
        self._trimmer.by(self._next_compaction)


def _attempts(work: Requester) -> Iterator[None]:
    """Yields at once, and then after each pause. An attempt that took long is followed by as long a pause."""
    pause, deadline = _SHORTEST_PAUSE, time.monotonic() + _MOST_SECONDS_FOR_READS
    while (started := time.monotonic()) < deadline:
        yield
        work.pause(max(pause, time.monotonic() - started))
        pause = min(2 * pause, _LONGEST_PAUSE)
