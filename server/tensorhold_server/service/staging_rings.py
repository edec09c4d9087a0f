"""Staging rings, for local transfers of arrays that the client cannot map: on a GPU, or computed in pieces.

A ring is a few slots of lent host memory. One side fills a slot while the other empties the one before. The protocol
calls it a window.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorhold._common.protocol import staging_ring, wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.devices.base import Device
from tensorhold_server.engine.transfers import host_bytes
from tensorhold_server.memory import Buffer, Pool, loans
from tensorhold_server.service.call import Call

_SLOTS = 3
_LEAST_SLOT, _MOST_SLOT = 2 << 20, 16 << 20
_SPARING_SLOT = 128 << 10  # where the host is nearly full, so that many transfers fit in its overdraft


class StagingRing(NamedTuple):
    data_bytes: int  # that pass through it
    slot_bytes: int
    slot_count: int = _SLOTS

    @property
    def nbytes(self) -> int:
        return min(self.data_bytes, self.slot_count * self.slot_bytes)

    def with_one_slot(self) -> "StagingRing":
        """A small one, so that the socket's own buffer can keep the network busy while the GPU copies it."""
        return StagingRing(self.data_bytes, min(self.slot_bytes, _LEAST_SLOT), 1)

    def private_slots(self, memory: Buffer, devices: Iterable[Device]) -> Iterator[Array]:
        """The one slot again and again, cut to the bytes that are left."""
        for device in devices:
            device.expect_copies(memory.slab)
        slot = host_bytes(memory)
        assert slot is not None
        return (slot[:left] for left in range(self.data_bytes, 0, -self.slot_bytes))

    def slots(
        self, call: Call, memory: Buffer, devices: Iterable[Device], offer: Callable[[Loan], bytes], *, filling: bool
    ) -> Iterator[Array]:
        """Lend the ring's `memory` in the response that `offer` makes, and yield each slot in the server's turn."""
        for device in devices:
            device.expect_copies(memory.slab)
        loan = loans.lend([memory], call.fds, () if filling else [memory], temporary=True)
        loan.window.nbytes, loan.window.slot_bytes = memory.nbytes, self.slot_bytes
        call.reply_early(offer(loan))
        whole = host_bytes(memory)
        assert whole is not None
        return staging_ring.slots(
            whole, self.slot_bytes, self.data_bytes, lambda: call.reply_early(b""), call.await_signal, filling=filling
        )


def plan(data_bytes: int, host: Pool) -> StagingRing:
    """A slot's size is a power of two, so the next transfer is likely to reuse memory that is page-locked already."""
    fastest = min(max(1 << (data_bytes // 8).bit_length(), _LEAST_SLOT), _MOST_SLOT)
    return StagingRing(data_bytes, fastest if 2 * _SLOTS * fastest <= host.free else _SPARING_SLOT)


def slots(call: Call, buffers: Sequence[Buffer], offer: Callable[[Loan], bytes], *, filling: bool) -> Iterator[Array]:
    """The slots of a new staging ring for the buffers' bytes."""
    planned = plan(wire.total_bytes(buffers), host := call.references.memory.host)
    memory = call.references.allocate(host, planned.nbytes, temporary=True)
    return planned.slots(call, memory, {buffer.device for buffer in buffers}, offer, filling=filling)


def private_slots(call: Call, buffers: Sequence[Buffer]) -> Iterator[Array]:
    """As `slots`, for bytes on their way from a socket to GPUs. Nothing is lent."""
    planned = plan(wire.total_bytes(buffers), host := call.references.memory.host).with_one_slot()
    memory = call.references.allocate(host, planned.nbytes, temporary=True)
    return planned.private_slots(memory, {buffer.device for buffer in buffers})
