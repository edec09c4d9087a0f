import grpc
import pytest

from tensorhold._common.protocol.discovery import find_server
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub


class Client:
    """Written from the .proto files alone, with gRPC's defaults."""

    def __init__(self, channel, token):
        self.channel, self.metadata = channel, [("authorization", f"Bearer {token}")]
        self.stub = TensorStoreServiceStub(channel)

    def __call__(self, method, *requests):
        request = iter(requests) if method == "CopyFromHost" else requests[0]
        response = getattr(self.stub, method)(request, metadata=self.metadata)
        return list(response) if method in ("CopyToHost", "Reduce") else response


@pytest.fixture
def raw(local_store):
    with grpc.insecure_channel(local_store.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield Client(channel, find_server(local_store.address).token)
