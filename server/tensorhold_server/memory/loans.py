"""Lending buffers to other processes. The mapping is the pin, and the kernel tracks it.

Each loan is a fresh description of the slab's file, with a lock on a byte that stands for that loan. The
server keeps no descriptor of it, so the lock lasts exactly as long as some process holds or maps it, through
fork and kill.
"""

import itertools
import os
import threading
from collections.abc import Container, Sequence

from tensorhold._shared import locks
from tensorhold._shared.errors import OutOfMemoryError
from tensorhold._shared.libc import HUGE_PAGE, PAGE
from tensorhold._shared.sizes import round_up
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.memory.pool import Buffer, Lock

_FEW_PAGES = 64 << 10  # bytes

_numbers = itertools.count()
_recording = threading.Lock()


def is_held(lock: Lock) -> bool:
    """Ask only on behalf of a buffer, which keeps the file open."""
    lock.held = lock.held and locks.is_held(lock.file, lock.byte, 1)
    return lock.held


def holder(buffer: Buffer, presumed: Container[Lock] = ()) -> Lock | None:
    """A loan of it that has not ended, or is among `presumed`. Nothing may be lending it meanwhile."""
    while buffer.loans:
        if (lock := buffer.loans[-1]) in presumed or is_held(lock):
            return lock
        buffer.loans.pop()
    return None


def lend(buffers: Sequence[Buffer], fds: list[int], shared: Container[Buffer] = ()) -> Loan:
    """Lend pinned buffers in as few mappings as will do, those in `shared` for writing.

    The loan's descriptors are added to `fds`, for the caller to send and close.
    """
    groups: dict[tuple[object, bool], dict[Buffer, int]] = {}  # with each one's place in the file or GPU slab
    for buffer in buffers:
        slab = buffer.slab
        group = groups.setdefault((slab if slab.host is None else slab.file, buffer in shared), {})
        group[buffer] = slab.file_offset + buffer.offset
    loan = Loan()
    places: dict[Buffer, tuple[int, int]] = {}
    for index, ((_, writable), starts) in enumerate(groups.items()):
        first = next(iter(starts))
        _record(_open(first, writable, fds), list(starts))
        if first.slab.host is None:
            base = 0
            loan.mappings.add(nbytes=first.slab.nbytes, gpu_uuid=first.device.uuid, shared=writable)
        else:
            last = max(starts, key=starts.__getitem__)
            start, end = min(starts.values()), starts[last] + last.room
            page = HUGE_PAGE if end - start > _FEW_PAGES else PAGE  # a huge page that is mapped whole faults once
            base = start // page * page
            loan.mappings.add(offset=base, nbytes=round_up(end - base, page), shared=writable)
        places.update({buffer: (index, start - base) for buffer, start in starts.items()})
    loan.mapping_indices.extend([places[buffer][0] for buffer in buffers])
    loan.offsets.extend([places[buffer][1] for buffer in buffers])
    return loan


def _open(buffer: Buffer, writable: bool, fds: list[int]) -> Lock:
    assert buffer.slab.file is not None
    lock = Lock(buffer.slab.file, next(_numbers))
    try:
        fds.append(os.open(f"/proc/self/fd/{lock.file}", os.O_RDWR if writable else os.O_RDONLY))
        locks.share(fds[-1], lock.byte, 1)
        if (memory := buffer.device.export(buffer.slab)) is not None:
            fds.append(memory)
    except OSError as error:
        raise OutOfMemoryError(f"the server cannot make another loan: {error.strerror}") from error
    return lock


def _record(lock: Lock, buffers: Sequence[Buffer]) -> None:
    """Look at two older loans of each on the way, so that ended ones do not pile up."""
    held: set[Lock] = set()
    with _recording:
        for buffer in buffers:
            loans = buffer.loans = buffer.loans or []
            for older in loans[:2]:
                del loans[0]
                if older in held or is_held(older):
                    held.add(older)
                    loans.append(older)
            loans.append(lock)
