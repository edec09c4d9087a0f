"""Lent memory, mapped into this process. A loan ends when its last mapping goes."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorhold._arrays.gpu_mappings import GpuMapping
from tensorhold._arrays.kinds import as_kind
from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.protocol.framing import close_all
from tensorhold._common.system import libc
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.spec import Shape
from tensorhold.v1.tensor_pb2 import Loan


def _private() -> int:
    """A stray write to a private mapping (torch cannot be told that memory is read-only) gets a page of its own."""
    return mmap.MAP_PRIVATE | libc.MAP_NORESERVE


class HostMapping:
    def __init__(self, fd: int, offset: int, nbytes: int, *, shared: bool) -> None:
        self._span = [0, 0]
        self.close = libc.unmapping(self._span)  # first, so that no interrupt leaves the mapping without an owner
        try:
            self._address = libc.map_file(fd, offset, nbytes, mmap.MAP_SHARED if shared else _private(), self._span)
        except OSError as error:
            raise OutOfMemoryError(f"cannot map a loan: {error.strerror}. Too many views may be open") from None
        self._fd, self._offset, self._nbytes, self._shared = fd, offset, nbytes, shared
        self.dependents: list[object] = []  # kept alive for as long as this mapping
        self._bytes: dict[bool, weakref.ref[Any]] = {}

    def array(self, offset: int, dtype: DType, shape: Shape, kind: str) -> Any:
        """An array that keeps this mapping alive."""
        writable = self._shared or kind == "torch"
        if (memory := self._bytes[writable]() if writable in self._bytes else None) is None:
            memory = libc.bytes_at(self._address, self._nbytes, writable=writable, owner=self)
            self._bytes[writable] = weakref.ref(memory)
        return as_kind(np.ndarray(shape, dtype, memory, offset), kind)

    def hide_from_children(self) -> None:
        """Keep it out of forked children. A fork by another thread during a copy would otherwise prolong the loan."""
        _hidden.add(self)
        libc.advise(self._address, self._nbytes, mmap.MADV_DONTFORK)

    def disarm(self) -> None:
        """End the loan, but map blank memory at its address, so that a late access does not crash."""
        libc.remap_file(self._address, -1, 0, self._nbytes, _private() | mmap.MAP_ANONYMOUS)

    def freeze(self) -> None:
        """Keep later writes from the store. The descriptor must still be open."""
        libc.remap_file(self._address, self._fd, self._offset, self._nbytes, _private())


_hidden: WeakSet[HostMapping] = WeakSet()


def _forget_hidden() -> None:
    """A child lacks these mappings, and must not unmap whatever comes to lie in their place."""
    for mapping in _hidden:
        mapping._span[1] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_hidden)


Mapping = HostMapping | GpuMapping


def map_loan(loan: Loan, fds: list[int], *, to_freeze: bool = False) -> list[Mapping]:
    mappings: list[Mapping] = []
    descriptors = iter(fds)
    for lent in loan.mappings:
        lock, shared = next(descriptors), lent.shared
        if lent.gpu_uuid:
            holder = HostMapping(lock, 0, libc.PAGE, shared=False)  # never touched: it only holds the lock
            holder.hide_from_children()  # a forked child cannot use CUDA, so it must not hold the loan
            mappings.append(GpuMapping(next(descriptors), lent, holder, private=to_freeze))
        else:
            mappings.append(HostMapping(lock, lent.offset, lent.nbytes, shared=shared))
    return mappings


@contextmanager
def borrowed(loan: Loan, fds: list[int]) -> Iterator[list[tuple[Mapping, int]]]:
    """Each array's mapping and offset, for a copy that ends with the block."""
    mappings = map_loan(loan, fds)
    close_all(fds)  # a child would inherit them, and keep the loan alive
    on_host = [mapping for mapping in mappings if isinstance(mapping, HostMapping)]
    for mapping in on_host:
        mapping.hide_from_children()
    try:
        yield places(loan, mappings)
    except BaseException:
        for mapping in on_host:  # the traceback, or a thread that is still copying, may yet touch its arrays
            mapping.disarm()
        raise
    for each in mappings:
        each.close()


def places(loan: Loan, mappings: list[Mapping]) -> list[tuple[Mapping, int]]:
    return [(mappings[index], offset) for index, offset in zip(loan.mapping_indices, loan.offsets, strict=True)]
