"""One call on a framed connection, whether to the local socket or to the data port."""

import logging
import os
import select
from collections.abc import Callable
from functools import partial

from tensorhold._common.errors import InvalidArgumentError, UnavailableError
from tensorhold._common.protocol import framing, wire
from tensorhold._common.protocol.framing import LAST, MORE, Frame, FramedConnection
from tensorhold_server.auth.token import Token
from tensorhold_server.process.peers import Peer
from tensorhold_server.service import Call, Serve, ServerState

log = logging.getLogger(__name__)

_METHODS = {method.number: method for method in wire.METHODS.values()}
_ALWAYS_REPORTED = select.POLLHUP | select.POLLERR | select.POLLNVAL
_CLOSING = "the connection is closing"


class FramedCall(Call):
    __slots__ = ("_alarm", "_connection", "_first", "_received", "_untimed", "blocked", "finished", "replied_early")

    hang_up_event: int  # what `poll` reports once the client has gone

    def __init__(
        self, connection: FramedConnection, token: Token | None, kind: int, first: wire.Bytes, fds: list[int]
    ) -> None:
        super().__init__(token)
        self.finished = kind == LAST  # the client has sent all that it will
        # Whether it waited for the disk or for a commit, which would hold up the shared event loop.
        self.blocked = False
        self.replied_early = False  # if so, the client may still be sending a staging ring's signals
        self._connection, self._received = connection, fds
        self._first: wire.Bytes | None = first
        self._alarm: int | None = None
        self._untimed = False  # the client is filling a loan, so the lease does not limit its silence

    def receive(self) -> wire.Bytes | None:
        if self._first is not None or self.finished:
            first, self._first = self._first, None
            return first
        kind, message = self._frame()
        self.finished = kind == LAST
        return message

    def await_signal(self) -> None:
        if self._frame() != (MORE, b""):
            raise InvalidArgumentError("a staging ring's signal is an empty MORE frame")

    def _frame(self) -> tuple[int, wire.Bytes]:
        try:
            kind, _, message, fds = next_frame(self._connection) if self._untimed else self._connection.receive()
        except OSError as error:
            raise self._lost(error) from None
        framing.close_all(fds)
        return kind, message

    def send(self, kind: int, message: bytes) -> None:
        try:
            self._connection.send(kind, 0, message, self.fds)
        except OSError as error:
            # Half a frame may have been sent, so the connection cannot be used again.
            self._connection.shut_down()
            raise self._lost(error) from None
        finally:
            if self.fds:
                framing.close_all(self.fds)

    def reply_early(self, response: bytes, *, untimed: bool = False) -> None:
        self.send(MORE, response)
        self._untimed, self.replied_early = untimed, True

    def waker(self) -> Callable[[], None]:
        if self._alarm is None:
            self._alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        return partial(os.eventfd_write, self._alarm, 1)

    def sleep(self, timeout: float | None) -> None:
        assert self._alarm is not None
        poller = select.poll()
        poller.register(self._connection.socket, self.hang_up_event)
        poller.register(self._alarm, select.POLLIN)
        for fd, _ in poller.poll(None if timeout is None else timeout * 1000):
            if fd != self._alarm:
                raise UnavailableError(_CLOSING)
            os.eventfd_read(fd)

    def check(self) -> None:
        if self._connection.events() & (self.hang_up_event | _ALWAYS_REPORTED):
            raise UnavailableError(_CLOSING)

    def _lost(self, error: OSError) -> UnavailableError:
        self._connection.discard()  # it may still refer to buffers that the call is about to free
        if not isinstance(error, BlockingIOError):
            return UnavailableError(f"the client went away: {error}")
        log.warning("dropped a stalled transfer", extra={"door": self.transport})
        return UnavailableError("the transfer made no progress for the server's --lease, and was dropped")

    def respond(self, store: ServerState, serve: Serve, number: int) -> wire.Stream:
        """The responses of the method with that number."""
        if number not in _METHODS:
            raise InvalidArgumentError(f"this server has no method number {number}")
        return serve(store, _METHODS[number], self)

    def will_block(self) -> None:
        self.blocked = True

    def peer(self) -> Peer:
        return Peer.of(self._connection.socket)

    def pidfd(self) -> int | None:
        return self._received[0] if self._received else None

    def close(self) -> None:
        framing.close_all(self._received)
        framing.close_all(self.fds)
        if self._alarm is not None:
            os.close(self._alarm)


def next_frame(connection: FramedConnection) -> Frame:
    """The next frame. The client may stay silent before it for any time, but may not stall within it."""
    while True:
        try:
            return connection.receive()
        except BlockingIOError:
            if connection.within_frame:
                raise
