"""grpcio's blocking calls, kept safe from Ctrl-C by the relay thread."""

import os
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import grpc

from tensorhold._common.errors import TensorholdError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.system import relay
from tensorhold._common.system.finalizers import Finalizer
from tensorhold._transport import Exchange
from tensorhold._transport.grpc.channel import INFO, Channel, GrpcTarget

_RELAYED_BYTES = 4 * wire.CHUNK_BYTES  # read for each switch of threads, so that a small download takes one
_READS_ON_THE_CALLERS_THREAD = ("SingleThreadedUnaryStream", 1)


class BlockingChannels:
    """The only way to cancel a blocking call is to close its channel. So the main thread, whose calls Ctrl-C cancels,
    has one to itself, and all other threads share a second.
    """

    def __init__(self, target: GrpcTarget) -> None:
        self._target = target
        self._channels: dict[bool, Channel] = {}  # by whether it is the main thread's
        self._closed = False

    def open(self, method: wire.Method, requests: bytes | Iterator[bytes], deadline: float) -> Exchange:
        relayed = relay.on_main_thread()
        channel = self._channels.get(relayed) or self._add(relayed)
        # The next response of a call that stays open may never come, so it is not read ahead.
        read_ahead = _RELAYED_BYTES if relayed and method.name not in ("Watch", "OpenRelease", "OpenSnapshot") else 0
        exchange = _BlockingExchange(self._target, method, deadline, read_ahead)
        try:
            relay.call(partial(exchange.start, channel, requests))
        except TensorholdError:
            raise
        except BaseException:
            if relayed:
                self._channels.pop(relayed, None)
                relay.call(channel.grpc.close)
            raise
        return exchange

    def close(self) -> None:
        self._closed = True
        while self._channels:
            relay.call(self._channels.popitem()[1].grpc.close)

    def _add(self, relayed: bool) -> Channel:
        channel = self._channels.setdefault(
            relayed, relay.call(partial(Channel, self._target, _READS_ON_THE_CALLERS_THREAD))
        )
        if self._closed:
            self.close()
        return channel


class _BlockingExchange(Exchange):
    __slots__ = ("_arrived", "_deadline", "_finalizer", "_method", "_read_ahead", "_stream", "_target", "fds")

    def __init__(self, target: GrpcTarget, method: wire.Method, deadline: float, read_ahead: int) -> None:
        self._target, self._method, self._deadline, self._read_ahead = target, method, deadline, read_ahead
        self._arrived: deque[bytes] = deque()
        self._stream: _ResponseStream | None = None  # while more may come
        self.fds = []

    def start(self, channel: Channel, requests: bytes | Iterator[bytes]) -> None:
        method, target, sent = self._method, self._target, False
        try:
            if not method.repeatable and not channel.is_connected():
                channel.stubs[INFO.name](b"", **target.options(self._deadline))
            sent = True
            answer = channel.stub_for(method, requests)(requests, **target.options(self._deadline))
        except grpc.RpcError as error:
            raise target.translate(error, method, self._deadline, sent=sent) from None
        except ValueError:
            raise UnavailableError("the connection is closed") from None
        if not method.streams:
            self._arrived.append(answer)
            return
        self._stream = stream = _ResponseStream(answer)
        if self._read_ahead:
            self._read(stream)
        if self._stream:
            self._finalizer = Finalizer(map(relay.poster(), stream.endings))

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    async def receive(self) -> bytes | None:
        """It may block, since only the blocking driver makes such an exchange."""
        if not self._arrived and (stream := self._stream):
            relay.call(partial(self._read, stream))
        return self._arrived.popleft() if self._arrived else None

    def interrupt(self) -> None:
        if (stream := self._stream) and stream.endings:
            relay.call(stream.end)

    def _read(self, stream: "_ResponseStream") -> None:
        room = self._read_ahead
        try:
            while (response := stream.next()) is not None:
                self._arrived.append(response)
                if (room := room - len(response)) <= 0:
                    return
            self._stream = None
        except grpc.RpcError as error:
            raise self._target.translate(error.with_traceback(None), self._method, self._deadline) from None
        except ValueError:
            raise UnavailableError("the connection is closed") from None


class _ResponseStream:
    """grpcio's iterator of responses, with a way to free it."""

    __slots__ = ("_call", "_pid", "_reading", "endings")

    def __init__(self, call: Any) -> None:
        self._call, self._pid, self._reading = call, os.getpid(), threading.Lock()
        self.endings = [self.end]  # empty once it has ended

    def next(self) -> bytes | None:
        if os.getpid() != self._pid:
            raise UnavailableError("the call belongs to the parent process")
        response: bytes | None = None
        try:
            with self._reading:
                response = next(self._call, None)
            return response
        finally:
            if response is None:
                self.end()

    def end(self) -> None:
        """From any thread.

        grpcio frees a call only when its last event is taken, and has no public way to take those of a cancelled one.
        Each would keep its memory, and its connection even after the channel is closed.
        """
        if os.getpid() == self._pid:
            self._call.cancel()
            with self._reading:
                while self._call._state.due:
                    self._call._consume_next_event()
            self.endings.clear()
