"""Giving a worker a launch's tensors, and nothing that lies beside them.

A buffer with a slab to itself is lent as it is. One that has neighbours, or lies on a device that cannot
lend, is copied to pages of its own on a tray.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tensorhold._shared import framing
from tensorhold._shared.errors import OutOfMemoryError
from tensorhold._shared.libc import PAGE
from tensorhold._shared.sizes import format_size, round_up
from tensorhold_server.engine import moves
from tensorhold_server.kernels.job import Region
from tensorhold_server.memory import Buffer, Pins, Pool, loans


class Slot(NamedTuple):
    """What one pointer points to."""

    nbytes: int
    start: Buffer | None  # its contents before the launch; None is zeros
    result: Buffer | None  # where they go afterwards, if the kernel may write


@contextmanager
def staged(pins: Pins, pool: Pool, slots: Sequence[Slot]) -> Iterator[tuple[list[Region], list[int]]]:
    """A region for each slot, and their descriptors. A clean exit leaves what was written in the results."""
    lender = pool if pool.lends else pins.memory.host
    lent = {
        number: own
        for number, slot in enumerate(slots)
        if (own := slot.result or slot.start) and own.pool is lender and own.place is None
    }
    for own in lent.values():  # the rest of its last page, or of its GPU slab, may hold a deleted tensor's bytes
        mapped = own.slab.nbytes if own.slab.host is None else round_up(own.nbytes, PAGE)
        _zero_from(pins, Buffer(own.slab, 0, mapped, lender, None), own.nbytes)
    fds: list[int] = []
    with ExitStack() as stack:
        for writable in (False, True):  # a GPU maps a whole slab one way
            numbers = [n for n, slot in enumerate(slots) if n not in lent and bool(slot.result) == writable]
            if numbers:
                lent.update(zip(numbers, _tray(pins, stack, lender, [slots[n].nbytes for n in numbers]), strict=True))
        pairs = [(slot, lent[number]) for number, slot in enumerate(slots)]
        for slot, buffer in pairs:
            if buffer is not slot.start:
                _fill(pins, buffer, slot.start)
        stack.callback(framing.close_all, fds)
        yield _lend([buffer for _, buffer in pairs], {buffer for slot, buffer in pairs if slot.result}, fds), fds
        for slot, buffer in pairs:
            if slot.result and slot.result is not buffer:
                moves.copy_bytes(buffer, slot.result)


def _tray(pins: Pins, stack: ExitStack, pool: Pool, sizes: Sequence[int]) -> list[Buffer]:
    """Whole pages for each size, which last as long as the stack."""
    rooms = [round_up(nbytes or 1, PAGE) for nbytes in sizes]
    if pool is pins.memory.host:
        whole = pins.allocate(pool, sum(rooms) + PAGE, passing=True)
        slab, first = whole.slab, round_up(whole.offset, PAGE)
    else:
        try:
            slab, first = pool.device.allocate(sum(rooms)), 0
        except MemoryError:
            raise OutOfMemoryError(
                f"copies of its tensors need {format_size(sum(rooms))} more than {pool.device.name} can give now"
            ) from None
        stack.callback(pool.device.free, slab)
        rooms[-1] += slab.nbytes - sum(rooms)
    starts = itertools.accumulate(rooms, initial=first)
    return [Buffer(slab, start, room, pool, None) for start, room in zip(starts, rooms, strict=False)]


def _fill(pins: Pins, buffer: Buffer, contents: Buffer | None) -> None:
    """With the contents, then zeros."""
    if contents:
        moves.copy_bytes(contents, buffer)
    _zero_from(pins, buffer, contents.nbytes if contents else 0)


def _zero_from(pins: Pins, buffer: Buffer, start: int) -> None:
    if (host := moves.host_bytes(buffer)) is not None:
        host[start:] = 0
    elif start < buffer.nbytes:
        moves.clear(pins, buffer, start)


def _lend(buffers: Sequence[Buffer], writable: set[Buffer], fds: list[int]) -> list[Region]:
    loan = loans.lend(buffers, fds, writable)
    mappings = list(loan.mappings)
    # A mapping's memory is its last descriptor: a GPU's comes after the one that holds the lock.
    ends = list(itertools.accumulate(2 if mapping.gpu_uuid else 1 for mapping in mappings))
    regions = []
    for buffer, index, offset in zip(buffers, loan.mapping_indices, loan.offsets, strict=True):
        mapping = mappings[index]
        slab_bytes = mapping.nbytes if mapping.gpu_uuid else 0
        regions.append(Region(ends[index] - 1, mapping.offset + offset, buffer.nbytes, mapping.shared, slab_bytes))
    return regions
