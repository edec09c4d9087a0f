"""A gRPC channel: where it leads, its options, and the meaning of its errors."""

import os
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from tensorhold._common.errors import (
    ERROR_OF,
    DeadlineError,
    InvalidArgumentError,
    KernelError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.addresses import is_loopback, split_address
from tensorhold._common.protocol.grpc_options import GRPC_OPTIONS
from tensorhold._common.system import relay
from tensorhold._common.system.finalizers import Finalizer, step
from tensorhold._transport import UPLOAD, NotSentError, timed_out

INFO = wire.METHODS["Info"]

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel dials at once, whatever an old one met
    ("grpc.enable_retries", 0),
]
_READY = grpc.ChannelConnectivity.READY.value[0]
_FOREVER = 1e8  # seconds: gRPC overflows on much more
_CLOCK_SLACK = 0.005  # seconds: gRPC rounds a deadline, and keeps it by another clock


def credentials_of(tls: Any) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    tls = tls() if callable(tls) else tls  # afresh at each dial, since a certificate may have been renewed
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    if tls is True:
        return grpc.ssl_channel_credentials()
    try:
        return grpc.ssl_channel_credentials(Path(os.fspath(tls)).read_bytes())
    except (OSError, TypeError) as error:
        raise InvalidArgumentError(f"tls is True, a CA file or gRPC credentials: {error}") from None


def is_proxied(host: str) -> bool:
    """Whether the environment has gRPC reach the host through an HTTP proxy."""
    if is_loopback(host) or not any(os.environ.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http")):
        return False
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112 (as gRPC spells them)
    return not proxy_bypass_environment(host, {"no": exempt})


@cache
def _keep_grpc_running() -> object:
    """A channel that never connects, and is never closed.

    Soon after its last channel has closed, gRPC shuts down on a thread of its own. A child that is forked meanwhile
    inherits a held lock, and hangs at its first call. A running gRPC prepares for a fork, unless it is told not to.
    """
    prepares = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() not in ("0", "f", "false", "n", "no")
    return grpc.insecure_channel("dns:///localhost") if prepares else None


def open_channel(address: str, credentials: grpc.ChannelCredentials | None, *more: tuple[str, int]) -> Any:
    """It connects at its first call."""
    _keep_grpc_running()
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(split_address(address)[0]))), *more]
    target = f"dns:///{address}"  # or a host named "unix" would be a scheme
    return grpc.secure_channel(target, credentials, options) if credentials else grpc.insecure_channel(target, options)


class GrpcTarget(NamedTuple):
    address: str
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str]] | None
    timeout: float | None

    def options(self, deadline: float) -> dict[str, Any]:
        """For a stub."""
        timeout = deadline - time.monotonic()
        return {"timeout": timeout if timeout < _FOREVER else None, "metadata": self.metadata}

    def translate(self, error: Any, method: wire.Method, deadline: float, *, sent: bool = True) -> TensorholdError:
        """gRPC does not say whether a failed call was ever sent. So before a write, a channel that is not connected
        makes a harmless call, and a failure of that one is translated with `sent=False`.
        """
        status, details = error.code().name, error.details() or ""
        kind = ERROR_OF.get("UNAVAILABLE" if status == "CANCELLED" else status, TensorholdError)
        trailers = [key for key, _ in error.trailing_metadata() or ()]
        for marked, trailer in wire.ERROR_TRAILERS.items():
            if trailer in trailers:
                return marked(details)
        if kind is UnavailableError:
            refused = wire.NOT_RUN_TRAILER in trailers
            return (kind if sent and not refused else NotSentError)(f"no server answers at {self.address}: {details}")
        if kind is DeadlineError and time.monotonic() > deadline - _CLOCK_SLACK:  # and not that of a wait
            return timed_out(method, self.timeout)
        if kind is TensorholdError or (kind is KernelError and method.name != "Launch"):
            return TensorholdError(f"{details} ({status})")
        return kind(details)


class Channel:
    def __init__(self, target: GrpcTarget, *options: tuple[str, int]) -> None:
        self.target = target
        self.grpc = channel = open_channel(target.address, target.credentials, *options)
        self._finalizer = Finalizer(step(relay.poster(), channel.close))  # grpcio never closes a dropped one
        paths = {name: f"/{wire.SERVICE.full_name}/{name}" for name in wire.METHODS}
        self.stubs: dict[str, Any] = {
            name: (channel.unary_stream if wire.METHODS[name].streams else channel.unary_unary)(path)
            for name, path in paths.items()
        }
        self._streaming_upload = channel.stream_unary(paths[UPLOAD.name])

    def stub_for(self, method: wire.Method, requests: bytes | Iterator[bytes]) -> Any:
        """On the wire an upload of one message is a unary call, which needs no thread to feed it."""
        return self.stubs[method.name] if isinstance(requests, bytes) else self._streaming_upload

    def is_connected(self) -> bool:
        """grpcio's public way to learn this would keep a thread polling."""
        return bool(self.grpc._channel.check_connectivity_state(False) == _READY)
