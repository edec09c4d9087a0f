"""From an address to the fastest transport that leads to the very server at that address."""

import math
import os
import socket
import sys
import warnings
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from tensorhold._common.errors import (
    AuthError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
)
from tensorhold._common.protocol import addresses, discovery, wire
from tensorhold._common.version import VERSION
from tensorhold._drivers.blocking import run
from tensorhold._transport import Transport
from tensorhold._transport.unix import UnixTransport
from tensorhold.v1.store_pb2 import DataPort, InfoRequest, InfoResponse

# How long "auto" gives the data port to be reached and then to prove itself: a multiple of the time that gRPC took to
# connect and answer, which is several round trips, and at least so many seconds.
_CONNECT_LIMIT, _HANDSHAKE_LIMIT = (2, 0.02), (5, 0.25)
_MOST_ADDRESSES = 4
_SAME_HOST = "the server is on this host"
_NOT_IN_REACH = "the server's local socket is not within reach, and its data port is"
_FURTHER_TOKEN = "the local socket takes no token, and this is a further one"

# As `token`: the one that this user's server at that address made, or else none. The environment's is not sent.
DISCOVERED_TOKEN = "<discovered>"

_forbidden_sockets: set[str] = set()


@dataclass(frozen=True)
class Endpoint:
    """`connect`'s arguments."""

    address: str
    token: str | None = field(repr=False)
    tls: Any
    timeout: float | None
    transport: str  # also "network", between servers: the data port if it answers in any time, and else gRPC

    @property
    def is_path(self) -> bool:
        return "/" in self.address


def make_endpoint(address: Any, token: str | None, tls: Any, timeout: float | None, transport: str) -> Endpoint:
    if not isinstance(address, str | os.PathLike | None) or not isinstance(token, str | None):
        raise InvalidArgumentError("the address and the token are strings, as in connect('host:7420', token='...')")
    text = os.fspath(address or os.environ.get("TENSORHOLD_ADDRESS") or "localhost").strip()
    if "://" in text and not text.startswith("unix:"):
        raise InvalidArgumentError(f"write the address {text!r} with no scheme, and choose TLS with tls=")
    if isinstance(address, os.PathLike) or "/" in text or text.endswith(".sock"):
        text = os.path.abspath(os.path.expanduser(text.removeprefix("unix://").removeprefix("unix:")))
    else:
        text = addresses.join_address(*addresses.split_address(text))
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidArgumentError(f"timeout is a positive number of seconds or None, not {timeout}")
    endpoint = Endpoint(text, token, tls, None if timeout == math.inf else timeout, str(transport).lower())
    if endpoint.transport not in ("auto", "grpc", "local", "tcp"):
        raise InvalidArgumentError(f"transport is 'auto', 'local', 'tcp' or 'grpc', not {transport!r}")
    if endpoint.is_path and endpoint.transport in ("grpc", "tcp"):
        raise InvalidArgumentError(f"{text} is a local socket, and {endpoint.transport} needs a host:port")
    return endpoint


def dial(endpoint: Endpoint, deadline: float) -> tuple[Transport, InfoResponse]:
    """It blocks, as looking up a name and importing gRPC do."""
    wanted = endpoint.transport
    if endpoint.is_path:
        return _greeted(UnixTransport(endpoint.address, endpoint.timeout), deadline, "the address is its socket")
    found = discovery.find_server(endpoint.address)
    token = _token(endpoint.token, found)
    # The local socket is trusted with everything, so it would lift a further token's limits.
    may_be_local = wanted == "local" or (wanted == "auto" and not token.startswith(discovery.FURTHER_TOKEN_MARK))
    if found and may_be_local and os.path.exists(found.socket):
        return _greeted(UnixTransport(found.socket, endpoint.timeout), deadline, _SAME_HOST)

    from tensorhold._transport.grpc import GrpcTransport  # a client on the same host never loads gRPC

    if not (token.isascii() and token.isprintable()):
        raise AuthError("the token has characters other than printable ASCII")
    address = found.address if found and not endpoint.tls else endpoint.address
    started, request = monotonic(), InfoRequest(ticket=wanted not in ("grpc", "local"))
    try:
        remote, info = _greeted(
            GrpcTransport(address, token, endpoint.tls, endpoint.timeout), deadline, request=request
        )
    except AuthError as error:
        if found is None and discovery.find_server(endpoint.address):  # the server started just now
            return dial(endpoint, deadline)
        if found and not endpoint.token and token.startswith(discovery.FURTHER_TOKEN_MARK):
            raise AuthError(f"{error}. It is from TENSORHOLD_TOKEN: unset that to use the server's own") from None
        raise
    try:
        chosen = remote if wanted == "grpc" else _faster(remote, info, endpoint, deadline, monotonic() - started)
    except BaseException:
        run(remote.close())
        raise
    if chosen is not remote:
        run(remote.close())
    return chosen, info


