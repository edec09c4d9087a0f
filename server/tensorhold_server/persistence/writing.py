"""Writing data files. Large arrays go from where they lie straight to the disk, past the page cache."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import call

import numpy as np
from xxhash import xxh3_64

from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.system import parallel
from tensorhold._common.system.libc import PAGE
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.safetensors_format import alignment, code_of, encode_header
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold_server.persistence.directory import Directory, write_all
from tensorhold_server.persistence.pacing import paced
from tensorhold_server.persistence.packing import NewFile
from tensorhold_server.persistence.records import as_metadata

_GATHERED_BYTES = 512 << 10  # smaller pieces are joined before they are written
_DIRECT_BYTES = 64 << 20  # at a time, so that a sync of the log does not queue for long behind them


def create_file(
    directory: Directory, new: NewFile, take: Callable[[int, Callable[[], None]], None] | None = None
) -> None:
    """Take all of its space, so that writing it later cannot find the disk full. This also sorts its arrays.

    `take` is given the file's size and the step that allocates it, and runs that step when it may have the space.
    """
    new.arrays.sort(key=lambda array: -alignment(_as_array(array.spec).dtype))
    arrays = {array.block.key: _as_array(array.spec) for array in new.arrays}
    # A lone array starts on a page, for direct I/O and mapping.
    new.header = encode_header(arrays, as_metadata(paced(new.records)), PAGE if new.file.alone else 8)
    allocate = partial(_allocate, directory, new.file.name, nbytes := _size(new))
    if take:
        take(nbytes, allocate)
    else:
        allocate()


def _allocate(directory: Directory, name: str, nbytes: int) -> None:
    fd = directory.descriptor(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        os.posix_fallocate(fd, 0, nbytes)
    except OSError:
        directory.remove(name)
        raise
    finally:
        os.close(fd)


def write_file(directory: Directory, new: NewFile) -> None:
    """Fill and sync a file that has been created. Its name is durable once the directory is synced too."""
    fd = directory.descriptor(new.file.name, os.O_WRONLY)
    try:
        output = _Output(fd)
        output.write(new.header)
        new.file.header_checksum = output.checksum.hexdigest()
        for block, _, pieces, live in paced(new.arrays):
            digest = xxh3_64() if live else None
            for piece in pieces:
                output.write(piece)
                if digest is not None:
                    digest.update(piece)
            block.digest = None if digest is None else digest.intdigest()
        output.flush()
        os.fsync(fd)
    finally:
        os.close(fd)
    new.file.checksum, new.file.size, new.header = output.checksum.hexdigest(), _size(new), b""


class _Output:
    def __init__(self, fd: int) -> None:
        self.checksum = xxh3_64()
        self._fd, self._written, self._gathered = fd, 0, bytearray()

    def write(self, piece: Bytes) -> None:
        if len(piece) < _GATHERED_BYTES:
            self.checksum.update(piece)
            self._gathered += piece
            if len(self._gathered) >= _GATHERED_BYTES:
                self.flush()
        else:
            self.flush()
            parallel.run(call, (partial(self._write_large, memoryview(piece)), partial(self.checksum.update, piece)))

    def flush(self) -> None:
        if self._gathered:
            self._write(memoryview(self._gathered))
            self._gathered = bytearray()

    def _write_large(self, piece: memoryview) -> None:
        aligned = not (self._written | np.frombuffer(piece, UINT8).ctypes.data) % PAGE
        pages = piece[: len(piece) // PAGE * PAGE if aligned else 0]
        with suppress(OSError):  # some file systems have no direct writes
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT)
        for start in range(0, len(pages), _DIRECT_BYTES):
            self._write(pages[start : start + _DIRECT_BYTES])
        fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
        if len(pages) < len(piece):
            self._write(piece[len(pages) :])

    def _write(self, data: memoryview) -> None:
        write_all(self._fd, data, self._written)
        self._written += len(data)


def _size(new: NewFile) -> int:
    return len(new.header) + sum(array.spec.nbytes for array in new.arrays)


def _as_array(spec: Spec) -> Spec:
    """The spec to give in the header. If safetensors lacks the dtype, that is flat bytes."""
    return spec if code_of(spec.dtype) else make_spec(UINT8, (spec.nbytes,))
