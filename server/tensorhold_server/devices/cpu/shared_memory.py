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

    @property
    def discards(self) -> bool:
        return self.unlock is None  # pages that a GPU has locked would stay

    def discard(self, start: int, end: int) -> None:
        libc.advise(self.address + start, end - start, mmap.MADV_REMOVE)


class SharedMemory:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = FreeRanges()
        self._files: dict[int, _File] = {}
        self._numbers = itertools.count()

    def allocate(self, nbytes: int) -> DeviceSlab:
        room = round_up(nbytes, HUGE_PAGE)
        nbytes = room if room - nbytes <= nbytes // 16 else round_up(nbytes, PAGE)  # a tail of small pages is slow
        try:
            with self._lock:
                while (place := self._free.take(room)) is None:
                    self._add_file(max(room, _FILE_BYTES))
                number, offset = divmod(place, _FILE_SPACING)
                file = self._files[number]
            host = libc.bytes_at(file.address + offset, nbytes)
            slab = _HostSlab(
                nbytes=nbytes, host=host, file=file.fd, file_offset=offset, place=place, address=file.address + offset
            )
            try:
                _populate(file, offset, offset + nbytes)
            except OSError:
                self.free(slab)
                raise
        except OSError as error:
            raise MemoryError(error.strerror) from error
        return slab

    def free(self, slab: DeviceSlab) -> None:
        assert isinstance(slab, _HostSlab)
        number, offset = divmod(slab.place, _FILE_SPACING)
        file, room = self._files[number], round_up(slab.nbytes, HUGE_PAGE)
        libc.advise(file.address + offset, room, mmap.MADV_REMOVE)
        with self._lock:
            if self._free.give(slab.place, room) == file.nbytes:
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


def _populate(file: _File, start: int, end: int) -> None:
    """Reserve the pages now: huge ones where the kernel gives them, which are several times faster."""

    def populate(first: int) -> None:
        last = min(first + _POPULATE_BYTES, end)
        huge = (last - first) // HUGE_PAGE * HUGE_PAGE
        libc.bytes_at(file.address + first, huge)[::HUGE_PAGE] = 0  # an empty range does not collapse
        if huge and libc.advise(file.address + first, huge, libc.MADV_COLLAPSE):
            first += huge
        if first < last:
            os.posix_fallocate(file.fd, first, last - first)

    parallel.run(populate, range(start, end, _POPULATE_BYTES))
