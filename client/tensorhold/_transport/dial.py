"""From an address to a transport, by the local socket where that leads to the very same server."""

import math
import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

from tensorhold._common.errors import AuthError, FailedPreconditionError, InvalidArgumentError, UnavailableError
from tensorhold._common.protocol import addresses, discovery, wire
from tensorhold._drivers.blocking import run
from tensorhold._transport import Transport
from tensorhold._transport.unix import UnixTransport
from tensorhold.v1.store_pb2 import InfoResponse

_forbidden_sockets: set[str] = set()


@dataclass(frozen=True)
class Endpoint:
    """`connect`'s arguments."""

    address: str
    token: str | None = field(repr=False)
    tls: Any
    timeout: float | None
    transport: str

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
    if endpoint.transport not in ("auto", "grpc", "local"):
        raise InvalidArgumentError(f"transport is 'auto', 'grpc' or 'local', not {transport!r}")
    if endpoint.is_path and endpoint.transport == "grpc":
        raise InvalidArgumentError(f"{text} is a local socket, and gRPC needs a host:port")
    return endpoint


def dial(endpoint: Endpoint, deadline: float) -> tuple[Transport, InfoResponse]:
    """It blocks, as looking up a name and importing gRPC do."""
    if endpoint.is_path:
        return _greeted(UnixTransport(endpoint.address, endpoint.timeout), deadline)
    found = discovery.find_server(endpoint.address)
    if found and endpoint.transport != "grpc" and os.path.exists(found.socket):
        return _greeted(UnixTransport(found.socket, endpoint.timeout), deadline)

    from tensorhold._transport.grpc import GrpcTransport  # a client on the same host never loads gRPC

    token = (endpoint.token or (found and found.token) or os.environ.get("TENSORHOLD_TOKEN", "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise AuthError("the token has characters other than printable ASCII")
    address = found.address if found and not endpoint.tls else endpoint.address
    try:
        remote, info = _greeted(GrpcTransport(address, token, endpoint.tls, endpoint.timeout), deadline)
    except AuthError:
        if found is None and discovery.find_server(endpoint.address):  # the server started just now
            return dial(endpoint, deadline)
        raise
    if endpoint.transport == "grpc":
        return remote, info
    local = _same_server(info, endpoint, deadline)
    if local or endpoint.transport == "local":
        run(remote.close())
    if not local and endpoint.transport == "local":
        raise FailedPreconditionError(f"the socket of the server at {address}, {info.socket!r}, is not within reach")
    return local or remote, info


def _greeted(transport: Transport, deadline: float) -> tuple[Transport, InfoResponse]:
    try:
        return transport, run(transport.call(wire.METHODS["Info"], b"", deadline))
    except BaseException:
        run(transport.close())
        raise


def _same_server(info: InfoResponse, endpoint: Endpoint, deadline: float) -> Transport | None:
    """Its socket's path may exist here and yet belong to another server, so ask that one who it is."""
    if sys.platform != "linux" or not os.path.exists(info.socket):
        return None
    try:
        local, found = _greeted(UnixTransport(info.socket, endpoint.timeout), deadline)
    except UnavailableError:
        return None
    except AuthError as error:
        if endpoint.transport == "local":
            raise
        if info.socket not in _forbidden_sockets:
            _forbidden_sockets.add(info.socket)
            warnings.warn(f"tensorhold will copy over gRPC, since {error}", stacklevel=2)
        return None
    if found.instance == info.instance:
        return local
    run(local.close())
    return None
