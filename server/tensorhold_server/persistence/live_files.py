"""Live host tensors, whose memory is their data file.

A view of one is a mapping of that file. So it goes on agreeing with the store after a restart, and its writes
outlast the server. A mapping that is still open after the file has been deleted stays valid too.
"""

import mmap
import os
import resource
import threading
from functools import partial

from tensorhold._common.sizes import round_up
from tensorhold._common.system import libc
from tensorhold_server.devices.base import DeviceSlab
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import checksums
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import Block

# Each takes a descriptor and one of the 65,530 mappings that Linux allows a process.
_MOST_FILES = 16384

_lock = threading.Lock()
_open: set[int] = set()  # their descriptors


def spare_files() -> int:
    """How many more live files may be open. They leave three quarters of the process's descriptors to other work."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(min(_MOST_FILES, descriptors // 4) - len(_open), 0)


def can_be_mapped(buffer: Buffer) -> bool:
    """Whether the buffer can become a live file. If not, it is saved like any tensor."""
    return buffer.slab.host is not None and buffer.nbytes > 0 and spare_files() > 0


def is_mapped(buffer: Buffer) -> bool:
    return buffer.on_free is not None


def map_file(references: References, directory: Directory, block: Block, replacing: Buffer | None = None) -> Buffer:
    """A buffer over a live file's array."""
    assert block.file.size is not None
    fd, offset, nbytes = directory.descriptor(block.file.name, os.O_RDWR), block.file.size - block.nbytes, block.nbytes
    room = round_up(nbytes, libc.PAGE)
    try:
        address = libc.map_file(fd, offset, room, mmap.MAP_SHARED)
    except OSError:
        os.close(fd)
        raise
    with _lock:
        _open.add(fd)
    slab = DeviceSlab(nbytes=room, host=libc.bytes_at(address, room), file=fd, file_offset=offset)
    try:
        return references.adopt(slab, nbytes, partial(_unmap, fd, address, room), replacing)
    except BaseException:
        _unmap(fd, address, room)
        raise


def sync(buffer: Buffer) -> None:
    assert buffer.slab.file is not None
    os.fdatasync(buffer.slab.file)


def checksum(buffer: Buffer) -> str:
    """The checksum of the buffer's whole file, as it is now."""
    assert buffer.slab.file is not None
    header = os.pread(buffer.slab.file, buffer.slab.file_offset, 0)
    return f"{checksums.of_buffer(buffer, header):016x}"


def _unmap(fd: int, address: int, nbytes: int) -> None:
    libc.unmap(address, nbytes)
    with _lock:
        _open.remove(fd)
    os.close(fd)
