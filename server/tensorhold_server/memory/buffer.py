"""The bytes of one tensor, and what holds them."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tensorhold._common.system.libc import PAGE
from tensorhold_server.devices.base import ALIGNMENT, Device, Span
from tensorhold_server.memory.loan_locks import NEIGHBOUR_BYTES, LoanLock

if TYPE_CHECKING:
    from tensorhold_server.memory.pool import Pool

PAGE_ALIGNED_FROM = 1 << 20  # bytes: such a buffer has whole pages, so the disk can read it directly

stamps = itertools.count(1)


class Holders(NamedTuple):
    """Whether anyone can see a buffer, apart from one name."""

    names: bool
    views: bool  # which last as long as their processes like
    reads: bool  # which will end by themselves


@dataclass(eq=False, slots=True)
class Buffer(Span):
    """It is freed once no name holds it, nothing references or retains it, and no process maps it.

    While only names hold it, compaction may move it. So reference or retain it before touching its bytes.
    While nothing references it, an append may make it longer.
    """

    pool: "Pool"
    place: int | None  # in the pool's free ranges, if it shares its slab
    references: int = 1  # readers, for whom its contents must not change
    retains: int = 0  # holders that only need it not to move, and allow writes in place
    names: int = 0
    lasting: int = 0  # those of its references that, like views, are not worth waiting for
    temporary: bool = False  # it may overdraw the quota, so no name may hold it until it is admitted
    moving: bool = False  # compaction is copying it; whoever references or retains it calls the move off
    loans: list[LoanLock] | None = None  # some of these may have ended, which only the OS knows
    lent_sizes: dict[LoanLock, int] | None = None  # once it has grown while lent: its size when each of those was made
    lent_briefly: bool = False  # whether any of those may be temporary, so that views need not be searched for one
    mirrors: "dict[Pool, Buffer] | None" = None
    # A prefix lies over the front of its base, and takes that memory over when the base is freed.
    base: "Buffer | None" = None
    prefix: "Buffer | None" = None
    on_free: Callable[[], None] | None = None  # set if its slab is not the pool's, but was adopted
    last_name: tuple[str, int] = ("", 0)  # the latest name to let go of it, and that name's version, for reports
    # Identifies its contents: a write in place changes it, except through a live view.
    stamp: int = field(default_factory=stamps.__next__)

    @property
    def device(self) -> Device:
        return self.pool.device

    @property
    def room(self) -> int:
        return room_for(self.nbytes)

    def loan(self, presumed: Collection[LoanLock] = ()) -> LoanLock | None:
        """One of its loans that is still held, or is `presumed` to be. Nothing may lend the buffer meanwhile."""
        while self.loans:
            if (lock := self.loans[-1]) in presumed or lock.is_held():
                return lock
            self._forget_size(self.loans.pop())
        return None

    def add_loan(self, lock: LoanLock, held: set[LoanLock]) -> None:
        """Two older loans are checked each time, so that ended ones do not pile up. `held` caches those found held."""
        loans = self.loans = self.loans or []
        if self.lent_sizes is not None:
            self.lent_sizes[lock] = self.nbytes
        if lock.key and lock in loans:
            return
        for older in loans[:2]:
            if older in held or older.is_held():
                held.add(older)
                loans.append(older)
            else:
                self._forget_size(older)
            del loans[0]
        loans.append(lock)
        self.lent_briefly |= lock.temporary

    def lent_size(self, lock: LoanLock) -> int:
        """The bytes that the loan's views may see. Later views may join a small buffer's loan, so there is a floor."""
        return max((self.lent_sizes or {}).get(lock, self.nbytes), min(self.nbytes, NEIGHBOUR_BYTES))

    def is_read(self) -> bool:
        if self.lent_briefly and not self.references:
            self.lent_briefly = any(lock.temporary and lock.is_held() for lock in reversed(self.loans or ()))
        return self.references > 0 or self.lent_briefly

    def is_viewed(self) -> bool:
        return self.lasting > 0 or any(not lock.temporary and lock.is_held() for lock in reversed(self.loans or ()))

    def _forget_size(self, lock: LoanLock) -> None:
        if self.lent_sizes:
            self.lent_sizes.pop(lock, None)


def room_for(nbytes: int) -> int:
    unit = PAGE if nbytes > PAGE_ALIGNED_FROM - ALIGNMENT else ALIGNMENT
    return (nbytes + unit - 1) & -unit or unit
