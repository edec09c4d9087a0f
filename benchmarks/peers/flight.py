"""Arrow Flight. Its server keeps the batches as they arrive, and shapes and dtypes stay in the client."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from benchmarks.data import GIB, MIB, Array, Shape, raw
from benchmarks.peers import Client, Transport
from benchmarks.processes import talking_to

_SCHEMA = pa.schema([("bytes", pa.uint8())])


@cache
def _connect(url: str, certificate: bytes | None) -> flight.FlightClient:
    return flight.connect(url, tls_root_certs=certificate)


class _Server(flight.FlightServerBase):
    def __init__(self, location: str, keys: tuple[bytes, bytes] | None) -> None:
        super().__init__(location, tls_certificates=[keys] if keys else None)
        self._tables: dict[bytes, pa.Table] = {}

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        self._tables[descriptor.command] = reader.read_all()

    def do_get(self, context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self._tables[ticket.ticket])

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        self._tables.clear()
        return []


def _serve(pipe: Connection, keys: tuple[bytes, bytes] | None) -> None:
    host = "grpc+tls://127.0.0.1" if keys else "grpc://127.0.0.1"
    server = _Server(f"{host}:0", keys)
    pipe.send(f"{host}:{server.port}")
    server.serve()


@cache
def _output(nbytes: int) -> Array:
    return np.ones(nbytes, np.uint8)


class Flight(Client):
    def __init__(self, url: str, certificate: bytes | None, chunk: int) -> None:
        self._place, self._chunk = (url, certificate), chunk
        self._specs: dict[str, tuple[Shape, Any, int]] = {}

    def put(self, name: str, array: Array) -> None:
        self._specs[name] = array.shape, array.dtype, array.nbytes
        column = pa.Array.from_buffers(pa.uint8(), array.nbytes, [None, pa.py_buffer(raw(array))])
        table = pa.Table.from_arrays([column], schema=_SCHEMA)
        writer, _ = _connect(*self._place).do_put(flight.FlightDescriptor.for_command(name), _SCHEMA)
        writer.write_table(table, self._chunk)
        writer.close()

    def get(self, name: str) -> Array:
        """One chunk is used where it lies, and more are joined in a preallocated output."""
        shape, dtype, nbytes = self._specs[name]
        reader = _connect(*self._place).do_get(flight.Ticket(name))
        if nbytes <= self._chunk:
            return np.ndarray(shape, dtype, reader.read_all().column(0).chunk(0).buffers()[1])
        out, start = _output(nbytes), 0
        for chunk in reader:
            out[start : start + chunk.data.num_rows] = chunk.data.column(0).to_numpy()
            start += chunk.data.num_rows
        return np.ndarray(shape, dtype, out)

    def clear(self) -> None:
        list(_connect(*self._place).do_action("clear"))
        _output.cache_clear()


@contextmanager
def started(transport: Transport, keys: tuple[bytes, bytes] | None = None) -> Iterator[dict[str, Client]]:
    """With TLS if it is given `keys`: a certificate and its private key."""
    with talking_to(_serve, keys) as pipe:
        url = pipe.recv()
        chunks = {"1 MiB chunks": MIB, "4 MiB chunks": 4 * MIB, "one chunk": GIB}
        yield {f"Flight, {setting}": Flight(url, keys[0] if keys else None, chunk) for setting, chunk in chunks.items()}
    _connect.cache_clear()
