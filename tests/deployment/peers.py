"""Clients that speak the protocol by hand, so that they can also break it, and servers with a fault built in."""

import socket
import struct
import subprocess
import sys
import textwrap

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tensorhold._common.protocol import discovery
from tensorhold.v1 import store_pb2 as pb
from tests.servers import Server

MORE, LAST, ERROR = range(3)
METHODS = {method.name: method.index for method in pb.DESCRIPTOR.services_by_name["TensorStoreService"].methods}


class PatchedServer(Server):
    """Runs some code of the test's before `serve`."""

    def __init__(self, patch, *options):
        super().__init__(*options)
        self._code = textwrap.dedent(patch) + "\nfrom tensorhold_server.__main__ import main; main()"

    def launch(self):
        command = [sys.executable, "-c", self._code, "serve", "--listen", self.address, *self.options]
        self.process = subprocess.Popen(command, env=self.env, stdout=self._log, stderr=self._log)
        return self.process


def channel(server, *options):
    return grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1), *options])


def bearer(server):
    return (("authorization", f"Bearer {discovery.find_server(server.address).token}"),)


def health(channel, service=""):
    response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=20)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


def local_connection(server):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(20)
    connection.connect(discovery.find_server(server.address).socket)
    return connection


def frame(kind, method, message):
    body = message.SerializeToString()
    return struct.pack("<BBHI", kind, METHODS[method], 0, len(body)) + body


def rest_of(connection):
    """All that the server sends before it hangs up."""
    with connection.makefile("rb") as file:
        return file.read()


def declaration(name, nbytes, **fields):
    array = {"name": name, "spec": {"dtype": "D_TYPE_UINT8", "shape": [nbytes]}}
    return pb.CopyFromHostRequest(arrays=[array], **fields)


def pinned(store):
    return store.info().devices["cpu"].pinned
