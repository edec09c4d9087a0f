"""Clients that speak the protocol by hand, so that they can also break it, and servers with a fault built in."""

import contextlib
import hmac
import os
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


def dial(port):
    return socket.create_connection(("127.0.0.1", port), 20)


def admitted(port, ticket=None, key=None):
    """A connection that has made the handshake by hand."""
    connection, ours = dial(port.port), os.urandom(16)
    connection.sendall(b"tnsrhld1" + (ticket or port.ticket) + ours)
    theirs = connection.recv(48)[:16]
    connection.sendall(hmac.digest(key or port.key, b"client" + ours + theirs, "sha256"))
    return connection


def answer(connection):
    """The first frame's kind and message, or None if the server hangs up instead."""
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as file:
        if header := file.read(8):
            return header[0], file.read(struct.unpack("<4xI", header)[0])
    return None
