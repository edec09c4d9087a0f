"""What gRPC's blocking and asyncio channels share: where they lead, their options, and the meaning of their errors."""

import os
import time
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
from tensorhold._common.protocol.addresses import split_address
from tensorhold._common.protocol.grpc_options import GRPC_OPTIONS
from tensorhold._transport import NotSentError, timed_out

INFO = wire.METHODS["Info"]

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel dials at once, whatever an old one met
    ("grpc.enable_retries", 0),
    ("SingleThreadedUnaryStream", 1),
]
_FOREVER = 1e8  # seconds: gRPC overflows on much more
_CLOCK_SLACK = 0.005  # seconds: gRPC rounds a deadline, and keeps it by another clock


def credentials_of(tls: Any) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    if tls is True:
        return grpc.ssl_channel_credentials()
    try:
        return grpc.ssl_channel_credentials(Path(os.fspath(tls)).read_bytes())
    except (OSError, TypeError) as error:
        raise InvalidArgumentError(f"tls is True, a CA file or gRPC credentials: {error}") from None


def open_channel(address: str, credentials: grpc.ChannelCredentials | None, api: Any = grpc) -> Any:
    """`api` is `grpc` or `grpc.aio`. The channel connects at its first call."""
    host = split_address(address)[0]
    proxied = not (host in ("localhost", "::1") or host.startswith("127."))
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(proxied))]
    target = f"dns:///{address}"  # or a host named "unix" would be a scheme
    return api.secure_channel(target, credentials, options) if credentials else api.insecure_channel(target, options)


def path_of(method: wire.Method) -> str:
    return f"/{wire.SERVICE.full_name}/{method.name}"


def stubs_of(channel: Any) -> dict[str, Any]:
    """For calls of one request. On the wire an upload of one message is such a call, and needs no thread to feed it."""
    return {
        name: (channel.unary_stream if method.streams else channel.unary_unary)(path_of(method))
        for name, method in wire.METHODS.items()
    }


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
        if kind is UnavailableError:
            refused = any(key == wire.NOT_RUN_TRAILER for key, _ in error.trailing_metadata() or ())
            return (kind if sent and not refused else NotSentError)(f"no server answers at {self.address}: {details}")
        if kind is DeadlineError and time.monotonic() > deadline - _CLOCK_SLACK:  # and not that of a wait
            return timed_out(method, self.timeout)
        if kind is TensorholdError or (kind is KernelError and method.name != "Launch"):
            return TensorholdError(f"{details} ({status})")
        return kind(details)
