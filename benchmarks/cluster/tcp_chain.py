"""The floor: each host passes on what it receives, over connections and into memory that it already has."""

import socket
from collections.abc import Sequence

from benchmarks.cluster.broadcast import Rank
from tests.servers import eventually

_PORT = 7500
_CHUNK_BYTES = 256 << 10


class TcpChain(Rank):
    def __init__(self, rank: int, ips: Sequence[str]) -> None:
        super().__init__(rank, ips)
        with socket.create_server((ips[rank], _PORT)) as listener:
            self._upstream = eventually(self._connect, 60) if rank else None
            self._downstream = listener.accept()[0] if rank + 1 < len(ips) else None
        if self._downstream:
            self._downstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def transfer(self, setting: None) -> None:
        memory = self.weights.data.cast("B")
        for start in range(0, len(memory), _CHUNK_BYTES):
            chunk = memory[start : start + _CHUNK_BYTES]
            if self._upstream:
                self._upstream.recv_into(chunk, 0, socket.MSG_WAITALL)
            if self._downstream:
                self._downstream.sendall(chunk)

    def _connect(self) -> socket.socket | None:
        try:
            return socket.create_connection((self.ips[self.rank - 1], _PORT))
        except ConnectionRefusedError:
            return None
