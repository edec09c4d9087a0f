"""Transfers between a client on this host and a GPU, whose memory that client need not be able to map."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorhold._shared import window, wire
from tensorhold._shared.dtypes import UINT8, Array
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.engine.moves import host_bytes
from tensorhold_server.memory import Buffer, loans
from tensorhold_server.service.call import Call

_SLOTS = 3
_LEAST_SLOT, _MOST_SLOT = 2 << 20, 16 << 20


def receive(call: Call, buffers: Sequence[Buffer], offer: Callable[[Loan], bytes]) -> None:
    """Fill the buffers from the client. `offer` makes the response that lends it the window."""
    spread = wire.Spread(buffers, lambda to, start, piece: to.device.write(to, start, np.frombuffer(piece, UINT8)))
    for slot in _turns(call, buffers, offer, filling=False):
        spread.feed(slot.data)


def send(call: Call, buffers: Sequence[Buffer], offer: Callable[[Loan], bytes]) -> None:
    spread = wire.Spread(buffers, lambda src, start, piece: src.device.read(src, start, np.frombuffer(piece, UINT8)))
    for slot in _turns(call, buffers, offer, filling=True):
        spread.feed(slot.data)


def _turns(call: Call, buffers: Sequence[Buffer], offer: Callable[[Loan], bytes], *, filling: bool) -> Iterator[Array]:
    nbytes = wire.total_bytes(buffers)
    # Powers of two, so that the next transfer is likely to find a window that is locked already.
    slot_bytes = min(max(1 << (nbytes // 8).bit_length(), _LEAST_SLOT), _MOST_SLOT)
    memory = call.pins.allocate(call.pins.memory.host, min(nbytes, _SLOTS * slot_bytes), passing=True)
    for device in {buffer.device for buffer in buffers}:
        device.expect_copies(memory.slab)
    loan = loans.lend([memory], call.fds, () if filling else [memory])
    loan.window.nbytes, loan.window.slot_bytes = memory.nbytes, slot_bytes
    call.reply_early(offer(loan))
    whole = host_bytes(memory)
    assert whole is not None
    return window.turns(whole, slot_bytes, nbytes, lambda: call.reply_early(b""), call.await_signal, filling=filling)
