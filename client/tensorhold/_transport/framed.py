"""Calls as frames on sockets. Each call takes a connection of its own, so callers never wait for one another."""

import math
import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from tensorhold._common import limits
from tensorhold._common.errors import (
    ERROR_OF,
    InvalidArgumentError,
    OutOfMemoryError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import framing
from tensorhold._common.protocol.framing import ERROR, LAST, MORE, FramedConnection
from tensorhold._common.protocol.wire import Bytes, Method
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._drivers.blocking import offload_operation
from tensorhold._drivers.effects import Operation, Readable, Writable
from tensorhold._transport import UPLOAD, Exchange, NotSentError, Payload, Transport, timed_out

ConnectionType = TypeVar("ConnectionType", bound=FramedConnection)

SPIN_SECONDS = 400e-6  # long enough for a small write to be synced to a fast disk
_IDLE_CONNECTIONS = 32


class _Socket(socket.socket):
    """Closes when it is dropped, with no warning, and with no Python that an interrupt could cut short."""

    __slots__ = ()
    __del__ = socket.SocketType.close


def is_users_alarm(error: OSError) -> bool:
    """Whether a signal handler of the user's raised it. A socket's own TimeoutError has an errno."""
    return isinstance(error, TimeoutError) and error.errno is None


class FramedTransport(Transport):
    def __init__(self, address: str, timeout: float | None, exchange_type: type["FramedExchange"]) -> None:
        super().__init__(address, timeout)
        self._exchange_type = exchange_type
        self._idle: list[FramedConnection] = []
        # Each belongs to `_idle` or to an exchange, and closes if that drops it.
        self._connections: WeakSet[FramedConnection] = WeakSet()
        self._closed = False

    async def open(
        self, method: Method, request: bytes, deadline: float, *, waits: float = 0, owned: bool = False
    ) -> Exchange:
        connection = await self.take_connection(deadline)
        exchange = self._exchange_type(self, connection, method, deadline, owned)
        try:
            await exchange.send(request, last=True)
        except BaseException:
            exchange.__exit__()
            raise
        connection.deadline += waits
        return exchange

    async def upload(self, payload: Payload, deadline: float, *, owned: bool = False) -> Bytes | None:
        connection = await self.take_connection(deadline)
        with self._exchange_type(self, connection, UPLOAD, deadline, owned) as exchange:
            await offload_operation(payload.cost, exchange.send_payload(payload), exchange.interrupt)
            return await exchange.receive()

    async def close(self) -> None:
        self._closed = True
        for connection in self._connections:
            connection.shut_down()  # a call on it fails, and closes it
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def abandon(self) -> None:
        # An inherited connection would hide the parent's death from the server.
        self._idle.clear()
        for connection in self._connections:
            connection.close()

    async def take_connection(self, deadline: float) -> FramedConnection:
        return self._take_idle() or await self._connect(deadline)

    def give_back(self, connection: FramedConnection) -> None:
        if len(self._idle) < _IDLE_CONNECTIONS and not self._closed:
            self._idle.append(connection)
        else:
            connection.close()

    def owner_descriptors(self) -> Sequence[int]:
        """What goes with the first frame of a call that makes an owned value."""
        return ()

    @abstractmethod
    async def _connect(self, deadline: float) -> FramedConnection: ...

    def _take_idle(self) -> FramedConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _new_connection(
        self, family: socket.AddressFamily, kind: Callable[..., ConnectionType], max_descriptors: int
    ) -> ConnectionType:
        try:
            connection = kind(_Socket(family), max_descriptors=max_descriptors, spin_seconds=SPIN_SECONDS)
        except OSError as error:
            raise OutOfMemoryError(f"cannot open a socket: {error.strerror}") from None
        self._connections.add(connection)
        return connection


class FramedExchange(Exchange):
    __slots__ = ("_connection", "_done", "_method", "_owned", "_reusable", "_sent", "_transport", "_whole", "fds")

    def __init__(
        self, transport: FramedTransport, connection: FramedConnection, method: Method, deadline: float, owned: bool
    ) -> None:
        self._transport, self._connection, self._method, self._owned = transport, connection, method, owned
        self._sent = self._whole = self._done = self._reusable = False
        self.fds = connection.kept
        connection.deadline = deadline

    def __exit__(self, *_: object) -> None:
        if self.fds:
            framing.close_all(self.fds)
        if self._reusable:
            self._transport.give_back(self._connection)
        else:
            self._connection.close()  # which tells the server to drop the call

    def restart_timeout(self) -> None:
        self._connection.deadline = time.monotonic() + (self._transport.timeout or math.inf)

    def send(self, request: bytes, *, last: bool = False) -> Operation[None]:
        self.queue(request, last=last)
        return self.flush()

    async def send_payload(self, payload: Payload) -> None:
        messages = payload.messages()
        try:
            while True:
                await self.send(next(messages))
        except StopIteration as end:
            last = end.value
        await self.send(last, last=True)

    def queue(self, request: bytes, *, last: bool = False) -> None:
        """To go with whatever is sent next."""
        if len(request) > limits.MESSAGE_BYTES:
            raise InvalidArgumentError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        fds = self._transport.owner_descriptors() if self._owned and not self._sent else ()
        self._whole = last and not self._sent  # the request is this one frame
        self._sent = True
        self._connection.queue(LAST if last else MORE, self._method.number, request, fds)

    async def flush(self) -> None:
        connection = self._connection
        try:
            while not connection.write():
                if connection.has_data():  # the server speaks during a request only to refuse it
                    raise ConnectionAbortedError
                await Writable(connection)
        except OSError as error:
            if type(failure := self._translate(error)) is UnavailableError:
                failure = await self._why_closed()
            raise failure from None

    async def receive(self) -> Bytes | None:
        if self._done:
            return None
        connection = self._connection
        try:
            while not (frame := connection.next_frame(keep=True)):
                await Readable(connection)
                connection.read()
        except OSError as error:
            raise self._translate(error) from None
        kind, flag, response, _ = frame
        if kind == ERROR:
            status, _, message = bytes(response).decode().partition(" ")
            if flag == framing.NOT_RUN:
                raise NotSentError(message)
            self._reusable = self._whole  # the server closes a connection that has requests left unread
            raise (framing.FLAGGED_ERRORS.get(flag) or ERROR_OF.get(status, TensorholdError))(message)
        self._done = self._reusable = kind == LAST
        self._whole = False  # nor does it keep one on which an error comes after other responses
        return response

    def interrupt(self) -> None:
        self._whole = self._reusable = False
        self._connection.shut_down()

    def _translate(self, error: OSError) -> Exception:
        if isinstance(error, BlockingIOError):
            return timed_out(self._method, self._transport.timeout)
        if is_users_alarm(error):
            return error
        return UnavailableError(f"the server at {self._transport.address} went away")

    async def _why_closed(self) -> NotSentError:
        """A server that refuses a transfer says why, then hangs up. Any refusal but UNAVAILABLE is raised."""
        self._whole = False
        try:
            while await self.receive() is not None:
                pass
        except UnavailableError as error:
            return NotSentError(str(error))
        return NotSentError(f"the server at {self._transport.address} went away")
