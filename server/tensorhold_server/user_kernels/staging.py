"""Giving a worker a launch's tensors, and nothing that lies beside them.

A buffer with a slab to itself is lent as it is. One that has neighbours, or lies on a device that cannot
lend, is copied to pages of its own: on a GPU, those of the worker's staging slabs.
"""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from tensorhold._common.protocol import framing
from tensorhold._common.sizes import round_up
from tensorhold._common.system.libc import PAGE
from tensorhold_server.devices.base import DeviceSlab
from tensorhold_server.engine import moves, transfers
from tensorhold_server.memory import Buffer, Pool, References, loans
from tensorhold_server.user_kernels.job import Region
from tensorhold_server.user_kernels.staging_slabs import StagingSlabs

_Rooms: TypeAlias = dict[int, int]  # the bytes, in whole pages, for the copy of each slot, by its number


class Slot(NamedTuple):
    """What one pointer points to."""

    nbytes: int
    start: Buffer | None  # its contents before the launch; None is zeros
    result: Buffer | None  # where they go afterwards, if the kernel may write


@contextmanager
def staged(
    references: References, pool: Pool, slots: Sequence[Slot], staging_slabs: StagingSlabs
) -> Iterator[tuple[list[Region], list[int]]]:
    """A region for each slot, and their descriptors. A clean exit leaves what was written in the results."""
    lender = pool if pool.lends else references.memory.host
    lent = {
        number: own
        for number, slot in enumerate(slots)
        if (own := slot.result or slot.start) and own.pool is lender and own.place is None
    }
    for own in lent.values():  # the rest of its last page, or of its GPU slab, may hold a deleted tensor's bytes
        mapped = own.slab.nbytes if own.slab.host is None else round_up(own.nbytes, PAGE)
        _zero_from(references, Buffer(own.slab, 0, mapped, lender, None), own.nbytes)
    rooms: dict[bool, _Rooms] = {}
    for number, slot in enumerate(slots):
        if number not in lent:
            rooms.setdefault(bool(slot.result), {})[number] = round_up(slot.nbytes or 1, PAGE)
    fds: list[int] = []
    try:
        if lender is references.memory.host:
            for group in rooms.values():
                whole = references.allocate(lender, sum(group.values()) + PAGE, temporary=True)
                lent |= _lay_out(group, lender, whole.slab, round_up(whole.offset, PAGE))
            copies: dict[int, Buffer] = {}
            regions: dict[int, Region] = {}
        else:
            copies, regions = _on_staging_slabs(staging_slabs, lender, rooms, fds)
        pairs = [(slot, lent.get(number) or copies[number]) for number, slot in enumerate(slots)]
        for slot, buffer in pairs:
            if buffer is not slot.start:
                _fill(references, buffer, slot.start)
        writable = {buffer for slot, buffer in pairs if slot.result}
        regions.update(zip(lent, _lend(list(lent.values()), writable, fds), strict=True))
        yield [regions[number] for number in range(len(slots))], fds
        for slot, buffer in pairs:
            if slot.result and slot.result is not buffer:
                moves.copy_bytes(buffer, slot.result)
    finally:
        framing.close_all(fds)
        staging_slabs.trim()


def _on_staging_slabs(
    staging_slabs: StagingSlabs, pool: Pool, rooms: Mapping[bool, _Rooms], fds: list[int]
) -> tuple[dict[int, Buffer], dict[int, Region]]:
    """The buffers cover the whole of each staging slab, so that filling them leaves nothing of an earlier launch."""
    buffers, regions = {}, {}
    sizes = {writable: sum(group.values()) for writable, group in rooms.items()}
    for writable, staging in staging_slabs.fit(pool.device, sizes).items():
        group = dict(rooms[writable])
        group[max(group)] += staging.slab.nbytes - sizes[writable]
        for number, buffer in _lay_out(group, pool, staging.slab, 0).items():
            buffers[number] = buffer
            regions[number] = Region(
                len(fds), buffer.offset, buffer.nbytes, writable, staging.slab.nbytes, staging.number
            )
        fds.append(os.dup(staging.fd))
    return buffers, regions


def _lay_out(rooms: _Rooms, pool: Pool, slab: DeviceSlab, first: int) -> dict[int, Buffer]:
    starts = itertools.accumulate(rooms.values(), initial=first)
    return {
        number: Buffer(slab, start, room, pool, None)
        for (number, room), start in zip(rooms.items(), starts, strict=False)
    }


def _fill(references: References, buffer: Buffer, contents: Buffer | None) -> None:
    """Fill the buffer with the contents, and the rest of it with zeros."""
    if contents:
        moves.copy_bytes(contents, buffer)
    _zero_from(references, buffer, contents.nbytes if contents else 0)


def _zero_from(references: References, buffer: Buffer, start: int) -> None:
    if (host := transfers.host_bytes(buffer)) is not None:
        host[start:] = 0
    elif start < buffer.nbytes:
        moves.clear(references, buffer, start)


def _lend(buffers: Sequence[Buffer], writable: set[Buffer], fds: list[int]) -> list[Region]:
    before, loan = len(fds), loans.lend(buffers, fds, writable)
    mappings = list(loan.mappings)
    # A mapping's memory is its last descriptor: a GPU's comes after the one that holds the lock.
    ends = list(itertools.accumulate(2 if mapping.gpu_uuid else 1 for mapping in mappings))
    regions = []
    for buffer, index, offset in zip(buffers, loan.mapping_indices, loan.offsets, strict=True):
        mapping = mappings[index]
        slab_bytes = mapping.nbytes if mapping.gpu_uuid else 0
        regions.append(
            Region(before + ends[index] - 1, mapping.offset + offset, buffer.nbytes, mapping.shared, slab_bytes)
        )
    return regions
