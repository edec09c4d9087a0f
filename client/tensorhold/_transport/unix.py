"""The local socket. Each call borrows a line of its own, so threads never wait for one another."""

import math
import os
import socket
import time
from contextlib import suppress
from functools import cache

from tensorhold._common.errors import (
    ERROR_OF,
    AuthError,
    DeadlineError,
    InvalidArgumentError,
    OutOfMemoryError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import framing, limits
from tensorhold._common.protocol.framing import ERROR, LAST, MORE, FramedConnection
from tensorhold._common.protocol.wire import Bytes, Method, Stream, each
from tensorhold._common.system import libc
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._transport import DEADLINE, Exchange, NotSentError, Transport

_IDLE_LINES = 8
_MOST_DESCRIPTORS = 1 << 16


@cache
def _pidfds() -> list[int]:
    """This process's, which stays open, or none."""
    try:
        return [libc.own_pidfd()]
    except OSError:  # before Linux 5.3, or under a strict seccomp filter
        return []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pidfds.cache_clear)


class _Socket(socket.socket):
    """Closes when it is dropped, with no warning, and with no Python that an interrupt could cut short."""

    __slots__ = ()
    __del__ = socket.SocketType.close


class LocalTransport(Transport):
    name = "local"

    def __init__(self, path: str, timeout: float | None) -> None:
        self.path, self.timeout = path, timeout
        self._idle: list[FramedConnection] = []
        self._lines: WeakSet[FramedConnection] = (
            WeakSet()
        )  # each belongs to `_idle` or to an exchange, and closes if that drops it
        self._closed = False
        self._socket_file: tuple[int, int] | None = None  # its inode and time, which a restarted server changes

    @property
    def binds_owner(self) -> bool:
        return bool(_pidfds())

    def open(self, method: Method, requests: bytes | Stream, *, owned: bool = False, waits: float = 0) -> Exchange:
        exchange = LocalExchange(self, method, owned, waits)
        try:
            if not isinstance(requests, bytes):
                try:
                    while True:
                        exchange.send(MORE, next(requests))
                except StopIteration as end:
                    requests = end.value
            exchange.send(LAST, requests)
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    def begin(self, method: Method, requests: Stream, *, owned: bool = False) -> "LocalExchange":
        """As `open`, but leave the upload for the caller to finish."""
        exchange = LocalExchange(self, method, owned, 0)
        try:
            for request in each(requests):
                exchange.send(MORE, request)
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    def close(self) -> None:
        self._closed = True
        for line in self._lines:
            with suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)  # a call on it fails, and closes it
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def abandon(self) -> None:
        # An inherited line would hide the parent's death from the server.
        self._idle.clear()
        for line in self._lines:
            line.close()

    def borrow(self) -> FramedConnection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def give_back(self, line: FramedConnection) -> None:
        if len(self._idle) < _IDLE_LINES and not self._closed:
            self._idle.append(line)
        else:
            line.close()

    def _connect(self) -> FramedConnection:
        try:
            line = FramedConnection(_Socket(socket.AF_UNIX), max_descriptors=_MOST_DESCRIPTORS)
        except OSError as error:
            raise OutOfMemoryError(f"cannot open a socket: {error.strerror}") from None
        self._lines.add(line)
        try:
            line.socket.setblocking(False)  # a server with a full backlog is tried again, as one that is away is
            line.socket.connect(self.path)
            line.socket.setblocking(True)
            found = os.stat(self.path)
        except OSError as error:
            line.close()
            if isinstance(error, PermissionError):
                raise AuthError(f"this user may not open {self.path}: see the server's --socket-mode") from None
            raise NotSentError(f"no server answers at {self.path}: {error.strerror or error}") from None
        socket_file = found.st_ino, found.st_mtime_ns
        self._socket_file = self._socket_file or socket_file
        if socket_file != self._socket_file:  # dial again, to learn the new server's instance and devices
            line.close()
            raise NotSentError(f"the server at {self.path} has restarted")
        return line


class LocalExchange(Exchange):
    __slots__ = ("_done", "_line", "_method", "_owned", "_reusable", "_sent", "_transport", "_whole", "fds")

    def __init__(self, transport: LocalTransport, method: Method, owned: bool, waits: float) -> None:
        self._transport, self._method, self._line = transport, method, transport.borrow()
        self._owned = owned
        self._sent = self._whole = False
        self._done = self._reusable = False
        self.fds = self._line.kept
        if transport.timeout:
            self._line.deadline = DEADLINE.get() + waits

    def __exit__(self, *_: object) -> None:
        if self.fds:
            framing.close_all(self.fds)
        if self._reusable:
            self._transport.give_back(self._line)
        else:
            self._line.close()  # which tells the server to drop the call

    def restart_timeout(self) -> None:
        """After time that was the user's to spend, as in the block of an edit."""
        self._line.deadline = time.monotonic() + (self._transport.timeout or math.inf)

    def send(self, kind: int, request: bytes) -> None:
        if len(request) > limits.MESSAGE_BYTES:
            raise InvalidArgumentError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        fds = _pidfds() if self._owned and not self._sent else ()
        self._whole = kind == LAST and not self._sent  # the request is this one frame
        self._sent = True
        try:
            self._line.send(kind, self._method.number, request, fds)
        except BlockingIOError:
            raise self._timed_out() from None
        except TimeoutError:  # from the user's own alarm
            raise
        except OSError:
            raise self._why_closed() from None

    def signal(self) -> None:
        self.send(MORE, b"")

    def receive(self) -> Bytes | None:
        if self._done:
            return None
        try:
            kind, _, response, fds = self._line.receive(keep=True)
        except BlockingIOError:
            raise self._timed_out() from None
        except TimeoutError:  # from the user's own alarm
            raise
        except OSError:
            raise UnavailableError(f"the server at {self._transport.path} went away") from None
        if kind == ERROR:
            self._reusable = self._whole  # the server closes a line that has requests left unread
            status, _, message = bytes(response).decode().partition(" ")
            raise ERROR_OF.get(status, TensorholdError)(message)
        self._done = self._reusable = kind == LAST
        if fds:  # of a window, perhaps, and then the server closes the line on an error
            self._whole = False
        return response

    def interrupt(self) -> None:
        with suppress(OSError):
            self._line.socket.shutdown(socket.SHUT_RDWR)

    def _why_closed(self) -> NotSentError:
        """A server that refuses a transfer says why, then hangs up. Any refusal but UNAVAILABLE is raised."""
        try:
            while self.receive() is not None:
                pass
        except UnavailableError as error:
            return NotSentError(str(error))
        return NotSentError(f"the server at {self._transport.path} went away")

    def _timed_out(self) -> DeadlineError:
        return DeadlineError(f"the server did not finish {self._method.name} within {self._transport.timeout} s")
