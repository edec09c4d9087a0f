"""The local socket: the same messages as gRPC, plus file descriptors. Whoever can open it is trusted."""

import errno
import fcntl
import logging
import math
import os
import select
import socket
import stat
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from tensorhold._common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfMemoryError,
    TensorholdError,
    UnavailableError,
    status_of,
)
from tensorhold._common.protocol import framing, limits, wire
from tensorhold._common.protocol.framing import ERROR, LAST, MORE, FramedConnection
from tensorhold_server.process import heap
from tensorhold_server.service import Call, Serve, ServerState
from tensorhold_server.transports.shared_loop import SharedEventLoop

log = logging.getLogger(__name__)

_METHODS = {method.number: method for method in wire.METHODS.values()}
_WATCH = wire.METHODS["Watch"].number


class _LocalCall(Call):
    __slots__ = ("_alarm", "_connection", "_first", "_received", "_untimed", "blocked", "finished", "replied_early")
    lends = True

    def __init__(self, connection: FramedConnection, kind: int, first: wire.Bytes, fds: list[int]) -> None:
        super().__init__()
        self.finished = kind == LAST  # the client has sent all that it will
        # Whether it waited for the disk. On the shared event loop, such calls could not share a sync.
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
            raise InvalidArgumentError("a window's signal is an empty MORE frame")

    def _frame(self) -> tuple[int, wire.Bytes]:
        try:
            kind, _, message, fds = _next_frame(self._connection) if self._untimed else self._connection.receive()
        except OSError as error:
            raise _lost(error) from None
        framing.close_all(fds)
        return kind, message

    def send(self, kind: int, message: bytes) -> None:
        try:
            self._connection.send(kind, 0, message, self.fds)
        except OSError as error:
            # Half a frame may have been sent, so the connection cannot be used again.
            _shut(self._connection.socket, socket.SHUT_RDWR)
            raise _lost(error) from None
        finally:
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
        self._poll(timeout, self._alarm)

    def check(self) -> None:
        self._poll(0, None)

    def _poll(self, timeout: float | None, alarm: int | None) -> None:
        poller = select.poll()
        poller.register(
            self._connection.socket, select.POLLHUP
        )  # a client that has only finished sending is still there
        if alarm is not None:
            poller.register(alarm, select.POLLIN)
        for fd, _ in poller.poll(None if timeout is None else timeout * 1000):
            if fd != alarm:
                raise UnavailableError("the connection is closing")
            os.eventfd_read(fd)

    def will_block(self) -> None:
        self.blocked = True

    def pidfd(self) -> int | None:
        return self._received[0] if self._received else None

    def close(self) -> None:
        framing.close_all(self._received)
        framing.close_all(self.fds)
        if self._alarm is not None:
            os.close(self._alarm)


