"""The local socket's frames: an 8-byte header, one protobuf message, and any file descriptors."""

import array
import math
import os
import select
import socket
import struct
from collections.abc import MutableSequence, Sequence
from itertools import starmap
from time import monotonic
from typing import Any

from tensorhold._common.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol import limits
from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.system.finalizers import Finalizer

# A call is MORE* LAST from the client, and MORE* then LAST or ERROR from the server. An ERROR holds a gRPC
# status name, a space and the message. DESCRIPTORS frames carry those that the next frame has no room for.
MORE, LAST, ERROR, DESCRIPTORS = range(4)

_HEADER = struct.Struct("<BBHI")  # kind, method, descriptors, length
_MOST_DESCRIPTORS = 253
_READ_BYTES = 1 << 16
# Putting a core to sleep and waking it costs more than a small call does. So while the other side keeps
# answering this promptly, poll for that long first.
_SPIN_SECONDS = 100e-6
_LONGEST_POLL_MS = 2**31 - 1


class FramedConnection:
    """One connection, which carries one call at a time. If it is dropped, it closes the descriptors that it holds."""

    def __init__(self, connection: socket.socket, *, max_descriptors: int) -> None:
        self.socket = connection
        self.deadline = math.inf  # by `time.monotonic`. After it, `send` and `receive` raise BlockingIOError
        self.kept: list[int] = []  # the descriptors of `receive(keep=True)`
        self._descriptors = array.array("i")  # that came ahead of their frames
        self._finalizer = Finalizer(map(os.close, self._descriptors), map(os.close, self.kept))
        connection.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._max_descriptors = max_descriptors
        control_bytes = socket.CMSG_SPACE(4 * min(max_descriptors, _MOST_DESCRIPTORS))
        self._read_arguments = [(_READ_BYTES, control_bytes, int(socket.MSG_CMSG_CLOEXEC))]
        self._flags = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)
        self._prompt = False  # the last wait was short
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        self._poll = poller.poll
        self._unread = b""

    def send(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> None:
        while len(fds) > _MOST_DESCRIPTORS:
            self.send(DESCRIPTORS, method, b"", fds[:_MOST_DESCRIPTORS])
            fds = fds[_MOST_DESCRIPTORS:]
        header = _HEADER.pack(kind, method, len(fds), len(message))
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else ()
        sent = self._send_some((header, message), control)
        while sent < len(header) + len(message):
            sent += self._send_some((header[sent:], memoryview(message)[max(sent - len(header), 0) :]), ())

    def receive(self, *, keep: bool = False) -> tuple[int, int, Bytes, list[int]]:
        """The next frame's kind, method, message and descriptors.

        The caller must close the descriptors. With `keep` they go into `kept` too, and the caller closes that list, so
        the line still owns them if the caller is interrupted.
        """
        fds: list[int] = []
        count = 0
        while True:
            while len(self._unread) < _HEADER.size:
                self._read()
            kind, method, carried, length = _HEADER.unpack_from(self._unread)
            count += carried
            if kind > DESCRIPTORS or count > len(self._descriptors):
                raise InvalidArgumentError("the frame's header is malformed")
            if length > limits.MESSAGE_BYTES:
                raise InvalidArgumentError(f"a message of {length} bytes is over {limits.MESSAGE_BYTES}")
            message = self._message(length)
            if kind != DESCRIPTORS:
                if count:
                    fds = self._descriptors[:count].tolist()
                    del self._descriptors[:count]
                    self.kept += fds if keep else ()
                return kind, method, message, fds

    @property
    def within_frame(self) -> bool:
        """After a `receive` that timed out: whether part of a frame had come. If none had, it may be tried again."""
        return bool(self._unread or self._descriptors)

    def close(self) -> None:
        self.socket.close()
        close_all(self._descriptors)

    def _send_some(self, buffers: Sequence[Bytes], control: Sequence[Any]) -> int:
        dont_wait, no_signal, _ = self._flags
        if self.deadline == math.inf:
            return self.socket.sendmsg(buffers, control, no_signal)
        while True:
            milliseconds = self._milliseconds_left()
            try:
                return self.socket.sendmsg(buffers, control, no_signal | dont_wait)
            except BlockingIOError:
                poller = select.poll()
                poller.register(self.socket, select.POLLOUT)
                poller.poll(milliseconds)

    def _read(self) -> None:
        started, ready = monotonic(), False
        while self._prompt and not (ready := bool(self._poll(0))) and monotonic() < started + _SPIN_SECONDS:
            os.sched_yield()
        if self.deadline != math.inf and (not ready or started > self.deadline):
            self._await_data()
        # No call returns between the descriptors' arrival and their being listed, so no interrupt can lose them.
        ((data, control, flags, _),) = starmap(self.socket.recvmsg, self._read_arguments)
        for _, _, packed in control:
            self._descriptors.frombytes(packed)
        self._prompt = monotonic() < started + 1.5 * _SPIN_SECONDS
        if flags & self._flags[2] or len(self._descriptors) > self._max_descriptors:
            raise OutOfMemoryError("descriptors were lost on the way: too many files are open (see ulimit -n)")
        if not data:
            raise ConnectionResetError("the other side closed the connection")
        self._unread += data

    def _message(self, length: int) -> Bytes:
        unread, end = self._unread, _HEADER.size + length
        if len(unread) >= end:
            self._unread = unread[end:]
            return unread[_HEADER.size : end]
        message = memoryview(bytearray(length))
        filled = len(unread) - _HEADER.size
        message[:filled] = unread[_HEADER.size :]
        timed = self.deadline != math.inf
        while filled < length:
            if timed:
                self._await_data()
            if not (count := self.socket.recv_into(message[filled:], 0, 0 if timed else socket.MSG_WAITALL)):
                raise ConnectionResetError("the other side closed the connection within a frame")
            filled += count
        self._unread = b""
        return message

    def _await_data(self) -> None:
        """A socket's own timeout would start again at every signal. `poll` carries on with the time that is left."""
        while not self._poll(self._milliseconds_left()):
            pass

    def _milliseconds_left(self) -> float:
        if (left := self.deadline - monotonic()) <= 0:
            raise BlockingIOError("the deadline has passed")
        return min(1000 * left, _LONGEST_POLL_MS)


def close_all(fds: MutableSequence[int]) -> None:
    while fds:
        fd = fds[-1]
        del fds[-1]  # and not `pop`, whose result an interrupt could lose
        os.close(fd)


def limit_silence(connection: socket.socket, seconds: float | None) -> None:
    """Have a blocked send or receive raise BlockingIOError. Unlike `settimeout`, it adds no system call."""
    microseconds = 0 if seconds is None else max(int(min(seconds, 1e9) * 1e6), 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))
