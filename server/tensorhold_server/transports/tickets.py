"""Who may use the data port: whoever gRPC has given a ticket and its key, after checking token and certificate."""

import hmac
import secrets
import struct
import time

from tensorhold._common.protocol import data_port
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._drivers.sockets import exchange_raw

LIFE_SECONDS = 3600

_TICKET = struct.Struct("<d16s")  # when it was issued, and random bytes
_HELLO = struct.Struct(f"{len(data_port.MAGIC)}s{data_port.TICKET_BYTES}s{data_port.NONCE_BYTES}s")


class Tickets:
    """A key is derived from its ticket, so none is stored. No ticket outlives the server that issued it."""

    def __init__(self) -> None:
        self._secret, self._started = secrets.token_bytes(32), time.monotonic()

    def issue(self) -> tuple[bytes, bytes]:
        """A ticket and its key."""
        ticket = _TICKET.pack(self._now(), secrets.token_bytes(16))
        return ticket, self._key(ticket)

    async def admit(self, connection: FramedConnection) -> bool:
        """The server's side of the handshake. It reads 80 bytes at most."""
        magic, ticket, theirs = _HELLO.unpack(await exchange_raw(connection, b"", _HELLO.size))
        if magic != data_port.MAGIC or not 0 <= self._now() - _TICKET.unpack(ticket)[0] <= LIFE_SECONDS:
            return False
        key, ours = self._key(ticket), secrets.token_bytes(data_port.NONCE_BYTES)
        answer = ours + data_port.proof(key, b"server", theirs, ours)
        proof = await exchange_raw(connection, answer, data_port.PROOF_BYTES)
        return hmac.compare_digest(proof, data_port.proof(key, b"client", theirs, ours))

    def _key(self, ticket: bytes) -> bytes:
        return hmac.digest(self._secret, ticket, "sha256")

    def _now(self) -> float:
        return time.monotonic() - self._started
