"""The references that one call, or one piece of background work, holds on buffers."""

import time
from collections.abc import Callable, Sequence
from typing import Self

from tensorhold_server.devices.base import DeviceSlab
from tensorhold_server.memory.allocator import Allocator
from tensorhold_server.memory.buffer import Buffer
from tensorhold_server.memory.pool import Pool
from tensorhold_server.process.peers import Peer


class References:
    """The buffers that one piece of work holds. All are let go when it ends, however it ends.

    While an allocation waits for room it calls `pause`, which sleeps for that many seconds, or raises to give up.
    Work with a `label` is listed by Holders until it ends, under that label and as the server's own or as a `peer`'s.
    """

    __slots__ = ("_referenced", "_retained", "label", "memory", "pause", "peer", "since")

    def __init__(
        self,
        memory: Allocator,
        pause: Callable[[float], None] = time.sleep,
        label: str = "",
        peer: Callable[[], Peer] = Peer.server,
    ) -> None:
        self.memory, self.pause, self.label, self.peer, self.since = memory, pause, label, peer, time.monotonic()
        self._referenced: list[Buffer] = []
        self._retained: list[Buffer] = []
        if label:
            memory.work.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.memory.work.discard(self)
        if self._referenced:
            self.memory.drop_references(self._referenced)
            self._referenced = []
        if self._retained:
            self.memory.release(self._retained)
            self._retained = []

    def held(self) -> list[Buffer]:
        return self._referenced + self._retained

    def allocate(self, pool: Pool, nbytes: int, *, temporary: bool = False) -> Buffer:
        """With `temporary`, for a buffer that no name will hold, it may overdraw the quota a little."""
        return self.allocate_many(pool, (nbytes,), temporary=temporary)[0]

    def allocate_many(self, pool: Pool, sizes: Sequence[int], *, temporary: bool = False) -> list[Buffer]:
        buffers = self.memory.allocate(pool, sizes, self, temporary=temporary)
        self._referenced += buffers
        return buffers

    def allocate_growing(self, pool: Pool, nbytes: int) -> Buffer:
        """A buffer that is likely to grow, and so has room to."""
        if nbytes >= pool.slabs.least_growing and self.grow(buffer := self.allocate(pool, 0), nbytes):
            return buffer
        return self.allocate(pool, nbytes)

    def grow(self, buffer: Buffer, nbytes: int) -> bool:
        """Make the buffer longer, or return False if it should be copied instead. Only views may see it meanwhile."""
        return self.memory.grow(buffer, nbytes, self, self._retained.count(buffer))

    def scratch(self, pool: Pool, sizes: Sequence[int]) -> list[Buffer]:
        """Temporary buffers for a transfer that needs no more memory to finish, so others may wait for their room."""
        buffers = self.memory.allocate(pool, sizes, self, temporary=True, scratch=True)
        self._referenced += buffers
        return buffers

    def adopt(
        self, slab: DeviceSlab, nbytes: int, on_free: Callable[[], None], replacing: Buffer | None = None
    ) -> Buffer:
        """A host buffer over the caller's own slab, which is never shared, moved or reused.

        Once the buffer is freed, `on_free` runs on a background thread. It needs no room of its own if it is
        `replacing` a host buffer of its size that only this work holds, and that no name will.
        """
        self._referenced.append(buffer := self.memory.adopt(slab, nbytes, on_free, self, replacing))
        return buffer

    def prefix(self, base: Buffer, nbytes: int) -> Buffer:
        """A buffer over the first bytes of `base`, with no copy.

        Nobody else may see `base`, which this is to replace.
        """
        self._referenced.append(buffer := self.memory.prefix(base, nbytes))
        return buffer

    def add(self, buffers: Sequence[Buffer]) -> None:
        """Reference buffers for reading. Something else must keep them alive during this call."""
        self.memory.add_references(buffers)
        self._referenced += buffers

    def retain(self, buffers: Sequence[Buffer]) -> None:
        """As `add`, but only so that they are not freed or moved. They may still be written in place."""
        self.memory.retain(buffers)
        self._retained += buffers

    def mirror_of(self, buffer: Buffer, pool: Pool) -> Buffer | None:
        if mirror := self.memory.mirror_of(buffer, pool):
            self._referenced.append(mirror)
        return mirror
