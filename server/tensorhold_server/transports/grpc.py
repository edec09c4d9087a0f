"""The gRPC transport: complete, and open to any language."""

import hmac
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc

from tensorhold._common import limits
from tensorhold._common.errors import (
    AuthError,
    DeadlineError,
    FailedPreconditionError,
    OutOfMemoryError,
    TensorholdError,
    UnavailableError,
    status_of,
)
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.discovery import FURTHER_TOKEN_MARK
from tensorhold._common.protocol.grpc_options import GRPC_OPTIONS, KEEPALIVE_MS
from tensorhold_server.auth.token import Token
from tensorhold_server.process.alarm import Alarm, LeaseClock
from tensorhold_server.process.peers import Peer
from tensorhold_server.service import Call, Serve, ServerState
from tensorhold_server.transports import reflection
from tensorhold_server.transports.access import Port
from tensorhold_server.transports.call_threads import CallThreads
from tensorhold_server.transports.health import Health

log = logging.getLogger(__name__)

_PENDING_CALLS = 16384
_LAST_RESPONSE_SECONDS = 1.0
_DETAIL_BYTES = 2000  # of an error's text. Once escaped, it must stay under gRPC's 8 KB limit for metadata

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # otherwise a second server could bind the same port unnoticed
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server_handshake_timeout_ms", KEEPALIVE_MS),
    # By default gRPC cancels calls at random, health checks among them, once a burst has 1000 waiting to start.
    ("grpc.server.max_pending_requests", _PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
]


class _GrpcCall(Call):
    __slots__ = ("_deadline", "_requests", "_woken", "context", "due")
    transport, gives_tickets = "grpc", True

    def __init__(self, requests: Iterator[bytes], context: grpc.ServicerContext, deadline: Callable[[], float]) -> None:
        super().__init__()
        self._requests, self.context, self._deadline = requests, context, deadline
        self._woken: threading.Event | None = None
        self.due = math.inf  # when the client must have sent or taken the message that the server waits on

    def receive(self) -> bytes | None:
        self.due = self._deadline()
        try:
            return next(self._requests, None)
        except grpc.RpcError:
            raise UnavailableError("the client went away") from None
        finally:
            self.due = math.inf

    def peer(self) -> Peer:
        """gRPC writes an address as "ipv4:10.0.0.5:41234" or "ipv6:%5B::1%5D:41234"."""
        return Peer(0, unquote(self.context.peer()).partition(":")[2].rpartition(":")[0].strip("[]"))

    def paced(self, responses: Iterator[bytes]) -> Iterator[bytes]:
        for response in responses:
            self.due = self._deadline()
            yield response
            self.due = math.inf

    def waker(self) -> Callable[[], None]:
        if self._woken is None:
            self._woken = threading.Event()
            self.context.add_callback(self._woken.set)
        return self._woken.set

    def sleep(self, timeout: float | None) -> None:
        assert self._woken is not None
        self.check()
        self._woken.wait(timeout)
        self._woken.clear()
        self.check()

    def check(self) -> None:
        if self.context.time_remaining() == 0:  # gRPC may not have ended the call yet
            raise DeadlineError("deadline exceeded")
        if not self.context.is_active():
            raise UnavailableError("the client went away")


