"""The local socket. Each call borrows a line of its own, so threads never wait for one another."""

import os
import socket
import weakref
from contextlib import suppress
from functools import cache

from tensorhold._shared import framing, libc, limits
from tensorhold._shared.errors import (
    ERROR_OF,
    AuthError,
    DeadlineError,
    InvalidArgumentError,
    OutOfMemoryError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._shared.framing import ERROR, LAST, MORE, Line
from tensorhold._shared.wire import Bytes, Method, Stream, each
from tensorhold._transports import Exchange, NotSentError, Transport

_IDLE_LINES = 8
_MOST_DESCRIPTORS = 1 << 16


@cache
def _has_pidfds() -> bool:
    try:
        os.close(libc.own_pidfd())
    except OSError:  # before Linux 5.3, or under a strict seccomp filter
        return False
    return True


def _close_all(lines: set[Line]) -> None:
    while lines:
        lines.pop().close()


class LocalTransport(Transport):
    name = "local"

    def __init__(self, path: str, timeout: float | None) -> None:
        self.path, self.timeout = path, timeout
        self.binds_owner = _has_pidfds()
        self._idle: list[Line] = []
        self._lines: set[Line] = set()
        self._closed = False
        weakref.finalize(self, _close_all, self._lines).atexit = False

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
        for line in list(self._lines):
            with suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)  # a call on it fails, and closes it
        with suppress(IndexError):
            while True:
                self.discard(self._idle.pop())

    def abandon(self) -> None:
        # An inherited line would hide the parent's death from the server.
        self._idle.clear()
        _close_all(self._lines)

    def borrow(self) -> Line:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def give_back(self, line: Line) -> None:
        if len(self._idle) < _IDLE_LINES and not self._closed:
            self._idle.append(line)
        else:
            self.discard(line)

    def discard(self, line: Line) -> None:
        self._lines.discard(line)
        line.close()

    def _connect(self) -> Line:
        try:
            line = Line(socket.socket(socket.AF_UNIX), max_descriptors=_MOST_DESCRIPTORS)
        except OSError as error:
            raise OutOfMemoryError(f"cannot open a socket: {error.strerror}") from None
        self._lines.add(line)
        try:
            framing.limit_silence(line.socket, self.timeout)
            line.socket.connect(self.path)
        except OSError as error:
            self.discard(line)
            if isinstance(error, PermissionError):
                raise AuthError(f"this user may not open {self.path}: see the server's --socket-mode") from None
            raise NotSentError(f"no server answers at {self.path}: {error.strerror or error}") from None
        return line


class LocalExchange(Exchange):
    __slots__ = ("_done", "_line", "_method", "_owned", "_reusable", "_sent", "_transport", "_waits", "_whole", "fds")

    def __init__(self, transport: LocalTransport, method: Method, owned: bool, waits: float) -> None:
        self._transport, self._method, self._line = transport, method, transport.borrow()
        self._owned = owned and transport.binds_owner
        self._sent = self._whole = False
        self._done = self._reusable = False
        self._waits = waits
        self.fds = []
        if waits and transport.timeout:
            framing.limit_silence(self._line.socket, transport.timeout + waits)

    def __exit__(self, *_: object) -> None:
        if self.fds:
            framing.close_all(self.fds)
        if self._reusable:
            if self._waits:
                framing.limit_silence(self._line.socket, self._transport.timeout)
            self._transport.give_back(self._line)
        else:
            self._transport.discard(self._line)

    def send(self, kind: int, request: bytes) -> None:
        if len(request) > limits.MESSAGE_BYTES:
            raise InvalidArgumentError(f"a request of {len(request)} bytes is over {limits.MESSAGE_BYTES}")
        fds = [libc.own_pidfd()] if self._owned and not self._sent else []
        self._whole = kind == LAST and not self._sent  # the request is this one frame
        self._sent = True
        try:
            self._line.send(kind, self._method.number, request, fds)
        except BlockingIOError:
            raise self._timed_out() from None
        except OSError:
            raise self._why_closed() from None
        finally:
            if fds:
                framing.close_all(fds)

    def signal(self) -> None:
        self.send(MORE, b"")

    def receive(self) -> Bytes | None:
        if self._done:
            return None
        try:
            kind, _, response, fds = self._line.receive()
        except BlockingIOError:
            raise self._timed_out() from None
        except OSError:
            raise UnavailableError(f"the server at {self._transport.path} went away") from None
        self.fds += fds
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
        return DeadlineError(f"the server did not answer {self._method.name} within {self._transport.timeout} s")
