"""Devices whose memory is a sparse temporary file, on which a log is replayed by a process that is not a server."""

import mmap
import os
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.sizes import round_up
from tensorhold._common.system import libc
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import DeviceSlab
from tensorhold_server.devices.cpu import CpuDevice
from tensorhold_server.memory import Allocator, Buffer, Pool, References
from tensorhold_server.memory.allocator import Requester
from tensorhold_server.memory.growth import GrowingReserve

_UNLIMITED = 1 << 60


@dataclass(eq=False, slots=True, kw_only=True)
class _ScratchSlab(DeviceSlab):
    mapping: Array

    @property
    def capacity(self) -> int:
        return len(self.mapping)

    def populate(self, start: int, end: int) -> None:
        assert self.file is not None
        _take_space(self.file, self.file_offset + start, end - start)
        self.extend(max(end, self.nbytes))

    def extend(self, nbytes: int) -> None:
        self.host = self.mapping[:nbytes]
        self.nbytes, self.view = nbytes, self.host.data


class _ScratchDevice(CpuDevice):
    """It stands in for the device of that name. Every device gives the same bits, so NumPy does all of the work."""

    slab_bytes = 256 << 20  # few mappings, which cost nothing until they are touched
    tuned_from = _UNLIMITED

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self._end, self._growing = name, 0, threading.Lock()
        self._file = tempfile.TemporaryFile(prefix="tensorhold-")  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def allocate(self, nbytes: int) -> DeviceSlab:
        """It takes no space yet, since it may be for placeholders."""
        (slab := self.allocate_sparse(nbytes)).extend(slab.capacity)
        return slab

    def allocate_sparse(self, capacity: int) -> _ScratchSlab:
        fd, capacity = self._file.fileno(), round_up(capacity, libc.HUGE_PAGE)
        with self._growing:
            offset, self._end = self._end, self._end + capacity
            os.ftruncate(fd, self._end)
        address = libc.map_file(fd, offset, capacity, mmap.MAP_SHARED)
        mapping = libc.bytes_at(address, capacity, owner=libc.unmapping([address, capacity]))
        return _ScratchSlab(nbytes=0, host=mapping[:0], file=fd, file_offset=offset, mapping=mapping)

    def free(self, slab: DeviceSlab) -> None:
        assert isinstance(slab, _ScratchSlab)
        libc.advise(slab.mapping.ctypes.data, slab.capacity, mmap.MADV_REMOVE)


class ScratchMemory(Allocator):
    """It has every device that it is asked for, and no quota."""

    def __init__(self) -> None:
        self._devices = [_ScratchDevice("cpu")]
        super().__init__(self._devices, _UNLIMITED)

    def close(self) -> None:
        for device in self._devices:
            device.close()

    def pool(self, name: str, default: Pool | None = None) -> Pool:
        if name and name not in self.pools:
            self._devices.append(_ScratchDevice(name))
            self.pools[name] = pool = Pool(self._devices[-1], _UNLIMITED)
            self._reserves[pool] = GrowingReserve(pool, self._lock)
        return super().pool(name, default)

    def allocate(
        self, pool: Pool, sizes: Sequence[int], work: Requester, *, temporary: bool = False, scratch: bool = False
    ) -> list[Buffer]:
        buffers = super().allocate(pool, sizes, work, temporary=temporary, scratch=scratch)
        for buffer in buffers:
            take_space(buffer)
        return buffers

    def grow(self, buffer: Buffer, nbytes: int, work: Requester, own_retains: int) -> bool:
        before = buffer.nbytes
        if grown := super().grow(buffer, nbytes, work, own_retains):
            fd, offset = place_of(buffer)
            _take_space(fd, offset + before, nbytes - before)
        return grown

    def placeholder(self, references: References, pool: Pool, nbytes: int) -> Buffer:
        """A buffer that takes no space. Call `take_space` before touching it."""
        references.add(buffers := super().allocate(pool, (nbytes,), references))
        self.drop_references(buffers)
        return buffers[0]

    def _return_unused(self) -> None:
        """Nothing is compacted, since that would touch placeholders."""
        for reserve in list(self._reserves.values()):
            reserve.trim()


def place_of(buffer: Buffer) -> tuple[int, int]:
    """The descriptor of the buffer's file, and its offset there."""
    assert buffer.slab.file is not None
    return buffer.slab.file, buffer.slab.file_offset + buffer.offset


def take_space(buffer: Buffer) -> None:
    _take_space(*place_of(buffer), buffer.room)


def _take_space(fd: int, offset: int, nbytes: int) -> None:
    """Otherwise a full disk would kill the process as it wrote to the mapping."""
    try:
        os.posix_fallocate(fd, offset, nbytes)
    except OSError as error:
        raise FailedPreconditionError(
            f"replaying its log needs room in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk"
        ) from None
