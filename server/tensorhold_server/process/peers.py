"""The process at the other end of a call, as an operator would look for it."""

import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple, Self

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_COMMAND_BYTES = 4096


class Peer(NamedTuple):
    pid: int = 0  # in the server's PID namespace, or 0 if it has none there
    host: str = ""  # its address, if it came over the network

    @classmethod
    def of(cls, connection: socket.socket) -> Self:
        """The process that made the connection. Nothing is known of one that has been closed."""
        try:
            if connection.family != socket.AF_UNIX:
                return cls(0, connection.getpeername()[0])
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        except OSError:
            return cls()
        return cls(_CREDENTIALS.unpack(credentials)[0])

    @classmethod
    def server(cls) -> Self:
        return cls(os.getpid())

    def program(self) -> str:
        """Its command and, for Python, its script or module. Other arguments are left out, as they may be secrets."""
        if not self.pid:
            return self.host
        try:
            with Path(f"/proc/{self.pid}/cmdline").open("rb") as file:
                words = file.read(_COMMAND_BYTES).decode(errors="replace").split("\0")
        except OSError:
            return ""
        # A program that sets its own title puts all of its arguments in the first word.
        command = words[0].partition(" ")[0].rpartition("/")[2]
        return " ".join([command, *_script(words[1:])] if command.startswith("python") else [command])[:120]

    def __str__(self) -> str:
        return f"{self.program()} (pid {self.pid})".lstrip() if self.pid else self.host or "another container"


def _script(arguments: list[str]) -> list[str]:
    """The part of Python's arguments that says what it runs."""
    words = iter(arguments)
    for word in words:
        if word.startswith("-c"):
            return ["-c"]
        if word == "-m":
            return [word, next(words, "")]
        if word in ("-X", "-W"):
            next(words, "")
        elif word and not word.startswith("-"):
            return [word.rpartition("/")[2]]
    return []
