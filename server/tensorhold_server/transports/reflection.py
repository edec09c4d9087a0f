"""gRPC's standard reflection service, by which tools such as grpcurl need no proto files."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from tensorhold._common.protocol import wire
from tensorhold_server.transports import health

_Behaviour = Callable[[Iterator[Any], grpc.ServicerContext], Iterator[Any]]

_SERVICER = reflection.ReflectionServicer([wire.SERVICE.full_name, health.SERVICE, reflection.SERVICE_NAME])
answer: _Behaviour = _SERVICER.ServerReflectionInfo


def handlers(behaviour: _Behaviour) -> list[grpc.GenericRpcHandler]:
    """Both versions of the service, whose messages are the same on the wire."""
    method = grpc.stream_stream_rpc_method_handler(
        behaviour, ServerReflectionRequest.FromString, ServerReflectionResponse.SerializeToString
    )
    services = (f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha"))
    return [grpc.method_handlers_generic_handler(service, {"ServerReflectionInfo": method}) for service in services]
