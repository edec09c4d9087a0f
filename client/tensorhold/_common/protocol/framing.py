"""Frames on a socket: an 8-byte header, one protobuf message, and any file descriptors.

Where a message says so, raw bytes follow its frame. They go straight between the socket and the arrays' memory.
"""

import array
import math
import os
import select
import socket
import struct
from collections.abc import Iterable, MutableSequence, Sequence
from contextlib import suppress
from itertools import starmap
from time import monotonic
from typing import Any, TypeAlias

from tensorhold._common import limits
from tensorhold._common.errors import DiskFullError, InvalidArgumentError, NotWrittenError, OutOfMemoryError
from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.system.finalizers import Finalizer

# A call is MORE* LAST from the client, and MORE* then LAST or ERROR from the server. An ERROR holds a gRPC
# status name, a space and the message. DESCRIPTORS frames carry those that the next frame has no room for.
MORE, LAST, ERROR, DESCRIPTORS = range(4)

NOT_RUN = 1  # in the method field of an ERROR: the server is stopping, and has not acted on the request
FLAGGED_ERRORS = {2: DiskFullError, 3: NotWrittenError}  # likewise: the errors that share their status with another

Frame: TypeAlias = tuple[int, int, Bytes, list[int]]  # its kind, method, message and descriptors

