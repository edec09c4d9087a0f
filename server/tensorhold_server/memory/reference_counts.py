"""Who holds each buffer: names, references, retainers, mirrors and loans. The last to let go frees it."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from tensorhold_server.memory import loan_locks
from tensorhold_server.memory.buffer import Buffer, Holders, stamps
from tensorhold_server.memory.loan_locks import LoanLock
from tensorhold_server.memory.pool import Pool
from tensorhold_server.process.alarm import Alarm

_COLLECT_SECONDS = 0.2


class ReferenceCounts:
    def __init__(self, on_free: Callable[[], None]) -> None:
        self._on_free = on_free
        self._lock = threading.Lock()
        self._only_lent: dict[LoanLock, list[Buffer]] = {}  # buffers that only loans hold, by one such loan
        self._collector = Alarm("loan collector", self._collect_in_background)
        self._disowned: deque[Callable[[], None]] = deque()  # the callbacks of adopted buffers that have been freed

    def add_references(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                buffer.references += 1
                buffer.moving = False

    def drop_references(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                buffer.references -= 1
                if not (buffer.references or buffer.names or buffer.retains):
                    self._free(buffer)

    def count_lasting(self, buffers: Iterable[Buffer], change: int) -> None:
        """Note that a reference to each will last, or with -1 that it no longer does."""
        with self._lock:
            for buffer in buffers:
                buffer.lasting += change

    def retain(self, buffers: Iterable[Buffer]) -> None:
        """Keep them from being freed or moved, until `release`. Unlike a reference, this does not count as a reader."""
        with self._lock:
            for buffer in buffers:
                buffer.retains += 1
                buffer.moving = False

    def release(self, buffers: Iterable[Buffer]) -> None:
        with self._lock:
            for buffer in buffers:
                buffer.retains -= 1
                if not (buffer.retains or buffer.names or buffer.references):
                    self._free(buffer)

    def prefix(self, base: Buffer, nbytes: int) -> Buffer:
        with self._lock:
            assert nbytes <= base.nbytes
            assert not any((base.base, base.prefix, base.on_free))
            base.moving = False
            base.prefix = Buffer(base.slab, base.offset, nbytes, base.pool, base.place, base=base)
            return base.prefix

    def holders(self, buffer: Buffer) -> Holders:
        with self._lock:
            if buffer.loans:
                loan_locks.settle(buffer.nbytes, buffer.loans)
            reads = buffer.is_read() or bool(buffer.base or buffer.prefix)
            return Holders(buffer.names > 1 or buffer.lasting > 0, buffer.is_viewed(), reads)

    def is_private(self, buffer: Buffer) -> bool:
        """Whether only one name can see it."""
        with self._lock:
            if buffer.names != 1 or buffer.references or buffer.base or buffer.prefix:
                return False
            if buffer.loans:
                loan_locks.settle(buffer.nbytes, buffer.loans)
            return buffer.loan() is None

    def written(self, buffer: Buffer) -> None:
        """Note that the buffer was written in place, which makes its mirrors stale."""
        with self._lock:
            buffer.stamp = next(stamps)
            self._drop_mirrors(buffer)

    def mirror_of(self, buffer: Buffer, pool: Pool) -> Buffer | None:
        """The buffer's copy on that device, if there is one. The caller gets a reference to it."""
        with self._lock:
            if mirror := buffer.mirrors and buffer.mirrors.get(pool):
                mirror.references += 1
            return mirror or None

    def keep_mirror(self, buffer: Buffer, mirror: Buffer) -> None:
        with self._lock:
            buffer.mirrors = {**(buffer.mirrors or {}), mirror.pool: mirror}
            mirror.pool.mirrors[mirror] = buffer
            mirror.references += 1

    def collect_loans(self, most: int | None = None) -> None:
        """Free the buffers whose last loan has ended; with `most`, look only at that many of the latest."""
        with self._lock:
            suspects = list(itertools.islice(reversed(self._only_lent), most))
        for lock in suspects:
            with self._lock:
                if lock in self._only_lent and not lock.is_held():
                    for buffer in self._only_lent.pop(lock):
                        self._free(buffer)

    def _rename(self, gained: Iterable[Buffer], lost: Iterable[Buffer]) -> None:
        for buffer in gained:
            if not buffer.names:
                buffer.pool.held += buffer.nbytes
                buffer.pool.leaving.discard(buffer)
                if buffer.temporary:
                    buffer.pool.settle(buffer)
            buffer.names += 1
        for buffer in lost:
            buffer.names -= 1
            if not buffer.names:
                buffer.pool.held -= buffer.nbytes
                if buffer.references or buffer.retains:
                    buffer.pool.leaving.add(buffer)
                else:
                    self._free(buffer)

    def _free(self, buffer: Buffer) -> None:
        """Free a buffer that no name or call holds. If it is still lent, it is freed when its last loan ends."""
        buffer.moving = False
        if buffer.mirrors:
            self._drop_mirrors(buffer)
        if buffer.loans:
            loan_locks.settle(buffer.nbytes, buffer.loans)
            if buffer.lent_sizes:
                buffer.loans.sort(key=buffer.lent_size)  # so that the loan to wait for is the one that sees the most
            if lock := buffer.loan(self._only_lent):
                if (seen := buffer.lent_size(lock)) < buffer.nbytes:  # no view has the rows appended since
                    buffer.pool.shrink(buffer, seen)
                self._only_lent.setdefault(lock, []).append(buffer)
                if lock.temporary:
                    buffer.pool.leaving.add(buffer)
                self._collector.within(_COLLECT_SECONDS)
                return
        buffer.pool.give(buffer)
        self._on_free()
        if buffer.on_free:
            self._disowned.append(buffer.on_free)
            self._collector.within(0)

    def _drop_mirrors(self, buffer: Buffer) -> None:
        for mirror in list((buffer.mirrors or {}).values()):
            self._drop_mirror(mirror)

    def _drop_mirror(self, mirror: Buffer) -> None:
        siblings = mirror.pool.mirrors.pop(mirror).mirrors
        assert siblings is not None
        del siblings[mirror.pool]
        mirror.references -= 1
        if not mirror.references:
            self._free(mirror)

    def _evict_mirrors(self, pool: Pool) -> None:
        with self._lock:
            for mirror in [each for each in pool.mirrors if each.references == 1 and each.loan() is None]:
                self._drop_mirror(mirror)

    def _collect_in_background(self) -> None:
        started = time.thread_time()
        loan_locks.settle_all(even_busy_files=False)
        self.collect_loans()
        if self._only_lent:  # with very many loans, look less often rather than keep a core busy
            self._collector.within(max(_COLLECT_SECONDS, 20 * (time.thread_time() - started)))
        while self._disowned:
            self._disowned.popleft()()
