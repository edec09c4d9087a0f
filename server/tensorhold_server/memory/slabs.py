"""Where one device's buffers lie: small ones share slabs, and a freed slab is kept a while for reuse."""

import itertools
import math
import time
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from tensorhold._common.system.libc import HUGE_PAGE, PAGE
from tensorhold_server.devices.base import ALIGNMENT, DeviceSlab
from tensorhold_server.memory.buffer import PAGE_ALIGNED_FROM, Buffer, room_for
from tensorhold_server.ranges import FreeRanges

if TYPE_CHECKING:
    from tensorhold_server.memory.pool import Pool

_SPACING = 1 << 40  # between shared slabs in `FreeRanges`
# A view of a GPU keeps its whole slab. So the tiniest tensors lie apart, in slabs that grow with their total, which
# keeps those few enough to lend all at once.
_LARGEST_TINY, _TINY_SLABS = 256 << 10, 16


@dataclass(eq=False, slots=True)
class Arena:
    """A slab that is in use."""

    slab: DeviceSlab
    free: FreeRanges | None  # where its gaps are offered, if it is shared
    origin: int  # its first byte's place there
    reserved: int  # less than the slab's size once its gaps have been discarded
    open: bool = False  # whether its gaps are on offer now
    occupied: int = 0
    buffers: set[Buffer] = field(default_factory=set)

    @property
    def waste(self) -> int:
        return self.reserved - self.occupied

    @property
    def is_whole(self) -> bool:
        return self.reserved == self.slab.nbytes

    def place(self, offset: int) -> int | None:
        return self.origin + offset if self.free else None

    def gaps(self) -> list[tuple[int, int]]:
        """The start and end of each free range in the slab."""
        gaps, start = [], 0
        for buffer in sorted(self.buffers, key=attrgetter("offset")):
            if buffer.offset > start:
                gaps.append((start, buffer.offset))
            start = buffer.offset + buffer.room
        return [*gaps, (start, self.slab.nbytes)] if start < self.slab.nbytes else gaps


class _Idle(NamedTuple):
    reusable_bytes: int
    number: int
    since: float
    arena: Arena


