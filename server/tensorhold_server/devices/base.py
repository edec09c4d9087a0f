"""What a device must do. Reuse, quotas, compaction, zeroing and index arithmetic live above it."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.plan.reduce import ReducePlan

ALIGNMENT = 256  # of every span within its slab


class DeviceLostError(Exception):
    """The device is unusable until the process restarts, and what it held cannot be trusted."""


@dataclass(eq=False, slots=True, kw_only=True)
class DeviceSlab:
    """One allocation. Devices add their own handles in a subclass."""

    nbytes: int
    host: Array | None = None  # its bytes, where the server's CPU can address them
    # A slab that can be lent has a memfd, whose locks are the loans. In host memory that file is the memory
    # itself, and the slab stands at `file_offset` in it.
    file: int | None = None
    file_offset: int = 0
    id: bytes = field(default_factory=partial(os.urandom, 16))  # tells a borrower that it has mapped this one already
    unlock: Callable[[], None] | None = None  # if a GPU has page-locked this host memory; call it before freeing
    view: memoryview | None = field(init=False)  # of `host`. Slicing it costs a fraction of what slicing an array does

    def __post_init__(self) -> None:
        self.view = None if self.host is None else self.host.data

    @property
    def discards(self) -> bool:
        """Whether parts of it can go back to the system while the rest is in use."""
        return False

    def discard(self, start: int, end: int) -> None:
        """Give back the whole pages from `start` to `end`, which are not used again unless they are populated."""
        raise NotImplementedError

    @property
    def capacity(self) -> int:
        """The size that it can grow to where it lies. What is past `nbytes` is only addresses, and takes no memory."""
        return self.nbytes

    def populate(self, start: int, end: int) -> None:
        """Really reserve these unused pages of its capacity, or raise MemoryError. It grows to include them."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Span:
    slab: DeviceSlab
    offset: int
    nbytes: int


class Device(ABC):
    """Every method may be called from any thread, and has finished its work when it returns."""

    name: str  # cpu, cuda:0, opencl:1
    description: str  # the hardware, for people
    capacity: int  # the default quota, in bytes
    slab_bytes: int  # the size of the slabs that small tensors share
    largest_slab: float = math.inf  # the most that its driver allocates in one piece
    uuid: bytes = b""  # by which another process finds this GPU

    def warm(self) -> None:  # noqa: B027
        """Start to ready the commonest kernels in the background, and return at once."""

    @abstractmethod
    def allocate(self, nbytes: int) -> DeviceSlab:
        """Really reserve at least `nbytes`, with any contents, or raise MemoryError."""

    def allocate_sparse(self, capacity: int) -> DeviceSlab | None:
        """An empty slab that can be populated up to `capacity`, if this device has such slabs."""
        return None

    @abstractmethod
    def free(self, slab: DeviceSlab) -> None: ...

    def export(self, slab: DeviceSlab) -> int | None:
        """A new descriptor of the slab's memory, where that is not `slab.file` itself."""
        return None

    def expect_copies(self, host: DeviceSlab) -> None:  # noqa: B027
        """Make reads into that slab of host memory, and writes from it, as fast as they can be."""

    @abstractmethod
    def write(self, dst: Span, start: int, data: Array) -> None:
        """Copy flat uint8 `data` from the host to byte `start` of `dst`."""

    @abstractmethod
    def read(self, src: Span, start: int, out: Array) -> None:
        """Fill flat uint8 `out` on the host from byte `start` of `src`."""

    @abstractmethod
    def map(self, plan: MapPlan, src: Span, dst: Span) -> None: ...

    @abstractmethod
    def reduce(self, plan: ReducePlan, src: Span, results: Sequence[Span]) -> None:
        """Write each of the plan's results. The same input must give the same bits."""
