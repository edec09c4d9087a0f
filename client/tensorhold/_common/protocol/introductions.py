"""How a client of the local socket says who it is, for a server in another container that cannot see its process.

The words are in the abstract name of the client's own socket, so they cost no message.
"""

import os
import socket
from contextlib import suppress

from tensorhold._common.system.programs import program_of

_START = b"\0tensorhold/"
_NAME_BYTES = 107


def introduce(connection: socket.socket) -> None:
    """Call it before connecting. Where the system forbids such names, the client stays unknown."""
    words = f"{program_of('self')} (pid {os.getpid()} on {socket.gethostname()})".encode(errors="replace")
    with suppress(OSError):
        connection.bind((b"%s%s/%s" % (_START, os.urandom(4).hex().encode(), words))[:_NAME_BYTES])


def of_peer(connection: socket.socket) -> str:
    name = os.fsencode(connection.getpeername())
    return name.split(b"/", 2)[-1].decode(errors="replace") if name.startswith(_START) else ""
