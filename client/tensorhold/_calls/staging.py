"""The client's side of a staging ring."""

from collections.abc import Iterator

from tensorhold._arrays.mappings import Mapping
from tensorhold._common.protocol import staging_ring
from tensorhold._common.tensor.dtypes import UINT8, Array
from tensorhold._drivers.blocking import run
from tensorhold._transport import Exchange
from tensorhold.v1.tensor_pb2 import Loan


def slots(
    loan: Loan, places: list[tuple[Mapping, int]], exchange: Exchange, nbytes: int, *, filling: bool
) -> Iterator[Array]:
    """Each slot in order, once the server has finished with it. It blocks, so use it in offloaded work."""
    ((mapping, offset),) = places
    memory = mapping.array(offset, UINT8, (loan.window.nbytes,), "numpy")
    signal, wait = lambda: run(exchange.send(b"")), lambda: run(exchange.receive())
    return staging_ring.slots(memory, loan.window.slot_bytes, nbytes, signal, wait, filling=filling)
