"""Lending buffers to other processes. The mapping is the pin, and the kernel tracks it.

Each loan is a fresh description of the slab's file, with a lock on the bytes lent. The server keeps no
descriptor of it, so the lock lasts exactly as long as some process holds or maps it, through fork and kill.
"""

import os
from collections.abc import Container, Sequence

from tensorhold._shared import locks
from tensorhold._shared.errors import OutOfMemoryError
from tensorhold._shared.libc import PAGE
from tensorhold._shared.sizes import round_up
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.memory.pool import Buffer


def is_mapped(buffer: Buffer) -> bool:
    """Whether any process still has a loan of it."""
    if buffer.lent:
        assert buffer.slab.file is not None
        return locks.is_held(buffer.slab.file, _start(buffer), buffer.room)
    return False


def lend(buffers: Sequence[Buffer], fds: list[int], shared: Container[Buffer] = ()) -> Loan:
    """Lend pinned buffers in as few mappings as will do, those in `shared` for writing.

    The loan's descriptors are added to `fds`, for the caller to send and close.
    """
    groups: dict[tuple[object, bool], list[Buffer]] = {}
    for buffer in buffers:
        slab = buffer.slab
        groups.setdefault((slab if slab.host is None else slab.file, buffer in shared), []).append(buffer)
    loan = Loan()
    places: dict[Buffer, tuple[int, int]] = {}
    for index, ((_, writable), members) in enumerate(groups.items()):
        slab, device = members[0].slab, members[0].device
        runs = _runs(members)
        try:
            fds.append(os.open(f"/proc/self/fd/{slab.file}", os.O_RDWR if writable else os.O_RDONLY))
            for start, end in runs:
                locks.share(fds[-1], start, end - start)
            if (memory := device.export(slab)) is not None:
                fds.append(memory)
        except OSError as error:
            raise OutOfMemoryError(f"the server cannot make another loan: {error.strerror}") from error
        if slab.host is None:
            base = slab.file_offset
            loan.mappings.add(nbytes=slab.nbytes, gpu_uuid=device.uuid, shared=writable)
        else:
            base = runs[0][0] // PAGE * PAGE
            loan.mappings.add(offset=base, nbytes=round_up(runs[-1][1] - base, PAGE), shared=writable)
        for buffer in members:
            buffer.lent = True
            places[buffer] = index, _start(buffer) - base
    loan.mapping_indices.extend([places[buffer][0] for buffer in buffers])
    loan.offsets.extend([places[buffer][1] for buffer in buffers])
    return loan


def _start(buffer: Buffer) -> int:
    return buffer.slab.file_offset + buffer.offset


def _runs(buffers: Sequence[Buffer]) -> list[list[int]]:
    """The byte ranges of the file that they cover, with neighbours joined."""
    runs: list[list[int]] = []
    for start, room in sorted({(_start(buffer), buffer.room) for buffer in buffers}):
        if runs and runs[-1][1] == start:
            runs[-1][1] += room
        else:
            runs.append([start, start + room])
    return runs
