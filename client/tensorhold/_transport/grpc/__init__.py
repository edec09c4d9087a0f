"""gRPC. This is the one place that knows of its errors.

grpcio has a blocking and an asyncio interface, each with channels of its own, so a transport keeps both kinds.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorhold._common.errors import TensorholdError
from tensorhold._common.protocol import wire
from tensorhold._drivers.blocking import run
from tensorhold._drivers.effects import Either, Offload
from tensorhold._transport import UPLOAD, Exchange, Payload, Transport
from tensorhold._transport.grpc.blocking import BlockingChannels
from tensorhold._transport.grpc.target import GrpcTarget, credentials_of

if TYPE_CHECKING:
    from tensorhold._transport.grpc.aio import AioChannels

_inherited: list[object] = []


class GrpcTransport(Transport):
    name = "grpc"

    def __init__(self, address: str, token: str | None, tls: Any, timeout: float | None) -> None:
        super().__init__(address, timeout)
        metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._target = GrpcTarget(address, credentials_of(tls), metadata, timeout)
        self._blocking = BlockingChannels(self._target)
        self._aio: AioChannels | None = None

    async def open(
        self, method: wire.Method, request: bytes, deadline: float, *, waits: float = 0, owned: bool = False
    ) -> Exchange:
        call = method, request, deadline + waits
        return await Either(partial(self._blocking.open, *call), lambda: self._for_asyncio().open(*call))

    async def upload(self, payload: Payload, deadline: float, *, owned: bool = False) -> wire.Bytes | None:
        messages, failures = payload.messages(), list[Exception]()
        first, is_last = await Offload(partial(_first_of, messages))
        if is_last:
            with await self.open(UPLOAD, first, deadline) as exchange:
                return await exchange.receive()
        requests = _reporting(first, messages, failures)
        try:
            return await Either(
                lambda: run(self._blocking.open(UPLOAD, requests, deadline).receive()),
                lambda: self._for_asyncio().upload(self._blocking, requests, deadline),
            )
        except TensorholdError as error:
            raise failures[0] if failures else error from None

    async def close(self) -> None:
        self._blocking.close()
        if self._aio:
            await Either(self._aio.drop, self._aio.close)

    def abandon(self) -> None:
        _inherited.append(self)  # closing or collecting it could wait for threads that only the parent has

    def _for_asyncio(self) -> "AioChannels":
        from tensorhold._transport.grpc.aio import AioChannels

        self._aio = self._aio or AioChannels(self._target)
        return self._aio


def _first_of(messages: wire.Stream) -> tuple[bytes, bool]:
    try:
        return next(messages), False
    except StopIteration as end:
        return end.value, True


def _reporting(first: bytes, rest: wire.Stream, failures: list[Exception]) -> Iterator[bytes]:
    """gRPC hides an error in a request iterator, so end without the commit and keep the error."""
    try:
        yield from itertools.chain((first,), wire.each(rest))
    except Exception as error:
        failures.append(error)
