"""gRPC's standard health service. It needs no token, so it bounds what a stranger can make it hold."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.protocol import wire

SERVICE = "grpc.health.v1.Health"

_OURS = ("", wire.SERVICE.full_name)
_READ_SECONDS, _REQUEST_BYTES = 2.0, 1024
_WATCHERS = 256


class Health:
    """grpcio's own servicer would read any number of requests of any size, and its watches would outlast a stop."""

    def __init__(self) -> None:
        self.serving = True
        self._reading = threading.Lock()
        self._watchers: set[Callable[[], None]] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        write: Any = HealthCheckResponse.SerializeToString
        methods: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, response_serializer=write),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, response_serializer=write),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def stop_serving(self) -> None:
        self.serving = False
        for wake in list(self._watchers):
            wake()

    def _status(self) -> HealthCheckResponse:
        return HealthCheckResponse(status="SERVING" if self.serving else "NOT_SERVING")

    def _check(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> HealthCheckResponse:
        if not self._asks_about_us(requests, context):
            context.abort(grpc.StatusCode.NOT_FOUND, f'the services are "" and "{wire.SERVICE.full_name}"')
        return self._status()

    def _watch(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[HealthCheckResponse]:
        known = self._asks_about_us(requests, context)
        over = threading.Event()
        self._watchers.add(over.set)
        try:
            stays = len(self._watchers) <= _WATCHERS and context.add_callback(over.set)
            first = self._status()
            yield first if known else HealthCheckResponse(status="SERVICE_UNKNOWN")
            if stays and first.status == HealthCheckResponse.SERVING:
                over.wait()
                if known:
                    yield self._status()
        finally:
            self._watchers.discard(over.set)

    def _asks_about_us(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bool:
        """Whether the request names one of our services.

        Only one request is read at a time, which bounds the memory that strangers can take. A call that cannot have its
        turn soon is answered for the whole server.
        """
        if not self._reading.acquire(timeout=0.05):
            return True
        try:
            with _cancelled_after(_READ_SECONDS, context):
                request = next(requests, b"")
            return len(request) <= _REQUEST_BYTES and wire.decode(HealthCheckRequest, request).service in _OURS
        except (grpc.RpcError, InvalidArgumentError):
            return False
        finally:
            self._reading.release()


@contextmanager
def _cancelled_after(seconds: float, context: grpc.ServicerContext) -> Iterator[None]:
    timer = threading.Timer(seconds, context.cancel)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
