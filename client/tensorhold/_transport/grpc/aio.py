"""grpcio's asyncio calls, which wait without a thread."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from tensorhold._common.errors import UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._drivers.aio import detach
from tensorhold._drivers.effects import Detached, Either
from tensorhold._transport import UPLOAD, Exchange, NotSentError
from tensorhold._transport.grpc.blocking import BlockingChannels
from tensorhold._transport.grpc.target import INFO, GrpcTarget, open_channel, stubs_of


class AioChannels:
    """One for each event loop, since a channel belongs to the loop that made it."""

    def __init__(self, target: GrpcTarget) -> None:
        self._target = target
        self._channels: dict[asyncio.AbstractEventLoop, tuple[Any, dict[str, Any]]] = {}  # each with its stubs
        self._exchanges: WeakSet[_AioExchange] = WeakSet()
        self._closed = False

    async def open(self, method: wire.Method, request: bytes, deadline: float) -> Exchange:
        channel, stubs = self._channels.get(asyncio.get_running_loop()) or self._add()
        if not method.repeatable and channel.get_state() != grpc.ChannelConnectivity.READY:
            with self._start(stubs[INFO.name], b"", method._replace(streams=False), deadline) as greeting:
                await greeting.read(sent=False)
        return self._start(stubs[method.name], request, method, deadline)

    async def upload(self, channels: BlockingChannels, requests: Iterator[bytes], deadline: float) -> bytes:
        """On a blocking channel, whose own thread gets each request. In grpc.aio, the loop would have to, and a write
        that fails can hide the status with which the server refused the upload.
        """
        channel, loop = channels.shared(), asyncio.get_running_loop()
        ended, call = asyncio.Event(), None

        def report(_: object) -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(ended.set)

        try:
            await detach(Detached(partial(channel.connect, UPLOAD, deadline)))
            call = channel.streaming_upload.future(requests, **self._target.options(deadline))
            call.add_done_callback(report)
            await ended.wait()
            return bytes(call.result())
        except grpc.RpcError as error:
            raise self._target.translate(error, UPLOAD, deadline) from None
        except ValueError:
            raise NotSentError("the connection is closed") from None
        finally:
            if call is not None:
                call.cancel()

    async def close(self) -> None:
        own = self._channels.get(asyncio.get_running_loop())
        self.drop()
        if own:
            await own[0].close()

    def drop(self) -> None:
        """From any thread. A channel closes when its last call has ended."""
        self._closed = True
        self._channels.clear()
        for exchange in self._exchanges:
            exchange.interrupt()

    def _add(self) -> tuple[Any, dict[str, Any]]:
        if self._closed:
            raise NotSentError("the connection is closed")
        channel = open_channel(self._target.address, self._target.credentials, grpc.aio)
        self._channels = {loop: each for loop, each in self._channels.items() if not loop.is_closed()}
        return self._channels.setdefault(asyncio.get_running_loop(), (channel, stubs_of(channel)))

    def _start(self, stub: Any, request: bytes, method: wire.Method, deadline: float) -> "_AioExchange":
        exchange = _AioExchange(self._target, stub(request, **self._target.options(deadline)), method, deadline)
        self._exchanges.add(exchange)
        return exchange


class _AioExchange(Exchange):
    def __init__(self, target: GrpcTarget, call: Any, method: wire.Method, deadline: float) -> None:
        self._target, self._call, self._method, self._deadline = target, call, method, deadline
        self._loop = asyncio.get_running_loop()
        self._done = self._interrupted = False
        self.fds = []

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    async def receive(self) -> bytes | None:
        return None if self._done else await Either(self._read_from_another_thread, self.read)

    def interrupt(self) -> None:
        if not (self._done or self._interrupted):
            self._interrupted = True
            with suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(self._call.cancel)

    async def read(self, *, sent: bool = True) -> bytes | None:
        try:
            response = await (self._call.read() if self._method.streams else self._call)
        except grpc.RpcError as error:
            self._done = True
            raise self._target.translate(error, self._method, self._deadline, sent=sent) from None
        except asyncio.CancelledError:  # which grpcio also raises in a task whose call alone was cancelled
            if not self._interrupted or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise UnavailableError("the connection is closed") from None
        self._done = response is grpc.aio.EOF or not self._method.streams
        return None if response is grpc.aio.EOF else response

    def _read_from_another_thread(self) -> bytes | None:
        """For offloaded work, which copies each chunk as it comes."""
        return asyncio.run_coroutine_threadsafe(self.read(), self._loop).result()