class Slabs:
    """Bookkeeping only, under the lock of the Memory that owns it."""

    def __init__(self, pool: "Pool") -> None:
        self.reserved = 0
        self.padding = 0  # the bytes by which buffers are rounded up
        self.arenas: dict[DeviceSlab, Arena] = {}
        # A smaller buffer is copied when it grows, since a slab of its own would be mostly waste.
        self.least_growing = pool.device.slab_bytes // 256
        self._pool = pool
        self._largest_shared = pool.device.slab_bytes // 4
        self._largest_tiny = _LARGEST_TINY if pool.device.uuid else 0
        self._shared: dict[int, Arena] = {}  # by origin
        self._free, self._tiny_free = FreeRanges(), FreeRanges()
        self._idle: list[_Idle] = []
        self._numbers = itertools.count()

    def size_for(self, room: int) -> int:
        """The size of a new slab for a buffer that takes that much room."""
        free = self._free_for(room)
        return room if free is None else self.shared_size(free)

    def shared_size(self, free: FreeRanges) -> int:
        if free is self._free:
            return self._pool.device.slab_bytes
        total = sum(arena.occupied for arena in list(self._shared.values()) if arena.free is free)
        return min(max(1 << (total // _TINY_SLABS).bit_length(), HUGE_PAGE), self._pool.device.slab_bytes)

    def take(self, nbytes: int) -> Buffer | None:
        """A buffer in a slab that is there already, if any has room."""
        room = room_for(nbytes)
        free = self._free_for(room)
        if free and (place := free.take(room, PAGE if room >= PAGE_ALIGNED_FROM else ALIGNMENT)) is not None:
            offset = place % _SPACING
            arena = self._shared[place - offset]
            return self._add(arena, Buffer(arena.slab, offset, nbytes, self._pool, place), room)
        wanted = self.size_for(room)
        fit = bisect_left(self._idle, (wanted,))
        if fit < len(self._idle) and self._idle[fit].reusable_bytes <= wanted + wanted // 8:
            return self.take_from(self._idle.pop(fit).arena.slab, nbytes)
        return None

    def take_from(self, slab: DeviceSlab, nbytes: int) -> Buffer:
        room = room_for(nbytes)
        arena = self.begin(slab, self._free_for(room))
        buffer = self._add(arena, Buffer(slab, 0, nbytes, self._pool, arena.place(0)), room)
        self.open(arena)
        return buffer

    def begin(self, slab: DeviceSlab, free: FreeRanges | None) -> Arena:
        """Start to use a slab, which counts as reserved already."""
        arena = self.arenas[slab] = Arena(slab, free, next(self._numbers) * _SPACING, slab.nbytes)
        if free:
            self._shared[arena.origin] = arena
        return arena

    def give(self, buffer: Buffer, since: float | None = None) -> None:
        """If that empties the slab, it has been idle from now, or from `since`."""
        arena, room = self.arenas[buffer.slab], room_for(buffer.nbytes)
        arena.buffers.remove(buffer)
        arena.occupied -= room
        self.padding -= room - buffer.nbytes
        if arena.open and arena.free:
            arena.free.give(arena.origin + buffer.offset, room)
        if not arena.buffers:
            self.end(arena, time.monotonic() if since is None else since)

    def hand_over(self, base: Buffer, prefix: Buffer) -> None:
        """Give the front of one buffer's room to another, and take the rest back."""
        arena, rest = self.arenas[base.slab], base.room - prefix.room
        arena.buffers.remove(base)
        arena.occupied -= base.room
        self.padding -= base.room - base.nbytes
        self._add(arena, prefix, prefix.room)
        if arena.open and arena.free and rest:
            arena.free.give(arena.origin + prefix.offset + prefix.room, rest)

    def move(self, buffer: Buffer, to: Arena, offset: int) -> None:
        """Record that compaction has moved a buffer.

        Both arenas must be closed. One that this empties is not reused.
        """
        arena = self.arenas[buffer.slab]
        arena.buffers.remove(buffer)
        arena.occupied -= buffer.room
        to.buffers.add(buffer)
        to.occupied += buffer.room
        buffer.slab, buffer.offset, buffer.place = to.slab, offset, to.place(offset)
        if not arena.buffers:
            self.end(arena, -math.inf)

    def move_to_own_slab(self, buffer: Buffer, slab: DeviceSlab) -> None:
        """Record that a buffer has moved in order to grow. If it had a slab to itself, that one is not kept."""
        self.give(buffer, -math.inf if buffer.place is None else None)
        buffer.slab, buffer.offset, buffer.place = slab, 0, None
        self._add(self.begin(slab, None), buffer, buffer.room)

    def replace_slab(self, buffer: Buffer, slab: DeviceSlab) -> None:
        """Record that the slab which a buffer had to itself has been freed, and that it lies in this one now."""
        arena = self.arenas[slab] = self.arenas.pop(buffer.slab)
        self.reserved += slab.nbytes - arena.reserved
        arena.slab, arena.reserved = slab, slab.nbytes
        buffer.slab, buffer.offset = slab, 0

    def resize(self, buffer: Buffer, nbytes: int) -> None:
        """Change a buffer's size, within its room or within a slab that it has to itself."""
        more_room = room_for(nbytes) - buffer.room
        assert buffer.place is None or not more_room
        self.arenas[buffer.slab].occupied += more_room
        self.padding += more_room - (nbytes - buffer.nbytes)
        buffer.nbytes = nbytes

    def open(self, arena: Arena) -> None:
        if arena.free and arena.is_whole and arena.buffers:
            arena.open = True
            for start, end in arena.gaps():
                arena.free.give(arena.origin + start, end - start)

    def close(self, arena: Arena) -> None:
        if arena.open and arena.free:
            arena.open = False
            for start, _ in arena.gaps():
                arena.free.remove(arena.origin + start)

    def end(self, arena: Arena, since: float) -> None:
        """Stop using an empty slab, and keep it for reuse. `since` is when it fell idle."""
        self.close(arena)
        del self.arenas[arena.slab]
        self._shared.pop(arena.origin, None)
        insort(self._idle, _Idle(arena.reserved if arena.is_whole else 0, next(self._numbers), since, arena))

    def withdraw_idle(self, before: float) -> tuple[list[Arena], float | None]:
        """Remove the slabs that fell idle by then, for the caller to free.

        Also returns when the oldest other one did.
        """
        arenas = [idle.arena for idle in self._idle if idle.since <= before]
        self._idle = [idle for idle in self._idle if idle.since > before]
        return arenas, min((idle.since for idle in self._idle), default=None)

    def _free_for(self, room: int) -> FreeRanges | None:
        if room > self._largest_shared:
            return None
        return self._tiny_free if room <= self._largest_tiny else self._free

    def _add(self, arena: Arena, buffer: Buffer, room: int) -> Buffer:
        arena.buffers.add(buffer)
        arena.occupied += room
        self.padding += room - buffer.nbytes
        return buffer
