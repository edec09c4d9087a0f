"""The data port: the local socket's frames over TCP, to a listener that has proved that it is the server."""

import errno
import hashlib
import hmac
import math
import os
import secrets
import socket
import struct
from functools import partial
from time import monotonic
from typing import Any

from tensorhold._common.protocol import data_port, wire
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._common.system import parallel
from tensorhold._drivers import sockets
from tensorhold._drivers.effects import Writable
from tensorhold._transport import NotConnectedInTimeError, NotSentError
from tensorhold._transport.framed import FramedTransport, is_users_alarm
from tensorhold._transport.tcp_exchange import TcpExchange
from tensorhold.v1 import store_pb2 as pb

CONNECT_SECONDS = 5.0
_MOST_STRIPES = 4
_UNSTRIPED_SECONDS = 60.0

_unstriped_until: dict[Any, float] = {}  # by the data port's address. It outlasts the transport, which a failure ends


class TcpTransport(FramedTransport):
    name = "tcp"
    inline_bytes = wire.RAW_ABOVE

    def __init__(self, address: str, timeout: float | None, family: socket.AddressFamily, ip: Any, port: pb.DataPort):
        """`ip` is the data port's address, as `getaddrinfo` gives it."""
        super().__init__(address, timeout, TcpExchange)
        self._family, self._ip, self._port = family, ip, port
        # TLS is read a record at a time, so more threads would only contend for the GIL.
        single = port.certificate_sha256 or monotonic() < _unstriped_until.get(ip, 0)
        self.stripes = 1 if single else min(parallel.CORES, _MOST_STRIPES)
        self._connection_type: Any = FramedConnection
        if port.certificate_sha256:
            import ssl

            from tensorhold._common.protocol.tls import TlsConnection

            # No authority is consulted, since gRPC's verified channel has named the very certificate.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self._connection_type = partial(TlsConnection, context=context)

    async def connect_within(self, connect_seconds: float, handshake_seconds: float) -> None:
        """Make a first connection, or raise NotSentError."""
        self.give_back(await self._open_connection(math.inf, connect_seconds, handshake_seconds))

    async def connection_for_stripe(self, deadline: float) -> FramedConnection:
        """If there is none to be had, as at a limit on connections, the call's next try does without stripes."""
        try:
            return await self.take_connection(deadline)
        except NotSentError:
            _unstriped_until[self._ip] = monotonic() + _UNSTRIPED_SECONDS
            raise

    async def _connect(self, deadline: float) -> FramedConnection:
        return await self._open_connection(deadline, CONNECT_SECONDS, CONNECT_SECONDS)

    def _take_idle(self) -> FramedConnection | None:
        """A write to a connection that the server has closed would succeed, and then be in doubt. So look first."""
        while (connection := super()._take_idle()) and connection.has_data():
            connection.close()
        return connection

    async def _open_connection(
        self, deadline: float, connect_seconds: float, handshake_seconds: float
    ) -> FramedConnection:
        connection: FramedConnection = self._new_connection(self._family, self._connection_type, 0)
        try:
            connection.deadline = min(deadline, monotonic() + connect_seconds)
            await self._reach(connection)
            connection.deadline = min(deadline, monotonic() + handshake_seconds)
            await self._prove(connection)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError) or is_users_alarm(error):
                raise
            if monotonic() >= deadline:
                raise NotConnectedInTimeError(
                    f"the server did not accept a connection within {self.timeout} s"
                ) from None
            cause = "it did not answer in time" if isinstance(error, BlockingIOError) else error.strerror or error
            raise NotSentError(f"cannot use the data port {self._port.port} of {self.address}: {cause}") from None
        return connection

    async def _reach(self, connection: FramedConnection) -> None:
        data_port.tune(connection.socket)
        # Closing then resets the connection. After a plain close, a server that was sending could wait for its lease.
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if (code := connection.socket.connect_ex(self._ip)) == errno.EINPROGRESS:
            await Writable(connection)
            code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def _prove(self, connection: Any) -> None:
        """Until the listener has proved itself, it is sent nothing that would be of use to a stranger."""
        port, ours = self._port, secrets.token_bytes(data_port.NONCE_BYTES)
        if port.certificate_sha256:
            await sockets.begin_tls(connection)
            if hashlib.sha256(connection.peer_certificate()).digest() != port.certificate_sha256:
                raise ConnectionError("what listens there has another certificate than that server's")
        hello = data_port.MAGIC + port.ticket + ours
        answer = await sockets.exchange_raw(connection, hello, data_port.NONCE_BYTES + data_port.PROOF_BYTES)
        theirs, proof = answer[: data_port.NONCE_BYTES], answer[data_port.NONCE_BYTES :]
        if not hmac.compare_digest(proof, data_port.proof(port.key, b"server", ours, theirs)):
            raise ConnectionError("what listens there is not that server")
        await sockets.exchange_raw(connection, data_port.proof(port.key, b"client", ours, theirs), 0)