class GrpcListener:
    """The gRPC server. It binds its port when it is made, and answers calls after `start`."""

    def __init__(self, store: ServerState, port: Port, credentials: grpc.ServerCredentials | None) -> None:
        self._store = store
        self._authorization: bytes | None = None
        self._calls: set[_GrpcCall] = set()
        self._clock, self._stalls = LeaseClock(store.settings.lease), Alarm("stalls", self._cancel_stalled)
        self._health = Health()
        self._server = server = grpc.server(CallThreads(), options=_OPTIONS)  # type: ignore[arg-type]  # it only submits
        handlers = {name: self._handler(method) for name, method in wire.METHODS.items()}
        ours = grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)
        server.add_generic_rpc_handlers([ours, self._health.handler(), *reflection.handlers(self._reflect)])
        try:
            number = (
                server.add_secure_port(str(port), credentials) if credentials else server.add_insecure_port(str(port))
            )
        except RuntimeError:
            raise FailedPreconditionError(f"cannot listen on {port}: {port.obstacle()}") from None
        self.port = port._replace(number=number)

    def start(self, serve: Serve, token: str | None, on_refusal: Callable[[str, TensorholdError], None] | None) -> None:
        """`on_refusal` is told the method of each call that is refused for its token or the limit on calls."""
        self._serve, self._on_refusal = serve, on_refusal
        self._authorization = None if token is None else token.encode()
        self._server.start()

    def refuse_new_calls(self) -> None:
        self._health.stop_serving()

    def stop(self, grace: float) -> None:
        """Give the calls under way some time to finish, while health checks are still answered."""
        deadline = time.monotonic() + grace
        while self._calls and time.monotonic() < deadline:
            time.sleep(0.01)
        self._server.stop(_LAST_RESPONSE_SECONDS).wait()

    def _handler(self, method: wire.Method) -> "grpc.RpcMethodHandler[Any, Any]":
        """Every request is taken as a stream, or gRPC would read all of it before its token is checked."""
        if method.streams:
            return grpc.stream_stream_rpc_method_handler(partial(self._responses, method))
        return grpc.stream_unary_rpc_method_handler(
            lambda requests, context: next(self._responses(method, requests, context))
        )

    def _responses(
        self, method: wire.Method, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        call = _GrpcCall(requests, context, self._stall_deadline)
        try:
            self._admit(call, method.name)
            responses = wire.each(self._serve(self._store, method, call))
            # A client that stops reading is cancelled, to free its buffers. A Watch is exempt: it holds no buffers, and
            # is told later that it has missed commits.
            yield from call.paced(responses) if method.streams and method.name != "Watch" else responses
        except TensorholdError as error:
            _abort(context, error)
        finally:
            self._dismiss(call)

    def _reflect(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        call = _GrpcCall(requests, context, self._stall_deadline)
        try:
            self._admit(call, "ServerReflectionInfo")
            yield from reflection.answer(requests, context)
        except TensorholdError as error:
            _abort(context, error)
        finally:
            self._dismiss(call)

    def _admit(self, call: _GrpcCall, method: str) -> None:
        if not self._health.serving:
            call.context.set_trailing_metadata(((wire.NOT_RUN_TRAILER, "1"),))
            raise UnavailableError("failed to connect: the server is stopping")
        try:
            call.token = self._authenticate(call.context)
            # Renew and Info are exempt, so that owned tensors do not expire and operators can still look.
            if len(self._calls) >= limits.GRPC_CALLS and method not in ("Renew", "Info"):
                raise OutOfMemoryError(f"the server has {limits.GRPC_CALLS} gRPC calls open, which is its limit")
        except TensorholdError as error:
            if self._on_refusal:
                self._on_refusal(method, error)
            raise
        self._calls.add(call)
        if call.token:
            call.token.on_revoke(call.context.cancel)

    def _dismiss(self, call: _GrpcCall) -> None:
        self._calls.discard(call)
        if call.token:
            call.token.forget(call.context.cancel)

    def _stall_deadline(self) -> float:
        due = self._clock.now() + self._store.settings.lease
        self._stalls.by(self._clock.next_reading(due))
        return due

    def _cancel_stalled(self) -> None:
        now = self._clock.now()
        for call in list(self._calls):
            if call.due > now:
                self._stalls.by(self._clock.next_reading(call.due))
            else:
                log.warning("dropped a stalled transfer", extra={"door": "grpc", "peer": call.context.peer()})
                call.due = math.inf
                call.context.cancel()

    def _authenticate(self, context: grpc.ServicerContext) -> Token | None:
        """The caller's further token, or None if it may do everything."""
        if self._authorization is None:
            return None
        for key, value in context.invocation_metadata():
            if key == "authorization":
                scheme, _, secret = str(value).partition(" ")
                if scheme.lower() == "bearer":
                    if hmac.compare_digest(secret.encode(), self._authorization):
                        return None
                    if token := self._store.tokens.with_secret(secret):
                        token.check_valid()
                        return token
                if secret.startswith(FURTHER_TOKEN_MARK):
                    raise AuthError("the token has been revoked, or is not this server's")
                raise AuthError("the token is not this server's. `tensorhold token` prints it on the server's host")
        raise AuthError(
            "this server needs a token: pass token= or set TENSORHOLD_TOKEN. `tensorhold token` prints it on "
            "the server's host"
        )


def _abort(context: grpc.ServicerContext, error: TensorholdError) -> NoReturn:
    details = str(error).encode(errors="backslashreplace")[:_DETAIL_BYTES].decode(errors="ignore")
    if trailer := wire.ERROR_TRAILERS.get(type(error)):
        context.set_trailing_metadata(((trailer, "1"),))
    context.abort(grpc.StatusCode[status_of(error)], details)
