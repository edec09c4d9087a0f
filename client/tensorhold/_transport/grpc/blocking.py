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
from tensorhold._common.system.finalizers import Finalizer, step
from tensorhold._transport import UPLOAD, Exchange
from tensorhold._transport.grpc.target import INFO, GrpcTarget, open_channel, path_of, stubs_of

_RELAYED_BYTES = 4 * wire.CHUNK_BYTES  # read for each switch of threads, so that a small download takes one
_READY = grpc.ChannelConnectivity.READY.value[0]


class BlockingChannel:
    def __init__(self, target: GrpcTarget) -> None:
        self.target = target
        self.grpc = channel = open_channel(target.address, target.credentials)
        self._finalizer = Finalizer(step(relay.poster(), channel.close))  # grpcio never closes a dropped one
        self.stubs, self.streaming_upload = stubs_of(channel), channel.stream_unary(path_of(UPLOAD))

    def connect(self, method: wire.Method, deadline: float) -> None:
        """Before a write. grpcio's public way to learn a channel's state would keep a thread polling it."""
        if self.grpc._channel.check_connectivity_state(False) != _READY:
            try:
                self.stubs[INFO.name](b"", **self.target.options(deadline))
            except grpc.RpcError as error:
                raise self.target.translate(error, method, deadline, sent=False) from None


class BlockingChannels:
    """The only way to cancel a blocking call is to close its channel. So the main thread, whose calls Ctrl-C cancels,
    has one to itself, and all other threads share a second.
    """

    def __init__(self, target: GrpcTarget) -> None:
        self._target = target
        self._channels: dict[bool, BlockingChannel] = {}  # by whether it is the main thread's
        self._closed = False

    def open(self, method: wire.Method, requests: bytes | Iterator[bytes], deadline: float) -> Exchange:
        relayed = relay.on_main_thread()
        channel = self._channels.get(relayed) or self._add(relayed)
        # A watch's next response may never come, so it is not read ahead.
        read_ahead = _RELAYED_BYTES if relayed and method.name != "Watch" else 0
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

    def shared(self) -> BlockingChannel:
        return self._channels.get(False) or self._add(False)

    def close(self) -> None:
        self._closed = True
        while self._channels:
            relay.call(self._channels.popitem()[1].grpc.close)

    def _add(self, relayed: bool) -> BlockingChannel:
        channel = self._channels.setdefault(relayed, relay.call(partial(BlockingChannel, self._target)))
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

    def start(self, channel: BlockingChannel, requests: bytes | Iterator[bytes]) -> None:
        method = self._method
        stub = channel.stubs[method.name] if isinstance(requests, bytes) else channel.streaming_upload
        try:
            if not method.repeatable:
                channel.connect(method, self._deadline)
            answer = stub(requests, **self._target.options(self._deadline))
        except grpc.RpcError as error:
            raise self._target.translate(error, method, self._deadline) from None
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
