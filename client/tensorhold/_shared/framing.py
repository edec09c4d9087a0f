"""The local socket's frames: an 8-byte header, one protobuf message, and any file descriptors."""

import array
import os
import select
import socket
import struct
from collections.abc import Sequence
from time import perf_counter

from tensorhold._shared import limits
from tensorhold._shared.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold._shared.wire import Bytes

# A call is MORE* LAST from the client, and MORE* then LAST or ERROR from the server. An ERROR holds a gRPC
# status name, a space and the message. DESCRIPTORS frames carry those that the next frame has no room for.
MORE, LAST, ERROR, DESCRIPTORS = range(4)

_HEADER = struct.Struct("<BBHI")  # kind, method, descriptors, length
_MOST_DESCRIPTORS = 253
_READ_BYTES = 1 << 16
# Putting a core to sleep and waking it costs more than a small call does. So while the other side keeps
# answering this promptly, poll for that long first.
_SPIN_SECONDS = 100e-6


class Line:
    """One connection. It carries one call at a time."""

    def __init__(self, connection: socket.socket, *, max_descriptors: int) -> None:
        self.socket = connection
        self._max_descriptors = max_descriptors
        self._control_bytes = socket.CMSG_SPACE(4 * min(max_descriptors, _MOST_DESCRIPTORS))
        self._flags = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)
        self._prompt = False  # the last wait was short
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        self._poll = poller.poll
        self._unread = b""
        self._descriptors: list[int] = []

    def send(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> None:
        while len(fds) > _MOST_DESCRIPTORS:
            self.send(DESCRIPTORS, method, b"", fds[:_MOST_DESCRIPTORS])
            fds = fds[_MOST_DESCRIPTORS:]
        header, no_signal = _HEADER.pack(kind, method, len(fds), len(message)), self._flags[1]
        control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else ()
        sent = self.socket.sendmsg((header, message), control, no_signal)
        if sent < len(header) + len(message):
            self.socket.sendall(header[sent:], no_signal)
            self.socket.sendall(memoryview(message)[max(sent - len(header), 0) :], no_signal)

    def receive(self) -> tuple[int, int, Bytes, list[int]]:
        """The next frame's kind, method, message and descriptors, which the caller must close."""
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
                    fds, self._descriptors = self._descriptors[:count], self._descriptors[count:]
                return kind, method, message, fds

    @property
    def within_frame(self) -> bool:
        """After a `receive` that timed out: whether part of a frame had come. If none had, it may be tried again."""
        return bool(self._unread or self._descriptors)

    def close(self) -> None:
        self.socket.close()
        close_all(self._descriptors)

    def _read(self) -> None:
        started = perf_counter()
        while self._prompt and not self._poll(0) and perf_counter() < started + _SPIN_SECONDS:
            os.sched_yield()
        data, control, flags, _ = self.socket.recvmsg(_READ_BYTES, self._control_bytes, self._flags[0])
        self._prompt = perf_counter() < started + 1.5 * _SPIN_SECONDS
        for _, _, packed in control:
            self._descriptors += array.array("i", packed)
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
        while filled < length:
            if not (count := self.socket.recv_into(message[filled:], 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the other side closed the connection within a frame")
            filled += count
        self._unread = b""
        return message


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def limit_silence(connection: socket.socket, seconds: float | None) -> None:
    """Have a blocked send or receive raise BlockingIOError. Unlike `settimeout`, it adds no system call."""
    microseconds = 0 if seconds is None else max(int(min(seconds, 1e9) * 1e6), 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))