_HEADER = struct.Struct("<BBHI")  # kind, method, descriptors, length
_MOST_DESCRIPTORS = 253
_READ_BYTES = 1 << 16
_BULK_READ_BYTES = 1 << 20
_MOST_BUFFERS = 1024  # for one system call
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
        poller.register(connection, select.POLLIN | select.POLLRDHUP)
        self._poll = poller.poll
        self._unread = b""
        self._claimed = 0  # of the descriptors, by the DESCRIPTORS frames before the next
        self._long: memoryview | None = None  # a message that takes several reads, whose header stays in `_unread`
        self._unfilled: list[memoryview] = []  # where the next bytes go, if not to `_unread`
        self._unfilled_bytes, self._in_bulk = 0, False
        self._unsent: list[Bytes] = []
        self._control: Sequence[Any] = ()  # the descriptors that go with the next write

    # Sending

    def send(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> None:
        while len(fds) > _MOST_DESCRIPTORS:
            self.send(DESCRIPTORS, method, b"", fds[:_MOST_DESCRIPTORS])
            fds = fds[_MOST_DESCRIPTORS:]
        self.queue(kind, method, message, fds)
        self.flush()

    def flush(self) -> None:
        while not self.write():
            self.await_room()

    def queue(self, kind: int, method: int, message: bytes, fds: Sequence[int] = ()) -> None:
        self._unsent += _HEADER.pack(kind, method, len(fds), len(message)), message
        if fds:
            self._control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]

    def queue_raw(self, pieces: Iterable[Bytes]) -> None:
        """They are not copied, so they must stay as they are until they have been written."""
        self._unsent += pieces

    def write(self) -> bool:
        """Send what there is room for. Returns whether all that was queued has gone."""
        while unsent := self._unsent[:_MOST_BUFFERS]:
            try:
                count = self.socket.sendmsg(unsent, self._control, self._no_signal)
            except BlockingIOError:
                return False
            self._control = ()
            if count < sum(map(len, unsent)):
                consume(self._unsent, count)
                return False
            del self._unsent[:_MOST_BUFFERS]
        return True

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
            elif self._long is not None and not self._unfilled:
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

    def receive_raw(self, targets: Iterable[memoryview]) -> None:
        self.expect_raw(targets)
        while self.expects_raw:
            self.await_data()
            self.read()

    def expect_raw(self, targets: Iterable[memoryview]) -> None:
        """Have `read` put the next bytes there."""
        self._unfilled = unfilled = list(filter(len, targets))
        early, start = memoryview(self._unread), 0
        for target in unfilled:
            if not (count := min(len(target), len(early) - start)):
                break
            target[:count], start = early[start : start + count], start + count
        self._unread = self._unread[start:]
        consume(unfilled, start)
        self._unfilled_bytes = sum(map(len, unfilled))

    @property
    def expects_raw(self) -> bool:
        return bool(self._unfilled)

    def read(self) -> None:
        """Take what has come, if anything has."""
        self._prompt = monotonic() < self._wait_began + 1.5 * self._spin_seconds
        try:
            if self._unfilled:
                consume(self._unfilled, count := self._read_into(self._unfilled[:_MOST_BUFFERS]))
                self._unfilled_bytes -= count
                self._read_in_bulk(self._unfilled_bytes > 2 * _BULK_READ_BYTES)
            else:
                self._unread += (data := self._read_some())
                count = len(data)
        except BlockingIOError:
            return
        if not count:
            raise ConnectionResetError("the other side closed the connection")

    def begin_wait(self) -> float:
        """Returns the time until which to poll, before going to sleep."""
        self._wait_began = now = monotonic()
        if now > self.deadline:
            raise BlockingIOError("the deadline has passed")
        return now + self._spin_seconds if self._prompt and not self._in_bulk else now

    def has_data(self) -> bool:
        return bool(self._poll(0))

    def events(self) -> int:
        """What `poll` reports of the socket now."""
        return events[0][1] if (events := self._poll(0)) else 0

    def await_data(self) -> None:
        until = self.begin_wait()
        while not self.has_data():
            if monotonic() >= until:
                return self._sleep_until_data(min(self.deadline, until + self.silence))
            os.sched_yield()
        return None

    def _sleep_until_data(self, deadline: float) -> None:
        """A socket's own timeout would start again at every signal. `poll` carries on with the time that is left."""
        while not self._poll(_milliseconds_until(deadline)):
            self._read_in_bulk(False)  # a slow link is not silent, though it has brought less than a bulk read takes
            if self._poll(0):
                return

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """From any thread. It makes a wait on the connection end."""
        with suppress(OSError):
            self.socket.shutdown(how)

    def discard(self) -> None:
        """After a transfer has failed: forget the memory that was yet to be sent or filled."""
        self._unsent, self._unfilled, self._control = [], [], ()

    def close(self) -> None:
        self.socket.close()
        self.discard()
        close_all(self._descriptors)

    def _begin_long_message(self, length: int) -> None:
        if length > limits.MESSAGE_BYTES:
            raise InvalidArgumentError(f"a message of {length} bytes is over {limits.MESSAGE_BYTES}")
        header, self._unread = self._unread[: _HEADER.size], self._unread[_HEADER.size :]
        self._long = memoryview(bytearray(length))
        self.expect_raw([self._long])
        self._unread = header

    def _read_in_bulk(self, wanted: bool) -> None:
        """While much is still to come, sleep until much has. Waking for each packet takes time from the sender too."""
        if wanted != self._in_bulk:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _BULK_READ_BYTES if wanted else 1)
            self._in_bulk = wanted

    def _read_into(self, targets: list[memoryview]) -> int:
        return self.socket.recvmsg_into(targets)[0]

    def _read_some(self) -> bytes:
        # No call returns between the descriptors' arrival and their being listed, so no interrupt can lose them.
        ((data, control, flags, _),) = starmap(self.socket.recvmsg, self._read_arguments)
        for _, _, packed in control:
            self._descriptors.frombytes(packed)
        if flags & self._truncated or len(self._descriptors) > self._max_descriptors:
            raise OutOfMemoryError("descriptors were lost on the way: too many files are open (see ulimit -n)")
        return data


def consume(buffers: list[Any], count: int) -> None:
    """Take that many bytes off the front of a list of buffers."""
    whole = 0
    for buffer in buffers:
        if count < len(buffer):
            buffers[whole] = memoryview(buffer)[count:]
            break
        count -= len(buffer)
        whole += 1
    del buffers[:whole]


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
