"""The process at the other end of a call."""

import os
import socket
import struct
from typing import NamedTuple, Self

from tensorhold._common.protocol import introductions
from tensorhold._common.system.programs import program_of

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class Peer(NamedTuple):
    pid: int = 0  # in the server's PID namespace, or 0 if it has none there
    words: str = ""  # for one with no pid: its address, or what it says of itself from another container
    token_id: bytes = b""  # of the further token that it gave, if any

    @classmethod
    def of(cls, connection: socket.socket) -> Self:
        """The process that made the connection. Nothing is known of one that has been closed."""
        try:
            if connection.family != socket.AF_UNIX:
                return cls(0, connection.getpeername()[0])
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid = _CREDENTIALS.unpack(credentials)[0]
            return cls(pid) if pid else cls(0, introductions.of_peer(connection))
        except OSError:
            return cls()

    @classmethod
    def server(cls) -> Self:
        return cls(os.getpid())

    def with_token(self, name: str, token_id: bytes) -> Self:
        return self._replace(words=f"{self.words} with token {name}".lstrip(), token_id=token_id)

    def program(self) -> str:
        return program_of(self.pid) if self.pid else self.words

    def __str__(self) -> str:
        return f"{self.program()} (pid {self.pid})".lstrip() if self.pid else self.words or "an unknown process"
