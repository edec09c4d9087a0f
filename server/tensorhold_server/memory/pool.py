"""One device's memory: buffers cut from slabs, and freed slabs kept a while for reuse."""

import itertools
import time
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tensorhold._shared.sizes import format_size
from tensorhold_server.devices.base import ALIGNMENT, Device, Slab, Span
from tensorhold_server.ranges import FreeRanges

_SLAB_SPACING = 1 << 40  # between shared slabs in `FreeRanges`

stamps = itertools.count(1)


@dataclass(eq=False, slots=True)
class Lock:
    """A loan, as the lock that its borrowers hold."""

    file: int
    byte: int
    held: bool = True  # when last asked


@dataclass(eq=False, slots=True)
class Buffer(Span):
    """It is freed once no name holds it, nothing pins it, and no process maps it."""

    pool: "Pool"
    place: int | None  # in the pool's free ranges, if it shares its slab
    pins: int = 1
    names: int = 0
    loans: list[Lock] | None = None  # some may have ended; only the kernel knows
    mirrors: "dict[Pool, Buffer] | None" = None
    stamp: int = field(default_factory=stamps.__next__)  # no other contents have had it, unless it is live

    @property
    def device(self) -> Device:
        return self.pool.device

    @property
    def room(self) -> int:
        return room_for(self.nbytes)


def room_for(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT


class _Idle(NamedTuple):
    nbytes: int
    number: int
    since: float
    slab: Slab


class Pool:
    """Bookkeeping only, under the lock of the Memory that owns it."""

    def __init__(self, device: Device, limit: int) -> None:
        self.device, self.limit = device, limit
        # Gaps in slabs take memory that the quota does not count, so they have a bound of their own.
        self.reserve_limit = limit + limit // 8 + 2 * device.slab_bytes + (128 << 20)
        self.used = self.held = self.reserved = 0
        self.mirrors: dict[Buffer, Buffer] = {}  # those that lie here, oldest first, and their originals
        self._largest_shared = device.slab_bytes // 4
        self._shared: dict[int, Slab] = {}
        self._free = FreeRanges()
        self._idle: list[_Idle] = []
        self._numbers = itertools.count()

    @cached_property
    def lends(self) -> bool:
        slab = self.device.allocate(ALIGNMENT)
        self.device.free(slab)
        return slab.file is not None

    def slab_size(self, room: int) -> int:
        return self.device.slab_bytes if room <= self._largest_shared else room

    def take(self, nbytes: int) -> Buffer | None:
        """A buffer in a slab that is there already, if any has room."""
        room = room_for(nbytes)
        if room <= self._largest_shared and (place := self._free.take(room)) is not None:
            number, offset = divmod(place, _SLAB_SPACING)
            return Buffer(self._shared[number], offset, nbytes, self, place)
        wanted = self.slab_size(room)
        fit = bisect_left(self._idle, (wanted,))
        if fit < len(self._idle) and self._idle[fit].nbytes <= wanted + wanted // 8:
            return self.take_from(self._idle.pop(fit).slab, nbytes)
        return None

    def take_from(self, slab: Slab, nbytes: int) -> Buffer:
        room = room_for(nbytes)
        if room > self._largest_shared:
            return Buffer(slab, 0, nbytes, self, None)
        number = next(self._numbers)
        self._shared[number] = slab
        self._free.give(number * _SLAB_SPACING + room, slab.nbytes - room)
        return Buffer(slab, 0, nbytes, self, number * _SLAB_SPACING)

    def give(self, buffer: Buffer) -> bool:
        """Take a buffer back. Returns whether that left its slab idle."""
        self.used -= buffer.nbytes
        if buffer.place is not None:
            if self._free.give(buffer.place, room_for(buffer.nbytes)) < buffer.slab.nbytes:
                return False
            self._free.remove(buffer.place - buffer.offset)
            del self._shared[buffer.place // _SLAB_SPACING]
        insort(self._idle, _Idle(buffer.slab.nbytes, next(self._numbers), time.monotonic(), buffer.slab))
        return True

    def withdraw_idle(self, before: float) -> tuple[list[Slab], float | None]:
        """The slabs that fell idle by then, for the caller to free; and when the oldest other did."""
        slabs = [idle.slab for idle in self._idle if idle.since <= before]
        self._idle = [idle for idle in self._idle if idle.since > before]
        return slabs, min((idle.since for idle in self._idle), default=None)

    def shortage(self, nbytes: int) -> str:
        free = max(self.limit - self.used, 0)
        return (
            f"it needs {format_size(nbytes)} on {self.device.name}, and {format_size(free)} of "
            f"{format_size(self.limit)} is free ({format_size(self.held)} is held by tensors, and "
            f"{format_size(self.used - self.held)} is pinned by views and calls under way)"
        )
