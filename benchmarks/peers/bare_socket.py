"""The floor under any store: bytes sent down a socket into a buffer that is already there."""

import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.data import Array, raw
from benchmarks.peers import Client, Transport
from benchmarks.processes import talking_to

_HEADER = struct.Struct("<?Q")  # whether it is a put, and its bytes


def _serve(pipe: Connection, family: int, address: Any) -> None:
    listener = socket.create_server(address, family=family)
    pipe.send(listener.getsockname())
    connection, held = _undelayed(listener.accept()[0]), np.empty(0, np.uint8)
    while header := connection.recv(_HEADER.size, socket.MSG_WAITALL):
        is_put, nbytes = _HEADER.unpack(header)
        if is_put:
            held = held if len(held) == nbytes else np.empty(nbytes, np.uint8)
            _receive(connection, held)
        connection.sendall(b"." if is_put else held.data)


def _undelayed(connection: socket.socket) -> socket.socket:
    if connection.family == socket.AF_INET:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _receive(connection: socket.socket, out: Array) -> None:
    rest = raw(out).data
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other end hung up")
        rest = rest[count:]


class BareSocket(Client):
    """It holds only the last array put."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._output = cache(np.ones)

    def put(self, name: str, array: Array) -> None:
        self._spec = array.shape, array.dtype
        self._connection.sendmsg([_HEADER.pack(True, array.nbytes), raw(array).data])
        self._connection.recv(1)

    def get(self, name: str) -> Array:
        out = self._output(*self._spec)
        self._connection.sendall(_HEADER.pack(False, out.nbytes))
        _receive(self._connection, out)
        return out

    def clear(self) -> None:
        self.put("", np.empty(0, np.uint8))
        self._output.cache_clear()


@contextmanager
def started(transport: Transport) -> Iterator[dict[str, Client]]:
    with tempfile.TemporaryDirectory() as folder:
        local = transport == "local"
        family, wanted = (socket.AF_UNIX, f"{folder}/socket") if local else (socket.AF_INET, ("127.0.0.1", 0))
        with talking_to(_serve, family, wanted) as pipe, _undelayed(socket.socket(family)) as connection:
            connection.connect(pipe.recv())
            yield {"bare socket" if local else "bare TCP": BareSocket(connection)}
