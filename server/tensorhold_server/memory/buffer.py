"""The bytes of one tensor, and what holds them."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tensorhold._common.system.libc import PAGE
from tensorhold_server.devices.base import ALIGNMENT, Device, Span
from tensorhold_server.memory.loan_locks import LoanLock

if TYPE_CHECKING:
    from tensorhold_server.memory.pool import Pool

PAGE_ALIGNED_FROM = 1 << 20  # bytes: such a buffer has whole pages, so the disk can read it directly

stamps = itertools.count(1)


class Holders(NamedTuple):
    """Who can see a buffer, besides one name."""

    names: bool
    views: bool  # which last as long as their processes like
    reads: bool  # which will end by themselves


@dataclass(eq=False, slots=True)
class Buffer(Span):
    """It is freed once no name holds it, nothing references or retains it, and no process maps it.

    While only names hold it, compaction may move it. So reference or retain it before touching its bytes.
    """

    pool: "Pool"
    place: int | None  # in the pool's free ranges, if it shares its slab
    references: int = 1  # readers, for whom its contents must not change
    retains: int = 0  # those who only need it to stay where it is
    names: int = 0
    saved_as: str = ""  # the last saved name to take it, which may hold it still
    temporary: bool = False  # it may overdraw the quota, so no name may hold it until it is admitted
    moving: bool = False  # compaction is copying it; whoever references or retains it calls the move off
    loans: list[LoanLock] | None = None  # some may have ended; only the kernel knows
    mirrors: "dict[Pool, Buffer] | None" = None
    # A prefix lies over the front of its base, and takes that memory over when the base is freed.
    base: "Buffer | None" = None
    prefix: "Buffer | None" = None
    on_free: Callable[[], None] | None = None  # of one whose slab belongs to somebody else
    stamp: int = field(default_factory=stamps.__next__)  # no other contents have had it, unless it is live

    @property
    def device(self) -> Device:
        return self.pool.device

    @property
    def room(self) -> int:
        return room_for(self.nbytes)

    def loan(self, presumed: Collection[LoanLock] = ()) -> LoanLock | None:
        """A loan of it that has not ended, or is among `presumed`. Nothing may be lending it meanwhile."""
        while self.loans:
            if (lock := self.loans[-1]) in presumed or lock.is_held():
                return lock
            self.loans.pop()
        return None

    def is_read(self) -> bool:
        return self.references > 0 or any(lock.temporary and lock.is_held() for lock in reversed(self.loans or ()))

    def is_viewed(self) -> bool:
        return any(not lock.temporary and lock.is_held() for lock in reversed(self.loans or ()))


def room_for(nbytes: int) -> int:
    unit = PAGE if nbytes > PAGE_ALIGNED_FROM - ALIGNMENT else ALIGNMENT
    return (nbytes + unit - 1) & -unit or unit
