"""Host slabs, carved from a few large sparse memfds so that they cost few descriptors and mappings."""

import fcntl
import itertools
import mmap
import os
import threading
from dataclasses import dataclass

from tensorhold._common.sizes import round_up
from tensorhold._common.system import libc, parallel
from tensorhold._common.system.libc import HUGE_PAGE, PAGE
from tensorhold_server.devices.base import DeviceSlab, Span
from tensorhold_server.ranges import FreeRanges

_FILE_BYTES = 1 << 30
_FILE_SPACING = 1 << 62  # between files in `FreeRanges`
_POPULATE_BYTES = 16 << 20  # one thread's share at a time
_ROOMY_FROM = 16 << 20  # bytes. A larger slab is followed by as many free addresses, so that its tensor can grow
_F_ADD_SEALS, _SEAL_SIZE = 1033, 0x7


@dataclass(eq=False, slots=True)
class _File:
    fd: int
    address: int
    nbytes: int


@dataclass(eq=False, slots=True, kw_only=True)
class _HostSlab(DeviceSlab):
    place: int
    address: int
    room: int  # in its file

    @property
    def discards(self) -> bool:
        return self.unlock is None  # pages that a GPU has locked would stay

    def discard(self, start: int, end: int) -> None:
        libc.advise(self.address + start, end - start, mmap.MADV_REMOVE)

    @property
    def capacity(self) -> int:
        return self.room

    def populate(self, start: int, end: int) -> None:
        if self.unlock:  # a GPU cannot copy a range of which only a part is locked
            self.unlock()
            self.unlock = None
        try:
            parallel.run(self._populate, _shares(start, end))
        except OSError as error:
            self.discard(start, end)
            raise MemoryError(error.strerror) from error
        if end > self.nbytes:
            self.host = libc.bytes_at(self.address, end)
            self.nbytes, self.view = end, self.host.data

    def _populate(self, share: tuple[int, int]) -> None:
        """Reserve the pages now: huge ones where the kernel gives them, which are several times faster."""
        assert self.file is not None
        first, last = share
        huge = (last - first) // HUGE_PAGE * HUGE_PAGE
        libc.bytes_at(self.address + first, huge)[::HUGE_PAGE] = 0  # an empty range does not collapse
        if huge and libc.advise(self.address + first, huge, libc.MADV_COLLAPSE):
            first += huge
        if first < last:
            os.posix_fallocate(self.file, self.file_offset + first, last - first)


class SharedMemory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = FreeRanges()
        self._files: dict[int, _File] = {}
        self._numbers = itertools.count()

    def allocate(self, nbytes: int) -> DeviceSlab:
        room = round_up(nbytes, HUGE_PAGE)
        nbytes = room if room - nbytes <= nbytes // 16 else round_up(nbytes, PAGE)  # a tail of small pages is slow
        slab = self.allocate_sparse(2 * room if room > _ROOMY_FROM else room)
        try:
            slab.populate(0, nbytes)
        except MemoryError:
            self.free(slab)
            raise
        return slab

    def allocate_sparse(self, capacity: int) -> DeviceSlab:
        room = round_up(capacity, HUGE_PAGE)
        with self._lock:
            while (place := self._free.take(room)) is None:
                try:
                    self._add_file(max(room, _FILE_BYTES))
                except OSError as error:
                    raise MemoryError(error.strerror) from error
            number, offset = divmod(place, _FILE_SPACING)
            file = self._files[number]
        address = file.address + offset
        host = libc.bytes_at(address, 0)
        return _HostSlab(nbytes=0, host=host, file=file.fd, file_offset=offset, place=place, address=address, room=room)

    def free(self, slab: DeviceSlab) -> None:
        assert isinstance(slab, _HostSlab)
        number = slab.place // _FILE_SPACING
        file = self._files[number]
        slab.discard(0, slab.room)
        with self._lock:
            if self._free.give(slab.place, slab.room) == file.nbytes:
                self._free.remove(number * _FILE_SPACING)
                del self._files[number]
                libc.unmap(file.address, file.nbytes)
                os.close(file.fd)

    def _add_file(self, nbytes: int) -> None:
        fd = libc.memfd("tensorhold")
        try:
            os.ftruncate(fd, nbytes)
            fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SIZE)  # so that no borrower can truncate it under the others
            address = libc.map_file(fd, 0, nbytes, mmap.MAP_SHARED)
        except OSError:
            os.close(fd)
            raise
        number = next(self._numbers)
        self._files[number] = _File(fd, address, nbytes)
        self._free.give(number * _FILE_SPACING, nbytes)


def region(span: Span) -> tuple[int, int]:
    """Its address and its size."""
    slab = span.slab
    assert slab.host is not None
    address = slab.address if isinstance(slab, _HostSlab) else slab.host.ctypes.data
    return address + span.offset, min(span.nbytes, slab.nbytes - span.offset)


def _shares(start: int, end: int) -> list[tuple[int, int]]:
    """The range in pieces for one thread each. A piece that can hold a huge page starts at one."""
    cuts = {start, *range(round_up(start, HUGE_PAGE), end, _POPULATE_BYTES), end}
    return list(itertools.pairwise(sorted(cuts)))
