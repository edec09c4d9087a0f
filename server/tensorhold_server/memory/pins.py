"""What one piece of work holds."""

import time
from collections.abc import Callable, Sequence
from typing import Self

from tensorhold_server.devices.base import Slab
from tensorhold_server.memory.buffer import Buffer
from tensorhold_server.memory.memory import Memory
from tensorhold_server.memory.pool import Pool


class Pins:
    """The buffers that one piece of work holds. All are let go when it ends, however it ends.

    While an allocation waits for room it calls `pause`, which sleeps for that many seconds, or raises to give up.
    """

    __slots__ = ("_pinned", "_retained", "memory", "pause")

    def __init__(self, memory: Memory, pause: Callable[[float], None] = time.sleep) -> None:
        self.memory, self.pause = memory, pause
        self._pinned: list[Buffer] = []
        self._retained: list[Buffer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pinned:
            self.memory.unpin(self._pinned)
            self._pinned = []
        if self._retained:
            self.memory.release(self._retained)
            self._retained = []

    def held(self) -> list[Buffer]:
        return self._pinned + self._retained

    def allocate(self, pool: Pool, nbytes: int, *, passing: bool = False) -> Buffer:
        """With `passing`, for a buffer that no name will hold, it may overdraw the quota a little."""
        return self.allocate_many(pool, (nbytes,), passing=passing)[0]

    def allocate_many(self, pool: Pool, sizes: Sequence[int], *, passing: bool = False) -> list[Buffer]:
        buffers = self.memory.allocate(pool, sizes, self, passing=passing)
        self._pinned += buffers
        return buffers

    def scratch(self, pool: Pool, sizes: Sequence[int]) -> list[Buffer]:
        """Passing buffers for a transfer that needs nothing more to finish, so that others may wait for their room."""
        buffers = self.memory.allocate(pool, sizes, self, passing=True, scratch=True)
        self._pinned += buffers
        return buffers

    def adopt(self, slab: Slab, nbytes: int, on_free: Callable[[], None], replacing: Buffer | None = None) -> Buffer:
        """A host buffer over the caller's own slab, which is never shared, moved or reused.

        Once the buffer is freed, `on_free` runs on a background thread. It needs no room of its own if it is
        `replacing` a host buffer of its size that only this work holds, and that no name will.
        """
        self._pinned.append(buffer := self.memory.adopt(slab, nbytes, on_free, self, replacing))
        return buffer

    def prefix(self, base: Buffer, nbytes: int) -> Buffer:
        """The first bytes of a buffer that nobody else can see, with no copy, to take its place under its name."""
        self._pinned.append(buffer := self.memory.prefix(base, nbytes))
        return buffer

    def add(self, buffers: Sequence[Buffer]) -> None:
        """Pin buffers that something else is sure to hold meanwhile."""
        self.memory.pin(buffers)
        self._pinned += buffers

    def retain(self, buffers: Sequence[Buffer]) -> None:
        """As `add`, but only so that they are not freed or moved. They may still be written in place."""
        self.memory.retain(buffers)
        self._retained += buffers

    def mirror_of(self, buffer: Buffer, pool: Pool) -> Buffer | None:
        if mirror := self.memory.mirror_of(buffer, pool):
            self._pinned.append(mirror)
        return mirror
