"""The gRPC door: complete, and open to any language."""

import hmac
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import grpc

from tensorhold._shared import limits, wire
from tensorhold._shared.cards import join_address
from tensorhold._shared.errors import (
    STATUS_OF,
    AuthError,
    FailedPreconditionError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._shared.grpc_options import GRPC_OPTIONS, KEEPALIVE_MS
from tensorhold_server.doors.workers import Workers
from tensorhold_server.service import Call, Store, serve

_DETAIL_BYTES = 2000  # escaped, they must stay under gRPC's 8 KB for metadata

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
]


class _GrpcCall(Call):
    __slots__ = ("_context", "_requests", "_woken")
    lends = False

    def __init__(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> None:
        super().__init__()
        self._requests, self._context = requests, context

    def receive(self) -> bytes | None:
        try:
            return next(self._requests, None)
        except grpc.RpcError:
            raise UnavailableError("the client went away") from None

    def waker(self) -> Callable[[], None]:
        self._woken = threading.Event()
        self._context.add_callback(self._woken.set)
        return self._woken.set

    def sleep(self, timeout: float | None) -> None:
        if self._context.is_active():
            self._woken.wait(timeout)
            self._woken.clear()
        if not self._context.is_active():
            raise UnavailableError("the client went away")


class GrpcDoor:
    """Binds at once, and serves from `start`."""

    def __init__(self, store: Store, host: str, port: int) -> None:
        self._store = store
        self._authorization: bytes | None = None
        self._server = grpc.server(Workers(), options=_OPTIONS)  # type: ignore[arg-type]  # it only submits
        handlers = {name: self._handler(method) for name, method in wire.METHODS.items()}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)])
        address = join_address(host, port)
        try:
            self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise FailedPreconditionError(
                f"cannot listen on {address}: another program is using it, or it is not this host's address"
            ) from None

    def start(self, token: str | None) -> None:
        self._authorization = None if token is None else token.encode()
        self._server.start()

    def stop(self, grace: float) -> None:
        self._server.stop(grace).wait()

    def _handler(self, method: wire.Method) -> "grpc.RpcMethodHandler[Any, Any]":
        if method.streams:
            return grpc.unary_stream_rpc_method_handler(partial(self._responses, method))
        kind = grpc.stream_unary_rpc_method_handler if method.uploads else grpc.unary_unary_rpc_method_handler
        return kind(lambda request, context: next(self._responses(method, request, context)))

    def _responses(self, method: wire.Method, request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            self._authenticate(context)
            call = _GrpcCall(request if method.uploads else iter((request,)), context)
            last = yield from serve(self._store, method, call)
        except TensorholdError as error:
            _abort(context, error)
        yield last

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        if self._authorization is None:
            return
        for key, value in context.invocation_metadata():
            if key == "authorization":
                scheme, _, token = str(value).partition(" ")
                if scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._authorization):
                    return
                raise AuthError("the token is not this server's. `tensorhold token` prints it on the server's host")
        raise AuthError(
            "this server needs a token: pass token= or set TENSORHOLD_TOKEN. `tensorhold token` prints it on "
            "the server's host"
        )


def _abort(context: grpc.ServicerContext, error: TensorholdError) -> NoReturn:
    details = str(error).encode(errors="backslashreplace")[:_DETAIL_BYTES].decode(errors="ignore")
    context.abort(grpc.StatusCode[STATUS_OF[type(error)]], details)
