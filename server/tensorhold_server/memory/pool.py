"""One device's quota, and what counts against it."""

from collections.abc import Container
from functools import cached_property

from tensorhold._common.protocol.wire import total_bytes
from tensorhold._common.sizes import format_size
from tensorhold_server.devices.base import ALIGNMENT, Device
from tensorhold_server.memory.buffer import Buffer
from tensorhold_server.memory.slabs import Slabs

OVERDRAFT = 64 << 20  # for temporary results, so that a full store can still be read and updated
_FREE_NAME_BYTES = 16 << 20  # so that tensors as large as the quota can still have names


class Pool:
    """Bookkeeping only, under the lock of the Memory that owns it."""

    def __init__(self, device: Device, limit: int) -> None:
        self.device, self.limit = device, limit
        self.used = 0
        self.held = 0  # the part of `used` that names hold
        self.temporary = 0  # the part of `used` that may overdraw
        self.adopted = 0  # the part of `used` that lies in adopted slabs, such as live files
        self.peak = 0  # of `used`, since memory was last returned to the system
        self.name_bytes = 0  # the heap that names and metadata take. Only the host's pool counts it
        # Copies on this device of other devices' buffers, oldest first, each with its original.
        self.mirrors: dict[Buffer, Buffer] = {}
        # Buffers that no name holds, and that will be freed when the reads and saves under way end.
        self.leaving: set[Buffer] = set()
        self.scratch_on_order = 0  # bytes that count as used, and will be `leaving` once they are allocated
        self.slabs = Slabs(self)

    @cached_property
    def lends(self) -> bool:
        slab = self.device.allocate(ALIGNMENT)
        self.device.free(slab)
        return slab.file is not None

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)

    @property
    def reserve_limit(self) -> int:
        """Gaps in slabs take memory that the quota does not count. Compaction keeps all of it under this."""
        gaps = self.limit // 32 + 2 * self.device.slab_bytes
        return self.limit - self.adopted - self.name_charge(0) + OVERDRAFT + self.slabs.padding + gaps

    def name_charge(self, more: int) -> int:
        """What names would count for, with that many more bytes of them."""
        return max(self.name_bytes + more - _FREE_NAME_BYTES, 0)

    def fits(self, nbytes: int, *, temporary: bool) -> bool:
        return not nbytes or self._is_within(self.used + nbytes, self.temporary, temporary)

    def will_fit(self, nbytes: int, own: Container[Buffer], *, temporary: bool) -> bool:
        """Whether that many bytes will fit once the reads and saves under way have ended.

        `own` buffers are not freed.
        """
        coming = [buffer for buffer in self.leaving if buffer not in own and not buffer.is_viewed()]
        freed = self.scratch_on_order + total_bytes(coming)
        freed_temporary = self.scratch_on_order + total_bytes(buffer for buffer in coming if buffer.temporary)
        return self._is_within(self.used + nbytes - freed, self.temporary - freed_temporary, temporary)

    def _is_within(self, used: int, overdrawing: int, temporary: bool) -> bool:
        return used <= self.limit + OVERDRAFT and (temporary or used - overdrawing <= self.limit)

    def count(self, nbytes: int, *, temporary: bool) -> None:
        self.used += nbytes
        if temporary:
            self.temporary += nbytes
        elif self.used > self.peak:
            self.peak = self.used

    def count_names(self, more: int) -> None:
        charge = self.name_charge(more) - self.name_charge(0)
        self.name_bytes += more
        self.used += charge
        self.held += charge

    def settle(self, buffer: Buffer) -> None:
        """Count a temporary buffer in full, since a name is about to hold it."""
        if buffer.temporary:
            buffer.temporary = False
            self.temporary -= buffer.nbytes

    def take_over_charge(self, buffer: Buffer) -> None:
        """Move a buffer's charge to the one that replaces it. The old one counts as temporary until it is freed."""
        self.used += buffer.nbytes
        self.temporary += buffer.nbytes
        buffer.temporary = True
        self.leaving.add(buffer)

    def resize(self, buffer: Buffer, nbytes: int) -> None:
        """Change a buffer's size where it lies. The caller counts the difference as used."""
        if buffer.names:
            self.held += nbytes - buffer.nbytes
        self.slabs.resize(buffer, nbytes)

    def shrink(self, buffer: Buffer, nbytes: int) -> None:
        """Take back what a buffer has grown by since it had that size."""
        self.count(nbytes - buffer.nbytes, temporary=False)
        self.resize(buffer, nbytes)

    def give(self, buffer: Buffer) -> None:
        """Take back a buffer that nothing holds."""
        self.leaving.discard(buffer)
        if buffer.base:  # the memory is still the base's
            buffer.base.prefix = None
            return
        self.count(-buffer.nbytes, temporary=buffer.temporary)
        if prefix := buffer.prefix:
            prefix.base = None
            self.count(prefix.nbytes, temporary=False)
            self.slabs.hand_over(buffer, prefix)
        elif buffer.on_free:
            self.adopted -= buffer.nbytes
        else:
            self.slabs.give(buffer)

    def shortage(self, nbytes: int, own: int = 0) -> str:
        """The message for an allocation that does not fit. `own` of its bytes are counted as used already."""
        used, names = self.used - own, self.name_charge(0)
        of_names = f"{format_size(names)} of it by their names and metadata, " if names else ""
        return (
            f"it needs {format_size(nbytes)} on {self.device.name}, and {format_size(max(self.limit - used, 0))} of "
            f"{format_size(self.limit)} is free ({format_size(self.held)} is held by tensors, {of_names}and "
            f"{format_size(used - self.held)} is pinned by views and calls under way)"
        )
