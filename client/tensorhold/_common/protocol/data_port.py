"""What both ends of the data port agree on: the handshake, and the socket's options.

The client has a ticket and its key from gRPC, and the server can work the key out from the ticket. Each side proves
that it knows the key, the server first:

    client: MAGIC, the ticket, a nonce
    server: a nonce, its proof
    client: its proof, and then frames
"""

import hmac
import socket

MAGIC = b"tnsrhld1"
TICKET_BYTES, NONCE_BYTES, PROOF_BYTES = 24, 16, 32

_SILENT_SECONDS, _PROBE_SECONDS, _VANISHED_SECONDS = 20, 5, 40


def proof(key: bytes, side: bytes, client_nonce: bytes, server_nonce: bytes) -> bytes:
    """`side` is b"client" or b"server", so that neither's proof can be reflected as the other's."""
    return hmac.digest(key, side + client_nonce + server_nonce, "sha256")


def tune(connection: socket.socket, lease: float = 0) -> None:
    """Send small calls at once, and give up on a peer that has vanished as soon as gRPC's pings would.

    Linux applies the same limit to a peer that has only stopped reading, so it is never less than the server's lease.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _SILENT_SECONDS),
        (socket.TCP_KEEPINTVL, _PROBE_SECONDS),
        (socket.TCP_USER_TIMEOUT, int(1000 * max(_VANISHED_SECONDS, lease))),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
