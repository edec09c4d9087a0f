"""Making a buffer longer: where it lies if its slab has room, and else by moving it to a slab of its own.

That slab has room to spare, so moves are rare. On the host the spare room is addresses, which take memory only as the
buffer reaches them. On a GPU it is a gap like any other, which compaction takes back when memory is short.
"""

import math
from contextlib import suppress

from tensorhold._common.sizes import round_up
from tensorhold._common.system.libc import HUGE_PAGE, PAGE
from tensorhold_server.devices.base import ALIGNMENT, DeviceSlab, Span
from tensorhold_server.memory.buffer import Buffer, room_for
from tensorhold_server.memory.reserve import Reserve
from tensorhold_server.memory.slabs import Arena
from tensorhold_server.plan.map import plan_bytes

_SPARSE_FACTOR = 16  # a sparse slab's capacity, over the size of the buffer that moves into it
_SMALL_STEP = 64 << 10  # bytes by which a slab grows, until it is large enough for huge pages
_PIECE_BYTES = 16 << 20  # of a move that gives back the old memory as it goes


class GrowingReserve(Reserve):
    def grow(self, buffer: Buffer, nbytes: int, *, may_move: bool) -> bool | None:
        """True once it has grown, False if it would have to move and may not, and None if memory is short.

        The caller has counted the new bytes as used, and nothing else may be reading the buffer's size.
        """
        room = room_for(nbytes)
        with self._compacting:
            arena = self._slabs.arenas[buffer.slab]
            alone = buffer.place is None
            if room > (arena.reserved if alone else buffer.room):
                stays = alone and room <= arena.slab.capacity and arena.slab.host is not None
                if not (stays or may_move):
                    return False
                if self._slabs.reserved + room - buffer.room > self._pool.reserve_limit:
                    return None
                try:
                    self._extend(arena, room) if stays else self._move(buffer, arena, room)
                except MemoryError:
                    return None
            with self._lock:
                if buffer.loans:
                    known = buffer.lent_sizes or {}
                    buffer.lent_sizes = {lock: known.get(lock, buffer.nbytes) for lock in buffer.loans if lock.held}
                self._pool.resize(buffer, nbytes)
        return True

    def _extend(self, arena: Arena, room: int) -> None:
        arena.slab.populate(arena.reserved, size := _populated_size(room))
        with self._lock:
            self._slabs.reserved += size - arena.reserved
            arena.reserved = size

    def _move(self, buffer: Buffer, old: Arena, room: int) -> None:
        device, nbytes = self._pool.device, buffer.nbytes
        slab = device.allocate_sparse(max(min(_SPARSE_FACTOR * room, self._pool.limit), room))
        in_pieces = slab is not None and buffer.place is None and old.slab.discards
        # A large buffer's spare room is within the share of the quota that gaps may take, so it never causes a refusal.
        slab = slab or device.allocate(round_up(room + max(room // 32, min(room, device.slab_bytes // 16)), ALIGNMENT))
        try:
            if in_pieces:
                _move_in_pieces(buffer, slab, _populated_size(room))
            else:
                if not slab.nbytes:
                    slab.populate(0, _populated_size(room))
                device.map(plan_bytes(nbytes), buffer, Span(slab, 0, nbytes))
        except BaseException:
            device.free(slab)
            raise
        with self._lock:
            self._slabs.reserved += slab.nbytes
            if in_pieces:  # so that the emptied slab is not taken for reuse
                self._slabs.reserved -= old.reserved
                old.reserved = 0
            self._slabs.move_to_own_slab(buffer, slab)
        self._trim(-math.inf)


def _populated_size(room: int) -> int:
    return round_up(room, HUGE_PAGE if room >= 2 * HUGE_PAGE else _SMALL_STEP)


def _move_in_pieces(buffer: Buffer, slab: DeviceSlab, size: int) -> None:
    """Give each piece back once it is copied, so that a table may take more than half of the memory and yet grow."""
    starts = range(0, max(buffer.nbytes, 1), _PIECE_BYTES)[::-1]
    slab.populate(starts[0], size)  # All of the extra memory comes first, while a failure still loses nothing.
    assert buffer.slab.host is not None
    for start in starts:
        if start != starts[0]:
            with suppress(MemoryError):  # then the copy takes the pages one at a time
                slab.populate(start, start + _PIECE_BYTES)
        end = min(start + _PIECE_BYTES, buffer.nbytes)
        buffer.device.write(Span(slab, 0, size), start, buffer.slab.host[start:end])
        buffer.slab.discard(start, round_up(end, PAGE))
