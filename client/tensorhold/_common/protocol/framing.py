"""Frames on a socket: an 8-byte header, one protobuf message, and any file descriptors."""

import array
import math
import os
import select
import socket
import struct
from collections.abc import MutableSequence, Sequence
from itertools import starmap
from time import monotonic
from typing import Any, TypeAlias

from tensorhold._common.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol import limits
from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.system.finalizers import Finalizer

# A call is MORE* LAST from the client, and MORE* then LAST or ERROR from the server. An ERROR holds a gRPC
# status name, a space and the message. DESCRIPTORS frames carry those that the next frame has no room for.
MORE, LAST, ERROR, DESCRIPTORS = range(4)

Frame: TypeAlias = tuple[int, int, Bytes, list[int]]  # its kind, method, message and descriptors

_HEADER = struct.Struct("<BBHI")  # kind, method, descriptors, length
_MOST_DESCRIPTORS = 253
_READ_BYTES = 1 << 16
_LONGEST_POLL_MS = 2**31 - 1


class FramedConnection:
    """One connection, which carries one call at a time. If it is dropped, it closes the descriptors that it holds.

    `send` and `receive` block. They are made of steps that do not, for a caller that waits in its own way.

    Putting a core to sleep and waking it costs more than a small call does. So while the other side keeps answering
    within about `spin_seconds`, a wait for data begins by polling for that long.
    """

    def __init__(self, connection: socket.socket, *, max_descriptors: int, spin_seconds: float = 100e-6) -> None:
        self.socket = connection
        # A wait raises BlockingIOError at the deadline, by `time.monotonic`, or after that many seconds of silence.
        self.deadline = self.silence = math.inf
        self.kept: list[int] = []  # the descriptors of `next_frame(keep=True)`
        self._descriptors = array.array("i")  # that came ahead of their frames
        self._finalizer = Finalizer(map(os.close, self._descriptors), map(os.close, self.kept))
        connection.setblocking(False)
        self._max_descriptors = max_descriptors
        control_bytes = socket.CMSG_SPACE(4 * min(max_descriptors, _MOST_DESCRIPTORS))
        self._read_arguments = [(_READ_BYTES, control_bytes, int(socket.MSG_CMSG_CLOEXEC))]
        self._no_signal, self._truncated = int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)
        self._spin_seconds, self._wait_began, self._prompt = spin_seconds, 0.0, False
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        self._poll = poller.poll
        self._unread = b""
        self._claimed = 0  # of the descriptors, by the DESCRIPTORS frames before the next
        self._long: memoryview | None = None  # a message that takes several reads, whose header stays in `_unread`
        self._filled = 0
        self._unsent: list[Bytes] = []
        self._control: Sequence[Any] = ()  # the descriptors that go with the next write

    # Sending

    def send(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> None:
        while len(fds) > _MOST_DESCRIPTORS:
            self.send(DESCRIPTORS, method, b"", fds[:_MOST_DESCRIPTORS])
            fds = fds[_MOST_DESCRIPTORS:]
        sent = self.start_sending(kind, method, message, fds)
        while not sent:
            self.await_room()
            sent = self.write()

    def start_sending(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> bool:
        """Returns whether all of the frame has gone. If not, `write` the rest as there is room."""
        self._unsent = [_HEADER.pack(kind, method, len(fds), len(message)), message]
        self._control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else ()
        return self.write()

    def write(self) -> bool:
        unsent = self._unsent
        try:
            count = self.socket.sendmsg(unsent, self._control, self._no_signal)
        except BlockingIOError:
            return False
        self._control = ()
        while unsent and count >= len(unsent[0]):
            count -= len(unsent.pop(0))
        if unsent:
            unsent[0] = memoryview(unsent[0])[count:]
        return not unsent

    def await_room(self) -> None:
        poller = select.poll()
        poller.register(self.socket, select.POLLOUT)
        deadline = min(self.deadline, monotonic() + self.silence)
        while not poller.poll(_milliseconds_until(deadline)):
            pass

    # Receiving

    def receive(self) -> Frame:
        """The caller must close the frame's descriptors."""
        while not (self._unread and (frame := self.next_frame())):
            self.await_data()
            self.read()
        return frame

    @property
    def within_frame(self) -> bool:
        """Whether any bytes have been read that belong to no frame returned so far."""
        return bool(self._unread or self._descriptors)

    def next_frame(self, *, keep: bool = False) -> Frame | None:
        """None until `read` has had all of it.

        With `keep`, its descriptors go into `kept` too, and the caller closes that list. So the connection still owns
        them if the caller is interrupted.
        """
        while len(unread := self._unread) >= _HEADER.size:
            kind, method, carried, length = _HEADER.unpack_from(unread)
            count, end = self._claimed + carried, _HEADER.size + length
            if kind > DESCRIPTORS or count > len(self._descriptors):
                raise InvalidArgumentError("the frame's header is malformed")
            message: Bytes
            if len(unread) >= end:
                message, self._unread = unread[_HEADER.size : end], unread[end:]
            elif self._long is not None and self._filled == length:
                message, self._unread, self._long = self._long, b"", None
            else:
                if self._long is None:
                    self._begin_long_message(length)
                return None
            if kind == DESCRIPTORS:
                self._claimed = count
                continue
            fds: list[int] = []
            if count:
                fds, self._claimed = self._descriptors[:count].tolist(), 0
                del self._descriptors[:count]
                self.kept += fds if keep else ()
            return kind, method, message, fds
        return None

    def read(self) -> None:
        """Take what has come, if anything has."""
        self._prompt = monotonic() < self._wait_began + 1.5 * self._spin_seconds
        try:
            if self._long is None:
                self._unread += (data := self._read_with_descriptors())
                count = len(data)
            else:
                self._filled += (count := self.socket.recv_into(self._long[self._filled :]))
        except BlockingIOError:
            return
        if not count:
            raise ConnectionResetError("the other side closed the connection")

    def begin_wait(self) -> float:
        """Returns the time until which to poll with `has_data`, before going to sleep."""
        self._wait_began = now = monotonic()
        if now > self.deadline:
            raise BlockingIOError("the deadline has passed")
        return now + self._spin_seconds if self._prompt else now

    def has_data(self) -> bool:
        return bool(self._poll(0))

    def await_data(self) -> None:
        """A socket's own timeout would start again at every signal. `poll` carries on with the time that is left."""
        until = self.begin_wait()
        while monotonic() < until:
            if self._poll(0):
                return
            os.sched_yield()
        deadline = min(self.deadline, until + self.silence)
        while not self._poll(_milliseconds_until(deadline)):
            pass

    def close(self) -> None:
        self.socket.close()
        close_all(self._descriptors)

    def _begin_long_message(self, length: int) -> None:
        if length > limits.MESSAGE_BYTES:
            raise InvalidArgumentError(f"a message of {length} bytes is over {limits.MESSAGE_BYTES}")
        start, self._unread = self._unread[_HEADER.size :], self._unread[: _HEADER.size]
        self._long, self._filled = memoryview(bytearray(length)), len(start)
        self._long[: len(start)] = start

    def _read_with_descriptors(self) -> bytes:
        # No call returns between the descriptors' arrival and their being listed, so no interrupt can lose them.
        ((data, control, flags, _),) = starmap(self.socket.recvmsg, self._read_arguments)
        for _, _, packed in control:
            self._descriptors.frombytes(packed)
        if flags & self._truncated or len(self._descriptors) > self._max_descriptors:
            raise OutOfMemoryError("descriptors were lost on the way: too many files are open (see ulimit -n)")
        return data


def close_all(fds: MutableSequence[int]) -> None:
    while fds:
        fd = fds[-1]
        del fds[-1]  # and not `pop`, whose result an interrupt could lose
        os.close(fd)


def _milliseconds_until(deadline: float) -> float:
    if deadline == math.inf:
        return -1
    if (left := deadline - monotonic()) <= 0:
        raise BlockingIOError("the deadline has passed")
    return min(1000 * left, _LONGEST_POLL_MS)
