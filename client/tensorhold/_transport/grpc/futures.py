"""grpcio's calls that do not block. One thread of its own serves all of them, and sets a latch for each answer.

grpc.aio would do as well, but once a process has used it, gRPC crashes in any child that the process forks.
"""

from collections.abc import Iterator
from typing import Any

import grpc
from grpc._channel import _event_handler
from grpc._cython import cygrpc

from tensorhold._common.protocol import wire
from tensorhold._drivers.effects import Latch, LatchSet
from tensorhold._transport import Exchange, NotSentError
from tensorhold._transport.grpc.channel import INFO, Channel, GrpcTarget


async def start(channel: Channel, method: wire.Method, requests: bytes | Iterator[bytes], deadline: float) -> Exchange:
    target = channel.target
    try:
        if not method.repeatable and not channel.is_connected():
            greeting = channel.stubs[INFO.name].future(b"", **target.options(deadline))
            with _FutureExchange(target, greeting, method._replace(streams=False), deadline, sent=False) as exchange:
                await exchange.receive()
        stub = channel.stub_for(method, requests)
        call = (stub if method.streams else stub.future)(requests, **target.options(deadline))
    except ValueError:
        raise NotSentError("the connection is closed") from None
    return _FutureExchange(target, call, method, deadline)


class _FutureExchange(Exchange):
    def __init__(
        self, target: GrpcTarget, call: Any, method: wire.Method, deadline: float, *, sent: bool = True
    ) -> None:
        self._target, self._call, self._method, self._deadline, self._sent = target, call, method, deadline, sent
        self._ended, self._answered = Latch(), False
        self.fds = []
        if not call.add_callback(self._ended.set):
            self._ended.set()

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    async def receive(self) -> bytes | None:
        if self._method.streams and (response := await _next_response(self._call)) is not None:
            return response
        await LatchSet(self._ended)
        if self._call.code() != grpc.StatusCode.OK:
            raise self._target.translate(self._call, self._method, self._deadline, sent=self._sent)
        answered, self._answered = self._answered, True
        return None if self._method.streams or answered else bytes(self._call.result())

    def interrupt(self) -> None:
        self._call.cancel()


async def _next_response(call: Any) -> bytes | None:
    """What `next(call)` does, but for its blocking wait. grpcio has no public way to ask for a response and go on."""
    state, arrived = call._state, Latch()
    handle_event = _event_handler(state, None)

    def handle(event: Any) -> Any:
        is_last = handle_event(event)
        arrived.set()
        return is_last

    with state.condition:
        if state.code is not None:
            return None
        state.due.add(cygrpc.OperationType.receive_message)
        if not call._call.operate((cygrpc.ReceiveMessageOperation(0),), handle):
            state.due.remove(cygrpc.OperationType.receive_message)
            return None
    await LatchSet(arrived)
    response: bytes | None = state.response
    state.response = None
    return response
