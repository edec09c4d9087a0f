"""Who may use the data port: whoever gRPC has given a ticket and its key, after checking token and certificate.

A ticket stands for the token that it was given to. Its connections have that token's limits, and end with it.
"""

import hmac
import secrets
import struct
import time

from tensorhold._common.errors import AuthError
from tensorhold._common.protocol import data_port
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._drivers.sockets import exchange_raw
from tensorhold_server.auth.token import ID_BYTES, Token
from tensorhold_server.auth.tokens import Tokens

LIFE_SECONDS = 3600

_TICKET = struct.Struct(f"<d{ID_BYTES}s8s")  # when it was issued, its token's id, and random bytes
_OWN_TOKEN = bytes(ID_BYTES)
_HELLO = struct.Struct(f"{len(data_port.MAGIC)}s{data_port.TICKET_BYTES}s{data_port.NONCE_BYTES}s")


class Tickets:
    """A key is derived from its ticket, so none is stored. No ticket outlives the server that issued it."""

    def __init__(self) -> None:
        self._secret, self._started = secrets.token_bytes(32), time.monotonic()

    def issue(self, token: Token | None) -> tuple[bytes, bytes]:
        """A ticket and its key."""
        ticket = _TICKET.pack(self._now(), token.id if token else _OWN_TOKEN, secrets.token_bytes(8))
        return ticket, self._key(ticket)

    async def admit(self, connection: FramedConnection, tokens: Tokens) -> Token | None:
        """The server's side of the handshake, which reads 80 bytes at most. Returns the further token, or raises."""
        magic, ticket, theirs = _HELLO.unpack(await exchange_raw(connection, b"", _HELLO.size))
        issued, token_id, _ = _TICKET.unpack(ticket)
        if magic != data_port.MAGIC or not 0 <= self._now() - issued <= LIFE_SECONDS:
            raise AuthError("it sent no ticket, or one that has expired")
        if (token := tokens.with_id(token_id)) is None and token_id != _OWN_TOKEN:
            raise AuthError("its ticket's token has been revoked")
        key, ours = self._key(ticket), secrets.token_bytes(data_port.NONCE_BYTES)
        answer = ours + data_port.proof(key, b"server", theirs, ours)
        proof = await exchange_raw(connection, answer, data_port.PROOF_BYTES)
        if not hmac.compare_digest(proof, data_port.proof(key, b"client", theirs, ours)):
            raise AuthError("it does not have its ticket's key")
        return token

    def _key(self, ticket: bytes) -> bytes:
        return hmac.digest(self._secret, ticket, "sha256")

    def _now(self) -> float:
        return time.monotonic() - self._started
