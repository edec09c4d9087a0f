"""gRPC. This is the one place that knows of its errors."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from tensorhold._shared import wire
from tensorhold._shared.cards import split_address
from tensorhold._shared.errors import (
    ERROR_OF,
    DeadlineError,
    InvalidArgumentError,
    KernelError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._shared.grpc_options import GRPC_OPTIONS
from tensorhold._transports import Exchange, NotSentError, Transport

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel dials at once, whatever an old one met
    ("grpc.enable_retries", 0),
    ("SingleThreadedUnaryStream", 1),
]
# How gRPC begins the details of a call that never had a connection.
_NEVER_CONNECTED = ("failed to connect", "dns resolution failed", "errors resolving")

_FOREVER = 1e8  # seconds: gRPC overflows on much more

_inherited: list[object] = []


def _credentials(tls: Any) -> grpc.ChannelCredentials:
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    if tls is True:
        return grpc.ssl_channel_credentials()
    try:
        return grpc.ssl_channel_credentials(Path(os.fspath(tls)).read_bytes())
    except (OSError, TypeError) as error:
        raise InvalidArgumentError(f"tls is True, a CA file or gRPC credentials: {error}") from None


class GrpcTransport(Transport):
    name = "grpc"

    def __init__(self, address: str, token: str | None, tls: Any, timeout: float | None) -> None:
        self._address, self._timeout = address, timeout
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        host = split_address(address)[0]
        proxied = not (host in ("localhost", "::1") or host.startswith("127."))
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(proxied))]
        target = f"dns:///{address}"  # or a host named "unix" would be a scheme
        channel = (
            grpc.secure_channel(target, _credentials(tls), options) if tls else grpc.insecure_channel(target, options)
        )
        self.channel = channel
        paths = {method: f"/{wire.SERVICE.full_name}/{name}" for name, method in wire.METHODS.items()}
        # On the wire an upload of one message is a unary call, which needs no thread to feed it.
        self._single: dict[str, Any] = {
            method.name: (channel.unary_stream if method.streams else channel.unary_unary)(path)
            for method, path in paths.items()
        }
        self._streamed: dict[str, Any] = {
            method.name: channel.stream_unary(path) for method, path in paths.items() if method.uploads
        }

    def open(
        self, method: wire.Method, requests: bytes | wire.Stream, *, owned: bool = False, waits: float = 0
    ) -> Exchange:
        timeout = self._timeout + waits if self._timeout and self._timeout + waits < _FOREVER else None
        failures: list[Exception] = []
        invoke, sent = self._single[method.name], requests
        if not isinstance(requests, bytes):
            try:
                first = next(requests)
            except StopIteration as end:
                sent = end.value
            else:
                invoke, sent = self._streamed[method.name], _reporting(first, requests, failures)  # type: ignore[assignment]
        try:
            answer = invoke(sent, timeout, self._metadata)
        except grpc.RpcError as error:
            raise failures[0] if failures else self.translate(method, error) from None
        except ValueError:
            raise UnavailableError("the connection is closed") from None
        return _GrpcExchange(self, method, answer if method.streams else iter((answer,)))

    def close(self) -> None:
        self.channel.close()

    def abandon(self) -> None:
        _inherited.append(self)  # closing or collecting it could wait for threads that only the parent has

    def translate(self, method: wire.Method, error: Any) -> TensorholdError:
        status, details = error.code().name, error.details() or ""
        kind = ERROR_OF.get("UNAVAILABLE" if status == "CANCELLED" else status, TensorholdError)
        if kind is UnavailableError:
            never_connected = details.lower().startswith(_NEVER_CONNECTED)
            return (NotSentError if never_connected else kind)(f"no server answers at {self._address}: {details}")
        if kind is DeadlineError and "deadline exceeded" in details.lower():
            return kind(f"the server did not finish {method.name} within {self._timeout} s")
        if kind is TensorholdError or (kind is KernelError and method.name != "Launch"):
            return TensorholdError(f"{details} ({status})")
        return kind(details)


def _reporting(first: bytes, rest: wire.Stream, failures: list[Exception]) -> Iterator[bytes]:
    """gRPC hides an error in a request iterator, so end without the commit and keep the error."""
    try:
        yield from itertools.chain((first,), wire.each(rest))
    except Exception as error:
        failures.append(error)


class _GrpcExchange(Exchange):
    __slots__ = ("_method", "_responses", "_transport", "fds")

    def __init__(self, transport: GrpcTransport, method: wire.Method, responses: Any) -> None:
        self._transport, self._method, self._responses = transport, method, responses
        self.fds = []

    def __exit__(self, *_: object) -> None:
        self.interrupt()

    def receive(self) -> bytes | None:
        try:
            return next(self._responses, None)
        except grpc.RpcError as error:
            raise self._transport.translate(self._method, error) from None
        except ValueError:
            raise UnavailableError("the connection is closed") from None

    def interrupt(self) -> None:
        if self._method.streams:
            self._responses.cancel()
