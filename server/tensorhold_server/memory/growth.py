"""Making a buffer longer: where it lies if its slab has room, and else by moving it to a slab of its own.

That slab has room to spare, so moves are rare. On the host the spare room is addresses, which take memory only as the
buffer reaches them. On a GPU it is a gap like any other, which compaction takes back when memory is short.
A GPU that has no room for both slabs gives up the old one first, while the bytes wait in host memory.
"""

import logging
import math
import time
from contextlib import suppress

from tensorhold._common.sizes import round_up
from tensorhold._common.system.libc import HUGE_PAGE, PAGE
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import ALIGNMENT, Device, DeviceSlab, Span
from tensorhold_server.memory.buffer import Buffer, room_for
from tensorhold_server.memory.reserve import Reserve
from tensorhold_server.memory.slabs import Arena
from tensorhold_server.plan.map import plan_bytes

_SPARSE_FACTOR = 16  # a sparse slab's capacity, over the size of the buffer that moves into it
_SMALL_STEP = 64 << 10  # bytes by which a slab grows, until it is large enough for huge pages
_PIECE_BYTES = 16 << 20  # of a move that gives back the old memory as it goes
_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


class GrowingReserve(Reserve):
    def grow(self, buffer: Buffer, nbytes: int, *, may_move: bool, through: Array | None = None) -> bool | None:
        """True once it has grown, False if it would have to move and may not, and None if memory is short.

        The caller has counted the new bytes as used, and nothing else may be reading the buffer's size.
        A buffer with a slab to itself may move `through` host memory of its own size.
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
                    if stays:
                        self._extend(arena, room)
                    elif through is None:
                        self._move(buffer, arena, room)
                    else:
                        self._move_through(through, buffer, room)
                except MemoryError:
                    return None
            with self._lock:
                if buffer.loans and buffer.lent_sizes is None:
                    buffer.lent_sizes = dict.fromkeys(buffer.loans, buffer.nbytes)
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
        slab = slab or device.allocate(_with_spare_room(device, room))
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

    def _move_through(self, host: Array, buffer: Buffer, room: int) -> None:
        """After a MemoryError the buffer has its bytes still, in a slab of the size that it had."""
        device, old = self._pool.device, buffer.slab
        extra, size = _extra_memory(device, old, room)  # first, while a failure costs nothing
        try:
            device.read(buffer, 0, host)
        finally:
            device.free(extra)
        device.free(old)
        if not (slab := _filled(device, size, host) or _filled(device, old.nbytes, host)):
            log.warning("%s lost the memory of a growing tensor, which waits on the host for more", device.name)
        while not slab:  # the host has the only copy, so this must not give up
            time.sleep(_RETRY_SECONDS)
            self._trim(math.inf)
            slab = _filled(device, old.nbytes, host)
        with self._lock:
            self._slabs.replace_slab(buffer, slab)
        if slab.nbytes < room:
            raise MemoryError


def _with_spare_room(device: Device, room: int) -> int:
    """A large buffer's spare room is within the share of the quota that gaps may take, so it never causes a refusal."""
    size = room + max(room // 32, min(room, device.slab_bytes // 16))
    return max(int(min(size, device.largest_slab)) // ALIGNMENT * ALIGNMENT, room)


def _extra_memory(device: Device, old: DeviceSlab, room: int) -> tuple[DeviceSlab, int]:
    """What a larger slab takes beyond the old one, and that slab's size. It has as much spare room as there is."""
    spare = _with_spare_room(device, room) - room
    while True:
        try:
            return device.allocate(room + spare - old.nbytes), room + spare
        except MemoryError:
            if not spare:
                raise
            spare = spare // 2 // ALIGNMENT * ALIGNMENT


def _filled(device: Device, size: int, data: Array) -> DeviceSlab | None:
    """A new slab that starts with the data, unless the device has no room."""
    slab = None
    try:
        slab = device.allocate(size)
        device.write(Span(slab, 0, size), 0, data)
    except MemoryError:
        if slab:
            device.free(slab)
        return None
    return slab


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
