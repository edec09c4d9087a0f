"""The data port: the local socket's frames over TCP, for clients that gRPC has given a ticket.

One thread runs all of the handshakes, so a peer that has proved nothing costs only a descriptor, and not for long.
"""

import asyncio
import logging
import socket
import threading
import time

from tensorhold._common import limits
from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.protocol import data_port, discovery
from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._common.protocol.tls import TlsConnection
from tensorhold._drivers import aio, sockets
from tensorhold.v1.store_pb2 import DataPort
from tensorhold_server.auth.certificates import Certificates
from tensorhold_server.auth.token import Token
from tensorhold_server.service import Serve, ServerState
from tensorhold_server.transports.access import Port
from tensorhold_server.transports.framed_server import FramedServer
from tensorhold_server.transports.shared_loop import SharedEventLoop
from tensorhold_server.transports.tcp_call import TcpCall
from tensorhold_server.transports.tickets import Tickets

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 5.0


class TcpListener:
    """It binds the port when it is made, and answers calls after `start`."""

    def __init__(self, port: Port, lease: float, certificates: Certificates | None) -> None:
        try:
            self._listener = socket.create_server(
                port, family=port.family, backlog=socket.SOMAXCONN, dualstack_ipv6=port.ip == "::"
            )
        except OSError:
            cause = port.obstacle("--data-port")
            raise FailedPreconditionError(f"cannot listen on {port}: {cause}") from None
        self._listener.setblocking(False)
        self._tickets, self._certificates, self._lease = Tickets(), certificates, lease
        self._description = DataPort(port=self._listener.getsockname()[1])
        if not certificates:
            self._description.loopback = discovery.loopback_id()
            self._description.only_loopback = port.is_loopback
        self._handshakes: dict[FramedConnection, asyncio.Task[None]] = {}  # oldest first
        self._server: FramedServer | None = None
        self._stopping = False

    def describe(self, with_ticket: bool, token: Token | None) -> DataPort:
        ticket, key = self._tickets.issue(token) if with_ticket else (b"", b"")
        described = DataPort(ticket=ticket, key=key)
        described.MergeFrom(self._description)
        if self._certificates:
            described.certificate_sha256 = self._certificates.current().sha256
        return described

    def start(self, store: ServerState, serve: Serve, loop: SharedEventLoop) -> None:
        self._server, self._tokens = FramedServer(store, serve, loop, TcpCall), store.tokens
        threading.Thread(target=asyncio.run, args=(self._accept(self._server),), name="data port", daemon=True).start()

    def refuse_new_calls(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._listener.shutdown(socket.SHUT_RDWR)
        if self._server is not None:
            self._server.refuse_new_calls()

    def stop(self, grace: float) -> None:
        self.refuse_new_calls()
        if self._server is not None:
            self._server.stop(grace)

    async def _accept(self, server: FramedServer) -> None:
        while not self._stopping:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                if not self._stopping:
                    log.warning("cannot accept a connection to the data port: %s", error)
                    await asyncio.sleep(0.1)
                continue
            if len(self._handshakes) >= limits.TCP_CONNECTIONS:  # the oldest goes, so that idlers shut nobody out
                next(iter(self._handshakes)).shut_down()
            if self._certificates:
                context = self._certificates.current().context
                connection: FramedConnection = TlsConnection(accepted, context, max_descriptors=0)
            else:
                connection = FramedConnection(accepted, max_descriptors=0)
            self._handshakes[connection] = asyncio.create_task(self._admit(connection, server))
            await asyncio.sleep(0)  # or a flood of connections would starve the handshakes

    async def _admit(self, connection: FramedConnection, server: FramedServer) -> None:
        connection.deadline, adopted = time.monotonic() + HANDSHAKE_SECONDS, False
        try:
            data_port.tune(connection.socket, self._lease)
            if isinstance(connection, TlsConnection):
                await aio.run(sockets.begin_tls(connection))
            # A client that is turned away before it has sent a request goes on over gRPC.
            if len(server) < limits.TCP_CONNECTIONS:
                adopted = server.adopt(connection, await aio.run(self._tickets.admit(connection, self._tokens)))
        except OSError as error:
            log.debug("a handshake on the data port failed: %s", error)
        finally:
            del self._handshakes[connection]
            if not adopted:
                connection.close()
