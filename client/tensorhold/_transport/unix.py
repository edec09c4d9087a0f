"""The local socket, through which the server lends memory."""

import os
import socket
from collections.abc import Sequence
from functools import cache

from tensorhold._common.errors import AuthError
from tensorhold._common.protocol import introductions
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._common.system import libc
from tensorhold._transport import UPLOAD, Exchange, NotSentError
from tensorhold._transport.framed import FramedExchange, FramedTransport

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


class UnixTransport(FramedTransport):
    name = "local"
    lends = True

    def __init__(self, path: str, timeout: float | None) -> None:
        super().__init__(path, timeout, FramedExchange)
        self.binds_owner = bool(_pidfds())
        self._socket_file: tuple[int, int] | None = None  # its inode and time, which a restarted server changes

    async def ask_for_loan(self, heads: Sequence[bytes], deadline: float, *, owned: bool = False) -> Exchange:
        exchange = FramedExchange(self, await self.take_connection(deadline), UPLOAD, deadline, owned)
        try:
            for head in heads:
                await exchange.send(head)
        except BaseException:
            exchange.__exit__()
            raise
        return exchange

    def owner_descriptors(self) -> Sequence[int]:
        return _pidfds()

    async def _connect(self, deadline: float) -> FramedConnection:
        """It never waits. A server with a full backlog is tried again, as one that is away is."""
        connection = self._new_connection(socket.AF_UNIX, FramedConnection, _MOST_DESCRIPTORS)
        try:
            introductions.introduce(connection.socket)
            connection.socket.connect(self.address)
            found = os.stat(self.address)
        except OSError as error:
            connection.close()
            if isinstance(error, PermissionError):
                raise AuthError(f"this user may not open {self.address}: see the server's --socket-mode") from None
            raise NotSentError(f"no server answers at {self.address}: {error.strerror or error}") from None
        socket_file = found.st_ino, found.st_mtime_ns
        self._socket_file = self._socket_file or socket_file
        if socket_file != self._socket_file:  # dial again, to learn the new server's instance and devices
            connection.close()
            raise NotSentError(f"the server at {self.address} has restarted")
        return connection
