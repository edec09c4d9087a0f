"""gRPC. This is the one place that knows of its errors."""

import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from tensorhold._common.errors import (
    ERROR_OF,
    DeadlineError,
    InvalidArgumentError,
    KernelError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.addresses import split_address
from tensorhold._common.protocol.grpc_options import GRPC_OPTIONS
from tensorhold._common.system.finalizers import Finalizer, step
from tensorhold._transport import DEADLINE, Exchange, NotSentError, Transport, relay

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel dials at once, whatever an old one met
    ("grpc.enable_retries", 0),
    ("SingleThreadedUnaryStream", 1),
]
# How gRPC begins the details of a call that never had a connection.
_NEVER_CONNECTED = ("failed to connect", "dns resolution failed", "errors resolving")

_FOREVER = 1e8  # seconds: gRPC overflows on much more
_RELAYED_BYTES = 4 * wire.CHUNK_BYTES  # read for each switch of threads, so that a small download takes one

_inherited: list[object] = []


def credentials_of(tls: Any) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    if tls is True:
        return grpc.ssl_channel_credentials()
    try:
        return grpc.ssl_channel_credentials(Path(os.fspath(tls)).read_bytes())
    except (OSError, TypeError) as error:
        raise InvalidArgumentError(f"tls is True, a CA file or gRPC credentials: {error}") from None


def open_channel(address: str, credentials: grpc.ChannelCredentials | None) -> grpc.Channel:
    host = split_address(address)[0]
    proxied = not (host in ("localhost", "::1") or host.startswith("127."))
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(proxied))]
    target = f"dns:///{address}"  # or a host named "unix" would be a scheme
    return grpc.secure_channel(target, credentials, options) if credentials else grpc.insecure_channel(target, options)


class _Channel:
    """A channel and its methods. It connects at its first call."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.grpc = channel = open_channel(address, credentials)
        self._finalizer = Finalizer(step(relay.poster(), channel.close))  # grpcio never closes a dropped one
        paths = {method: f"/{wire.SERVICE.full_name}/{name}" for name, method in wire.METHODS.items()}
        # On the wire an upload of one message is a unary call, which needs no thread to feed it.
        self.single: dict[str, Any] = {
            method.name: (channel.unary_stream if method.streams else channel.unary_unary)(path)
            for method, path in paths.items()
        }
        self.streamed: dict[str, Any] = {
            method.name: channel.stream_unary(path) for method, path in paths.items() if method.uploads
        }


class GrpcTransport(Transport):
    name = "grpc"

    def __init__(self, address: str, token: str | None, tls: Any, timeout: float | None) -> None:
        self._address, self._timeout, self._credentials = address, timeout, credentials_of(tls)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        # The only way to cancel a blocking call is to close its channel. So the main thread, whose calls Ctrl-C
        # cancels, has one to itself. The key says whether a channel is that one.
        self._channels: dict[bool, _Channel] = {}
        self._closed = False

    def open(
        self, method: wire.Method, requests: bytes | wire.Stream, *, owned: bool = False, waits: float = 0
    ) -> Exchange:
        deadline = DEADLINE.get() + waits if self._timeout else math.inf
        relayed = relay.on_main_thread()
        channel = self._channels.get(relayed) or self._add_channel(relayed)
        failures: list[Exception] = []
        invoke, sent = channel.single[method.name], requests
        if not isinstance(requests, bytes):
            try:
                first = next(requests)
            except StopIteration as end:
                sent = end.value
            else:
                invoke, sent = channel.streamed[method.name], _reporting(first, requests, failures)  # type: ignore[assignment]
        timeout = deadline - time.monotonic()
        call = partial(invoke, sent, timeout if timeout < _FOREVER else None, self._metadata)
        # A watch's next response may never come, so it is not read ahead.
        exchange = _GrpcExchange(self, method, _RELAYED_BYTES if relayed and method.name != "Watch" else 0)
        try:
            relay.call(partial(exchange.start, call))
        except TensorholdError:
            if failures:
                raise failures[0] from None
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

    def abandon(self) -> None:
        _inherited.append(self)  # closing or collecting it could wait for threads that only the parent has

    def _add_channel(self, relayed: bool) -> _Channel:
        channel = self._channels.setdefault(relayed, relay.call(partial(_Channel, self._address, self._credentials)))
        if self._closed:
            self.close()
        return channel

    def translate(self, method: wire.Method, error: Any) -> TensorholdError:
        status, details = error.code().name, error.details() or ""
        kind = ERROR_OF.get("UNAVAILABLE" if status == "CANCELLED" else status, TensorholdError)
        if kind is UnavailableError:
            never_connected = details.lower().startswith(_NEVER_CONNECTED)
            return (NotSentError if never_connected else kind)(f"no server answers at {self._address}: {details}")
        if kind is DeadlineError and "deadline exceeded" in details.lower():
            return kind(f"the server did not finish {method.name} within {self._timeout} s")
        if kind is TensorholdError or (kind is KernelError and method.name != "Launch"):
            return TensorholdError(f"{details} ({status})")
        return kind(details)


def _reporting(first: bytes, rest: wire.Stream, failures: list[Exception]) -> Iterator[bytes]:
    """gRPC hides an error in a request iterator, so end without the commit and keep the error."""
    try:
        yield from itertools.chain((first,), wire.each(rest))
    except Exception as error:
        failures.append(error)


class _GrpcExchange(Exchange):
    __slots__ = ("_arrived", "_finalizer", "_method", "_read_ahead", "_stream", "_transport", "fds")

    def __init__(self, transport: GrpcTransport, method: wire.Method, read_ahead: int) -> None:
        self._transport, self._method, self._read_ahead = transport, method, read_ahead
        self._arrived: deque[bytes] = deque()
        self._stream: _ResponseStream | None = None  # while more may come
        self.fds = []

    def start(self, call: Callable[[], Any]) -> None:
        try:
            answer = call()
        except grpc.RpcError as error:
            raise self._transport.translate(self._method, error) from None
        except ValueError:
            raise UnavailableError("the connection is closed") from None
        if not self._method.streams:
            self._arrived.append(answer)
            return
        self._stream = stream = _ResponseStream(answer)
        if self._read_ahead:
            self._read(stream)
        if self._stream:
            self._finalizer = Finalizer(map(relay.poster(), stream.endings))

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    def receive(self) -> bytes | None:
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
            raise self._transport.translate(self._method, error.with_traceback(None)) from None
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
