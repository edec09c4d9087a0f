"""The floor under any gRPC server in Python: unary handlers that keep and return bytes, and parse nothing."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

import grpc
import numpy as np

from benchmarks.data import Array
from benchmarks.peers import Client, Transport
from benchmarks.processes import talking_to


def _serve(pipe: Connection) -> None:
    held = [b""]

    def put(request: bytes, context: object) -> bytes:
        held[0] = request
        return b""

    handlers = {"Put": put, "Get": lambda request, context: held[0]}
    methods = {name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()}
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    server.wait_for_termination()


class BareGrpc(Client):
    """It holds only the last array put."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._put, self._get = channel.unary_unary("/bare/Put"), channel.unary_unary("/bare/Get")

    def put(self, name: str, array: Array) -> None:
        self._spec = array.shape, array.dtype
        self._put(array.tobytes())

    def get(self, name: str) -> Array:
        return np.ndarray(*self._spec, self._get(b""))

    def clear(self) -> None:
        self._put(b"")


@contextmanager
def started(transport: Transport) -> Iterator[dict[str, Client]]:
    with (
        talking_to(_serve) as pipe,
        grpc.insecure_channel(f"127.0.0.1:{pipe.recv()}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield {"bare grpcio": BareGrpc(channel)}
