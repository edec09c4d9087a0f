"""Transfers between a client on this host and a GPU, whose memory that client need not be able to map."""

from collections.abc import Callable, Iterator, Sequence

from tensorhold._shared import window, wire
from tensorhold._shared.dtypes import Array
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.engine.moves import host_bytes
from tensorhold_server.memory import Buffer, Pool, loans
from tensorhold_server.service.call import Call

_SLOTS = 3
_LEAST_SLOT, _MOST_SLOT = 2 << 20, 16 << 20
_SPARING_SLOT = 128 << 10  # where the host is nearly full, so that many transfers fit in its overdraft


def turns(call: Call, buffers: Sequence[Buffer], offer: Callable[[Loan], bytes], *, filling: bool) -> Iterator[Array]:
    """Lend a window for the buffers' bytes in the response that `offer` makes, and take turns on its slots."""
    nbytes, host = wire.total_bytes(buffers), call.pins.memory.host
    slot_bytes = _slot_bytes(nbytes, host)
    memory = call.pins.allocate(host, min(nbytes, _SLOTS * slot_bytes), passing=True)
    for device in {buffer.device for buffer in buffers}:
        device.expect_copies(memory.slab)
    loan = loans.lend([memory], call.fds, () if filling else [memory], passing=True)
    loan.window.nbytes, loan.window.slot_bytes = memory.nbytes, slot_bytes
    call.reply_early(offer(loan))
    whole = host_bytes(memory)
    assert whole is not None
    return window.turns(whole, slot_bytes, nbytes, lambda: call.reply_early(b""), call.await_signal, filling=filling)


def _slot_bytes(nbytes: int, host: Pool) -> int:
    """A power of two, so that the next transfer is likely to find a window that is locked already."""
    fastest = min(max(1 << (nbytes // 8).bit_length(), _LEAST_SLOT), _MOST_SLOT)
    return fastest if 2 * _SLOTS * fastest <= host.limit - host.used else _SPARING_SLOT
