"""The local socket: the same messages as gRPC, plus file descriptors. Whoever can open it is trusted."""

import errno
import fcntl
import logging
import os
import select
import socket
import stat
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tensorhold._common import limits
from tensorhold._common.errors import FailedPreconditionError, OutOfMemoryError
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold_server.service import Serve, ServerState
from tensorhold_server.transports.framed_call import FramedCall
from tensorhold_server.transports.framed_server import FramedServer, send_error
from tensorhold_server.transports.shared_loop import SharedEventLoop

log = logging.getLogger(__name__)


class _LocalCall(FramedCall):
    __slots__ = ()
    transport, lends = "local", True
    hang_up_event = select.POLLHUP  # a client that has only finished sending is still there


class LocalListener:
    """The local socket's server. It binds the path when it is made, and answers calls after `start`."""

    def __init__(self, path: Path, mode: int) -> None:
        self._path = path
        self._lock_path = Path(f"{path}.lock")
        self._server: FramedServer | None = None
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

    def start(self, store: ServerState, serve: Serve, loop: SharedEventLoop) -> None:
        self._server = FramedServer(store, serve, loop, _LocalCall)
        threading.Thread(target=self._accept, args=(self._server,), name="local transport", daemon=True).start()

    def stop(self, grace: float) -> None:
        self._stopping = True
        self._path.unlink(missing_ok=True)
        self._listener.shutdown(socket.SHUT_RDWR)
        if self._server is not None:
            self._server.stop(grace)
        self._held.close()

    def _accept(self, server: FramedServer) -> None:
        while not self._stopping:
            try:
                connection = FramedConnection(self._listener.accept()[0], max_descriptors=4)
            except OSError as error:
                if not self._stopping:
                    log.warning("cannot accept a local connection: %s", error)
                    time.sleep(0.1)
                continue
            if len(server) >= (most := limits.LOCAL_CONNECTIONS):
                _turn_away(connection, f"the server has {most} local connections, which is its limit")
            elif not server.adopt(connection):
                _turn_away(connection, "the server may start no more threads")


def _turn_away(connection: FramedConnection, cause: str) -> None:
    with closing(connection), suppress(OSError):
        send_error(connection, OutOfMemoryError(cause))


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
