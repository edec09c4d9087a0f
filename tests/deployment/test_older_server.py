"""A server of 0.1.0 would pass over the fields that it does not know, and so take an append for an overwrite."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2, store_pb2_grpc


class FirstRelease(store_pb2_grpc.TensorStoreServiceServicer):
    def Info(self, request, context):
        return store_pb2.InfoResponse(version=1)  # with no `server_version`


@pytest.fixture
def address():
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        store_pb2_grpc.add_TensorStoreServiceServicer_to_server(FirstRelease(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


@pytest.mark.parametrize("wanted", ["auto", "grpc"])
def test_a_server_of_the_first_release_is_refused(address, wanted):
    with pytest.raises(th.FailedPreconditionError, match=r"runs tensorhold 0\.1\.0.*Upgrade the server"):
        th.connect(address, transport=wanted)
