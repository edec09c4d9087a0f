"""gRPC. This is the one place that knows of its errors.

grpcio's blocking calls are its fastest, since they need no other thread. Its futures are for callers that cannot block.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorhold._common.errors import TensorholdError
from tensorhold._common.protocol import wire
from tensorhold._common.system import relay
from tensorhold._drivers.effects import CanBlock, Offload
from tensorhold._transport import UPLOAD, Exchange, NotSentError, Payload, Transport
from tensorhold._transport.grpc import futures
from tensorhold._transport.grpc.blocking import BlockingChannels
from tensorhold._transport.grpc.channel import Channel, GrpcTarget, credentials_of

_inherited: list[object] = []


class GrpcTransport(Transport):
    name = "grpc"

    def __init__(self, address: str, token: str | None, tls: Any, timeout: float | None) -> None:
        super().__init__(address, timeout)
        metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._target = GrpcTarget(address, credentials_of(tls), metadata, timeout)
        self._blocking = BlockingChannels(self._target)
        self._for_futures: Channel | None = None
        self._closed = False

    async def open(
        self, method: wire.Method, request: bytes, deadline: float, *, waits: float = 0, owned: bool = False
    ) -> Exchange:
        return await self._start(method, request, deadline + waits)

    async def upload(self, payload: Payload, deadline: float, *, owned: bool = False) -> wire.Bytes | None:
        messages, failures = payload.messages(), list[Exception]()
        first, is_last = await Offload(partial(_first_of, messages))
        try:
            with await self._start(
                UPLOAD, first if is_last else _reporting(first, messages, failures), deadline
            ) as call:
                return await call.receive()
        except TensorholdError as error:
            raise failures[0] if failures else error from None

    async def close(self) -> None:
        self._closed = True
        await Offload(self._close_channels)  # grpcio waits for their calls to end

    def abandon(self) -> None:
        _inherited.append(self)  # closing or collecting it could wait for threads that only the parent has

    async def _start(self, method: wire.Method, requests: bytes | Iterator[bytes], deadline: float) -> Exchange:
        if await CanBlock():
            return self._blocking.open(method, requests, deadline)
        if self._closed:
            raise NotSentError("the connection is closed")
        self._for_futures = self._for_futures or Channel(self._target)
        return await futures.start(self._for_futures, method, requests, deadline)

    def _close_channels(self) -> None:
        self._blocking.close()
        if self._for_futures:
            relay.call(self._for_futures.grpc.close)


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