class LocalListener:
    """The local socket's server. It binds the path when it is made, and answers calls after `start`."""

    def __init__(self, store: ServerState, path: Path, mode: int) -> None:
        self._store, self._path = store, path
        self._lock_path = Path(f"{path}.lock")
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._calls: dict[socket.socket, _LocalCall] = {}
        self._stopping = False
        try:
            with ExitStack() as held:
                held.callback(os.close, _take_lock(self._lock_path))
                held.callback(self._lock_path.unlink, missing_ok=True)
                _remove_if_stale(path)
                self._listener = socket.socket(socket.AF_UNIX)
                self._listener.settimeout(None)  # overriding any socket.setdefaulttimeout
                self._listener.bind(str(path))
                path.chmod(mode)  # nobody can connect before `listen`
                self._listener.listen(socket.SOMAXCONN)
                self._held = held.pop_all()
        except BlockingIOError:
            raise FailedPreconditionError(
                f"cannot listen on {path}: another server is using it. Stop that one, or choose another --socket"
            ) from None
        except OSError as error:
            raise FailedPreconditionError(f"cannot listen on {path}: {error.strerror or error}") from None

    def start(self, serve: Serve) -> None:
        self._serve, self._shared_loop = serve, SharedEventLoop(self._answer)
        threading.Thread(target=self._accept, name="local transport", daemon=True).start()

    def stop(self, grace: float) -> None:
        """Take no more requests, and give those under way some time to finish."""
        self._stopping = True
        self._path.unlink(missing_ok=True)
        self._listener.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + grace
        for sock in list(self._threads):
            call = self._calls.get(sock)
            # A call that has its whole request may still need to read a staging ring's signals.
            if not (call and call.finished):
                _shut(sock, socket.SHUT_RD)
        for thread in list(self._threads.values()):
            with suppress(RuntimeError):  # accepted just now, and not yet started
                thread.join(max(deadline - time.monotonic(), 0))
        for sock in list(self._threads):  # a write that misses the last save must not be acknowledged
            _shut(sock, socket.SHUT_RDWR)
        self._held.close()

    def _accept(self) -> None:
        while not self._stopping:
            try:
                sock, _ = self._listener.accept()
            except OSError as error:
                if not self._stopping:
                    log.warning("cannot accept a local connection: %s", error)
                    time.sleep(0.1)
                continue
            if len(self._threads) >= limits.LOCAL_CONNECTIONS:
                _turn_away(sock, f"the server has {limits.LOCAL_CONNECTIONS} local connections, which is its limit")
                continue
            thread = threading.Thread(target=self._converse, args=(sock,), name="local call", daemon=True)
            self._threads[sock] = thread
            try:
                thread.start()
            except RuntimeError:
                del self._threads[sock]
                _turn_away(sock, "the server may start no more threads")

    def _converse(self, sock: socket.socket) -> None:
        connection = FramedConnection(sock, max_descriptors=4)
        connection.silence = self._store.settings.lease
        try:
            self._shared_loop.serve(connection)
        finally:
            del self._threads[sock]
            connection.close()
            heap.trim_soon()

    def _answer(self, connection: FramedConnection) -> float | None:
        """Serve one call. Returns how long its work took, or None if the connection can take no other."""
        call, started = None, 0.0
        try:
            kind, number, first, fds = _next_frame(connection)
            call = self._calls[connection.socket] = _LocalCall(connection, kind, first, fds)
            started = time.monotonic()
            if number not in _METHODS or kind == ERROR:
                raise InvalidArgumentError(f"this server has no method number {number}")
            # A watcher may stop reading for any time: it holds no buffers, and is told later that it has missed
            # commits.
            if number == _WATCH:
                connection.silence = math.inf
            responses = self._serve(self._store, _METHODS[number], call)
            try:
                while True:
                    call.send(MORE, next(responses))
            except StopIteration as end:
                seconds = math.inf if call.blocked else time.monotonic() - started
                call.send(LAST, end.value)
            finally:
                responses.close()
            ready = call.finished
        except TensorholdError as error:
            connection.silence = self._store.settings.lease  # in case a Watch had lifted the limit
            _send_error(connection, error)
            seconds, ready = time.monotonic() - started, bool(call and call.finished and not call.replied_early)
        finally:
            if call is not None:
                self._calls.pop(connection.socket).close()
        return seconds if ready and not self._stopping else None


def _next_frame(connection: FramedConnection) -> tuple[int, int, wire.Bytes, list[int]]:
    """The next frame. The client may stay silent before it for any time, but may not stall within it."""
    while True:
        try:
            return connection.receive()
        except BlockingIOError:
            if connection.within_frame:
                raise


def _shut(sock: socket.socket, how: int) -> None:
    with suppress(OSError):
        sock.shutdown(how)


def _lost(error: OSError) -> UnavailableError:
    if not isinstance(error, BlockingIOError):
        return UnavailableError(f"the client went away: {error}")
    log.warning("dropped a stalled transfer", extra={"door": "local"})
    return UnavailableError("the transfer made no progress for the server's --lease, and was dropped")


def _send_error(connection: FramedConnection, error: TensorholdError) -> None:
    connection.send(ERROR, 0, f"{status_of(error)} {error}".encode(errors="backslashreplace"))


def _turn_away(sock: socket.socket, cause: str) -> None:
    with sock, suppress(OSError):
        _send_error(FramedConnection(sock, max_descriptors=0), OutOfMemoryError(cause))


def _remove_if_stale(path: Path) -> None:
    """Remove the socket that a killed server left behind. Anything else at that path is not ours to remove."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise FailedPreconditionError(f"cannot listen on {path}: it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
            raise FailedPreconditionError(f"cannot listen on {path}: another program is using it")
    path.unlink()


def _take_lock(path: Path) -> int:
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
    while True:
        fd = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(fd).st_nlink:  # otherwise its last holder removed it just now, and this locked a deleted file
            return fd
        os.close(fd)
