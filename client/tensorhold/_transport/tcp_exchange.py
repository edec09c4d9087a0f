"""A call on the data port, whose arrays' bytes travel raw: on its own connection, or in stripes on several."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from tensorhold._common.errors import UnavailableError
from tensorhold._common.protocol import stripes, wire
from tensorhold._common.system import parallel
from tensorhold._drivers import sockets
from tensorhold._drivers.blocking import run
from tensorhold._drivers.effects import Offload
from tensorhold._transport import COMMIT, Exchange, NotSentError, Payload
from tensorhold._transport.framed import FramedExchange
from tensorhold.v1 import store_pb2 as pb

if TYPE_CHECKING:
    from tensorhold._transport.tcp import TcpTransport


class TcpExchange(FramedExchange):
    _transport: "TcpTransport"
    _others: Sequence[Exchange] = ()  # that carry its further stripes

    async def send_payload(self, payload: Payload) -> None:
        striped = payload.in_memory and stripes.worth_using(payload.nbytes, self._transport.stripes) > 1
        for head in payload.heads[:-1]:
            self.queue(head)
        asking = pb.CopyFromHostRequest(raw=True, stripes=self._transport.stripes if striped else 0)
        self.queue(payload.heads[-1] + asking.SerializeToString())
        await (self._send_in_stripes(payload) if striped else self._send_in_order(payload))
        await self.send(COMMIT, last=True)

    async def receive_raw(self, targets: Sequence[memoryview], stripes: pb.Stripes | None = None) -> None:
        if stripes is not None and stripes.count:
            return await self._in_stripes(stripes, targets, sending=False)
        try:
            await sockets.receive_raw(self._connection, targets)
        except OSError as error:
            raise self._translate(error) from None

    def interrupt(self) -> None:
        super().interrupt()
        for other in self._others:
            other.interrupt()

    async def _send_in_order(self, payload: Payload) -> None:
        left = payload.nbytes
        for batch in wire.batches(payload.pieces):
            self._connection.queue_raw(batch)
            if left := left - sum(map(len, batch)):  # the last share a system call with the commit
                await self.flush()

    async def _send_in_stripes(self, payload: Payload) -> None:
        try:
            await self.flush()
            offer = wire.decode(pb.CopyFromHostResponse, await self.receive() or b"").stripes
            await self._in_stripes(offer, list(payload.pieces), sending=True)
        except NotSentError:
            raise
        except UnavailableError as error:  # the commit has not been sent
            raise NotSentError(str(error)) from None

    async def _in_stripes(self, offer: pb.Stripes, pieces: Sequence[memoryview], *, sending: bool) -> None:
        def move(index: int) -> None:
            run(exchanges[index]._move(parts[index], sending))
            if index:
                run(exchanges[index].receive())  # the end of its call

        parts, exchanges = stripes.split(pieces, offer.count), [self]
        method, deadline = self._method._replace(number=stripes.METHOD), self._connection.deadline
        with ExitStack() as stack:
            for index in range(1, offer.count):
                connection = await self._transport.connection_for_stripe(deadline)
                exchanges.append(stack.enter_context(TcpExchange(self._transport, connection, method, deadline, False)))
                exchanges[-1].queue(pb.Stripes(transfer=offer.transfer, index=index).SerializeToString(), last=True)
            self._others = exchanges[1:]
            stack.callback(setattr, self, "_others", ())  # before their connections go back to the pool
            await Offload(partial(parallel.run, move, range(offer.count), self.interrupt), self.interrupt)

    async def _move(self, part: Sequence[memoryview], sending: bool) -> None:
        self._connection.queue_raw(part if sending else ())
        await self.flush()
        if not sending:
            await self.receive_raw(part)
