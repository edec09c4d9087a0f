"""A buffer's contents at one moment, read out while writes go on in place.

A write first sets aside the pages that it is about to change, if they have not been read yet. So saving a table
beside row updates takes memory for those rows, and not for a second table.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.sizes import ceil_div, round_up
from tensorhold._common.tensor.dtypes import UINT8, Array
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.base import ALIGNMENT, Span
from tensorhold_server.engine import moves
from tensorhold_server.engine.transfers import page_aligned
from tensorhold_server.memory import Allocator, Buffer, References
from tensorhold_server.plan.map import MapPlan, plan_gather

_PAGE = ALIGNMENT  # bytes; every buffer has room for whole ones
_PIECE_PAGES = (4 << 20) // _PAGE
_MOST_SET_ASIDE = 64 << 20  # bytes, over all snapshots; past that, writers wait for the reader
_OVERHEAD = 400  # bytes, of the Python objects around one write's pages in one piece


class BufferSnapshots:
    """All of the open snapshots, by buffer."""

    def __init__(self, memory: Allocator) -> None:
        self.memory = memory
        self.changed = threading.Condition(threading.Lock())
        self.set_aside = 0  # bytes
        self.of_buffer: dict[Buffer, list[BufferSnapshot]] = {}

    def take(self, buffer: Buffer) -> "BufferSnapshot":
        """Something else must hold the buffer meanwhile, and nothing may be writing it."""
        self.memory.retain((buffer,))
        with self.changed:
            self.of_buffer.setdefault(buffer, []).append(snapshot := BufferSnapshot(self, buffer))
        return snapshot

    def before_write(self, buffer: Buffer, plan: MapPlan) -> None:
        for snapshot in tuple(self.of_buffer.get(buffer, ())):
            snapshot.preserve(plan)


class BufferSnapshot:
    __slots__ = ("_all", "_copy", "_old", "_plan", "_read", "buffer", "nbytes", "stamp")

    def __init__(self, snapshots: BufferSnapshots, buffer: Buffer) -> None:
        self.buffer, self.stamp = buffer, buffer.stamp
        self.nbytes = buffer.nbytes  # an append may make the buffer longer
        self._all = snapshots
        self._copy: Buffer | None = None  # which stands in for the buffer after a write to most of it
        self._old: dict[int, list[tuple[Array, Array]]] | None = {}  # by piece: pages, and their bytes; None if closed
        self._read = 0  # pages
        self._plan: MapPlan | None = None  # the last that was prepared for

    def pieces(self) -> Iterator[memoryview]:
        """The snapshot's bytes in order. Call it only once. Each piece is overwritten by the next."""
        nbytes = self.nbytes
        bounce = page_aligned(min(round_up(nbytes, _PAGE), _PIECE_PAGES * _PAGE))
        while (start := self._read * _PAGE) < nbytes:
            source, piece = self._copy or self.buffer, bounce[: nbytes - start]
            source.device.read(source, start, piece)
            with self._all.changed:
                if source is not (self._copy or self.buffer):  # it may have been written during the read
                    continue
                for pages, old in reversed(self._forget(self._read // _PIECE_PAGES)):
                    bounce.reshape(-1, _PAGE)[pages - self._read] = old
                self._read += _PIECE_PAGES
                self._all.changed.notify_all()
            yield piece.data
        self.close()

    def close(self) -> None:
        with self._all.changed:
            if self._old is None:
                return
            for piece in list(self._old):
                self._forget(piece)
            self._old = None
            (siblings := self._all.of_buffer[self.buffer]).remove(self)
            if not siblings:
                del self._all.of_buffer[self.buffer]
            self._all.changed.notify_all()
        self._all.memory.release((self.buffer, self._copy) if self._copy else (self.buffer,))

    def preserve(self, plan: MapPlan) -> None:
        """Return once the plan can write the buffer without changing this snapshot. The caller retains the buffer."""
        if self._copy is None and plan is not self._plan:
            pages = _written_pages(plan, min(self.buffer.nbytes, _MOST_SET_ASIDE) // 4)
            try:
                self._copy_whole() if pages is None else self._set_aside(pages)
            except OutOfMemoryError:
                with self._all.changed:
                    self._all.changed.wait_for(lambda: self._old is None)
            self._plan = plan

    def _copy_whole(self) -> None:
        with References(self._all.memory) as references:
            copy = moves.clone(references, self.buffer)
            with self._all.changed:
                if self._old is not None:
                    self._all.memory.retain((copy,))
                    self._copy = copy

    def _set_aside(self, pages: Array) -> None:
        pages = pages[(pages >= self._read) & (pages * _PAGE < self.nbytes)]
        if not len(pages):
            return
        old, snapshots = _read_pages(self._all.memory, self.buffer, pages), self._all
        bounds = [0, *(np.flatnonzero(np.diff(pages // _PIECE_PAGES)) + 1), len(pages)]
        with snapshots.changed:
            snapshots.changed.wait_for(lambda: snapshots.set_aside < _MOST_SET_ASIDE or self._old is None)
            for first, end in itertools.pairwise(bounds):
                if self._old is not None and pages[first] >= self._read:
                    part = pages[first:end].copy(), old[first:end].copy()
                    self._old.setdefault(int(pages[first]) // _PIECE_PAGES, []).append(part)
                    snapshots.set_aside += part[1].nbytes + _OVERHEAD

    def _forget(self, piece: int) -> list[tuple[Array, Array]]:
        assert self._old is not None
        parts = self._old.pop(piece, [])
        self._all.set_aside -= sum(old.nbytes + _OVERHEAD for _, old in parts)
        return parts


def _written_pages(plan: MapPlan, most_bytes: int) -> Array | None:
    """The sorted numbers of the pages that the plan writes, or None if they may come to over `most_bytes`."""
    rows, size = np.zeros(1, np.int64) if plan.rows is None else plan.rows.dst, plan.dst_dtype.itemsize
    found = [np.zeros(0, np.int64)]
    for box in plan.boxes:
        reach = sum((extent - 1) * stride for extent, stride in zip(box.shape, box.dst.strides, strict=True))
        nbytes = (reach + 1 + box.pad) * size
        most_bytes -= len(rows) * (nbytes + _PAGE)
        if most_bytes < 0:
            return None
        starts = (rows[:, None] + box.dst.offset) * size
        pages = starts // _PAGE + np.arange(ceil_div(nbytes, _PAGE) + 1)
        found.append(pages[pages * _PAGE < starts + nbytes])
    return np.unique(np.concatenate(found))


def _read_pages(memory: Allocator, buffer: Buffer, pages: Array) -> Array:
    whole = make_spec(UINT8, (ceil_div(buffer.nbytes, _PAGE), _PAGE))
    picked = select(whole.shape, (pages,))
    with References(memory) as references:
        gathered = references.allocate(buffer.pool, len(pages) * _PAGE, temporary=True)
        buffer.device.map(plan_gather(whole, picked, UINT8), Span(buffer.slab, buffer.offset, whole.nbytes), gathered)
        return moves.fetch(moves.Operand(make_spec(UINT8, picked.shape), gathered))