def _token(given: str | None, found: discovery.DiscoveryFile | None) -> str:
    """A further token in the environment comes before the server's own, which would lift its limits."""
    own = (found and found.token) or ""
    if given:
        return own if given == DISCOVERED_TOKEN else given.strip()
    variable = os.environ.get("TENSORHOLD_TOKEN", "").strip()
    return variable if variable.startswith(discovery.FURTHER_TOKEN_MARK) else own or variable


def _faster(
    remote: Transport, info: InfoResponse, endpoint: Endpoint, deadline: float, grpc_seconds: float
) -> Transport:
    """The local socket, else the data port, else `remote` with the reason why."""
    wanted = endpoint.transport
    may_be_local = wanted == "local" or (wanted == "auto" and not info.HasField("token"))
    if may_be_local and (local := _same_server(info, endpoint, deadline)):
        return local
    if wanted == "local":
        raise FailedPreconditionError(
            f"the socket of the server at {remote.address}, {info.socket!r}, is not within reach"
        )
    if obstacle := _obstacle_to_tcp(info.data_port, endpoint):
        if wanted == "tcp":
            raise FailedPreconditionError(f"cannot use tcp with the server at {remote.address}: {obstacle}")
        remote.reason = obstacle
        return remote
    try:
        tcp = _tcp(remote.address, info.data_port, endpoint, deadline, grpc_seconds)
    except UnavailableError as error:
        if wanted == "tcp":
            raise
        remote.reason = str(error)
        return remote
    if wanted == "auto":
        tcp.reason = _NOT_IN_REACH if may_be_local else _FURTHER_TOKEN
    return tcp


def _obstacle_to_tcp(port: DataPort, endpoint: Endpoint) -> str | None:
    if sys.platform != "linux":
        return "the client's tcp transport needs Linux"
    if not port.ticket:
        return "the server has no data port"
    if endpoint.tls and not port.certificate_sha256:
        return "a proxy in front of the server speaks TLS, and the data port does not"
    if endpoint.transport == "tcp" or port.certificate_sha256 or port.loopback == (own := discovery.loopback_id()):
        return None
    # Without TLS, a stranger on this host could relay the handshake, and then read what a tunnel was meant to protect.
    if port.only_loopback:
        return "the data port listens only on the loopback of the server's own host"
    same_kernel = port.loopback.partition("/")[0] == own.partition("/")[0]  # as with a container's published ports
    if addresses.is_loopback(addresses.split_address(endpoint.address)[0]) and not same_kernel:
        return "the address leads through a tunnel to another host"
    return None


def _tcp(address: str, port: DataPort, endpoint: Endpoint, deadline: float, grpc_seconds: float) -> Transport:
    from tensorhold._transport.grpc.channel import is_proxied
    from tensorhold._transport.tcp import CONNECT_SECONDS, TcpTransport

    host = addresses.split_address(address)[0]
    limits = [CONNECT_SECONDS] * 2
    if endpoint.transport == "auto":
        if is_proxied(host):
            raise UnavailableError("the environment names a proxy for the server's host")
        limits = [max(times * grpc_seconds, least) for times, least in (_CONNECT_LIMIT, _HANDSHAKE_LIMIT)]
    try:
        places = socket.getaddrinfo(host, port.port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise UnavailableError(f"cannot look up {host}: {error.strerror}") from None
    causes = []
    for family, *_, ip in places[:_MOST_ADDRESSES]:
        transport = TcpTransport(address, endpoint.timeout, family, ip, port)
        try:
            run(transport.connect_within(*(min(limit, (deadline - monotonic()) / 2) for limit in limits)))
        except (UnavailableError, OutOfMemoryError) as error:
            causes.append(str(error))
            continue
        return transport
    raise UnavailableError(causes[-1])


def _greeted(
    transport: Transport, deadline: float, reason: str = Transport.reason, request: InfoRequest | None = None
) -> tuple[Transport, InfoResponse]:
    transport.reason = reason
    try:
        serialized = request.SerializeToString() if request else b""
        info = run(transport.call(wire.METHODS["Info"], serialized, deadline))
        # Protobuf passes over fields that it does not know, so that release would take an append for an overwrite.
        if not info.server_version:
            raise FailedPreconditionError(
                f"the server at {transport.address} runs tensorhold 0.1.0, which would misread the requests of this "
                f"client, {VERSION}. Upgrade the server and restart it, or use a client of 0.1.0"
            )
        return transport, info
    except BaseException:
        run(transport.close())
        raise


def _same_server(info: InfoResponse, endpoint: Endpoint, deadline: float) -> Transport | None:
    """Its socket's path may exist here and yet belong to another server, so ask that one who it is."""
    if sys.platform != "linux" or not os.path.exists(info.socket):
        return None
    try:
        local, found = _greeted(UnixTransport(info.socket, endpoint.timeout), deadline, _SAME_HOST)
    except (UnavailableError, FailedPreconditionError):
        return None
    except AuthError as error:
        if endpoint.transport == "local":
            raise
        if info.socket not in _forbidden_sockets:
            _forbidden_sockets.add(info.socket)
            warnings.warn(f"tensorhold will copy over the network, since {error}", stacklevel=2)
        return None
    if found.instance == info.instance:
        return local
    run(local.close())
    return None
