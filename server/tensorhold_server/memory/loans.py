"""Lending buffers to other processes: which of them share a mapping, and where each lies in it."""

import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.sizes import round_up
from tensorhold._common.system.libc import HUGE_PAGE, PAGE
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.memory import loan_locks
from tensorhold_server.memory.buffer import Buffer
from tensorhold_server.memory.loan_locks import NEIGHBOUR_BYTES, LoanLock
from tensorhold_server.process.peers import Peer

_FEW_PAGES = 64 << 10  # bytes
# Views of different classes of size never share a mapping. Each class has its largest size, and a share of the
# descriptors of one loan, which all reach the client at once and must fit under the usual limit of 1024.
_SMALL, _MEDIUM = 64 << 10, 2 << 20
_SHARES = (64, 128, 256)

_recording = threading.Lock()


class _MappingGroup(NamedTuple):
    """The buffers of one mapping."""

    writable: bool
    starts: dict[Buffer, int]  # in the file, or in the GPU slab


def lend(
    buffers: Sequence[Buffer],
    fds: list[int],
    shared: Container[Buffer] = (),
    *,
    temporary: bool = False,
    to: Peer | None = None,
) -> Loan:
    """Lend referenced buffers in as few mappings as will do, those in `shared` for writing.

    With `temporary`, the borrower only copies them. The loan's descriptors are added to `fds`, for the caller to send
    and close. If the loan outlasts the call that makes it, say who it is `to`, so that `holders` can.
    """
    return _loan(buffers, _groups(buffers, shared), fds, to, temporary=temporary, views=False)


def lend_views(
    buffers: Sequence[Buffer], fds: list[int], shared: Container[Buffer] = (), *, to: Peer | None = None
) -> Loan:
    """As `lend`, in so many mappings that a view which outlives the others keeps little besides itself in use."""
    groups = _groups(buffers, shared) if len(buffers) == 1 else _split_groups(buffers, shared)
    return _loan(buffers, groups, fds, to, temporary=False, views=True)


def _groups(buffers: Iterable[Buffer], shared: Container[Buffer]) -> Iterable[_MappingGroup]:
    groups: dict[tuple[object, bool], dict[Buffer, int]] = {}
    for buffer in buffers:
        slab = buffer.slab
        group = groups.setdefault((slab if slab.host is None else slab.file, buffer in shared), {})
        group[buffer] = slab.file_offset + buffer.offset
    return [_MappingGroup(writable, starts) for (_, writable), starts in groups.items()]


def _split_groups(buffers: Sequence[Buffer], shared: Container[Buffer]) -> Iterator[_MappingGroup]:
    classes: tuple[list[Buffer], ...] = ([], [], [])
    for buffer in dict.fromkeys(buffers):
        classes[(buffer.nbytes > _SMALL) + (buffer.nbytes > _MEDIUM)].append(buffer)
    for members, share in zip(classes, _SHARES, strict=True):
        on_gpu = any(buffer.slab.host is None for buffer in members)  # where a mapping takes two descriptors
        budget = _budget(members, share // 2 if on_gpu else share)
        for group in _groups(members, shared):
            yield from _split(group, budget)


def _budget(buffers: Sequence[Buffer], most: int) -> int:
    """The bytes that a mapping should hold for `_split` to make at most that many."""
    budget = NEIGHBOUR_BYTES
    if len(buffers) > most:
        sizes = np.array([buffer.nbytes for buffer in buffers])
        while np.minimum(sizes, budget).sum() > most * budget:
            budget *= 2
    return budget


def _split(group: _MappingGroup, budget: int) -> Iterator[_MappingGroup]:
    """A buffer over the budget gets a mapping to itself, and the others share with their neighbours."""
    part: dict[Buffer, int] = {}
    left = budget
    for buffer in sorted(group.starts, key=group.starts.__getitem__):
        if buffer.nbytes >= budget:
            yield _MappingGroup(group.writable, {buffer: group.starts[buffer]})
            continue
        part[buffer] = group.starts[buffer]
        if (left := left - buffer.nbytes) <= 0:
            yield _MappingGroup(group.writable, part)
            part, left = {}, budget
    if part:
        yield _MappingGroup(group.writable, part)


def _loan(
    buffers: Sequence[Buffer],
    groups: Iterable[_MappingGroup],
    fds: list[int],
    to: Peer | None,
    *,
    temporary: bool,
    views: bool,
) -> Loan:
    loan = Loan()
    places: dict[Buffer, tuple[int, int]] = {}
    for index, (writable, starts) in enumerate(groups):
        first = next(iter(starts))
        assert first.slab.file is not None
        try:
            if views:
                sizes: dict[object, int] = {buffer: buffer.nbytes for buffer in starts}
                lock, fd = loan_locks.take_for_view(first.slab.file, sizes, writable=writable)
            else:
                lock, fd = loan_locks.take(first.slab.file, writable=writable, temporary=temporary)
            fds.append(fd)
            if to is not None:
                lock.borrowers.setdefault(to, time.monotonic())
            _record(lock, starts)
            if (memory := first.device.export(first.slab)) is not None:
                fds.append(memory)
        except OSError as error:
            raise OutOfMemoryError(f"the server cannot make another loan: {error.strerror}") from error
        if first.slab.host is None:
            base = 0
            slab = first.slab
            loan.mappings.add(nbytes=slab.nbytes, gpu_uuid=first.device.uuid, shared=writable, allocation_id=slab.id)
        else:
            last = max(starts, key=starts.__getitem__)
            start, end = min(starts.values()), starts[last] + last.room
            # Mapping a whole huge page costs one page fault. An adopted file has no huge pages, and holds more than the
            # slab.
            page = HUGE_PAGE if end - start > _FEW_PAGES and first.on_free is None else PAGE
            base = start // page * page
            loan.mappings.add(offset=base, nbytes=round_up(end - base, page), shared=writable)
        places.update({buffer: (index, start - base) for buffer, start in starts.items()})
    loan.mapping_indices.extend([places[buffer][0] for buffer in buffers])
    loan.offsets.extend([places[buffer][1] for buffer in buffers])
    return loan


def _record(lock: LoanLock, buffers: Iterable[Buffer]) -> None:
    held: set[LoanLock] = set()
    with _recording:
        for buffer in buffers:
            buffer.add_loan(lock, held)
