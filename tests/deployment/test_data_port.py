"""The data port is as closed as gRPC, and a client that cannot use it is no worse off."""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub
from tests.deployment import peers
from tests.deployment.peers import ERROR, LAST, MORE, admitted, answer, dial
from tests.oracle import assert_same_bits, sample
from tests.servers import Server, eventually, free_port, scrape

# It gives no socket, as if it were on another host, and describes its data port as a file says.
DISGUISED = """
    import json, os
    from tensorhold._common import limits
    from tensorhold_server.transports import tcp

    def describe(self, *asked, truly=tcp.TcpListener.describe):
        described = truly(self, *asked)
        with open(os.environ["DISGUISE"]) as file:
            for field, value in json.load(file).items():
                setattr(described, field, value)
        return described

    tcp.TcpListener.describe, tcp.HANDSHAKE_SECONDS, limits.TCP_CONNECTIONS = describe, 2, 8
"""


@contextlib.contextmanager
def disguised(folder, *options):
    server = peers.PatchedServer(DISGUISED, "--socket", folder / "s", *options)
    server.env["DISGUISE"] = str(folder / "disguise")
    server.disguise = lambda **fields: (folder / "disguise").write_text(json.dumps(fields))
    server.disguise()
    with server:
        (folder / "s").unlink()
        yield server


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with disguised(tmp_path_factory.mktemp("port"), "--lease", 2, "--metrics", port := free_port()) as server:
        server.metrics_port = port
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.disguise()
    return shared_server


@pytest.fixture(scope="module")
def with_tls(tmp_path_factory, pem):
    options = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key"
    with disguised(tmp_path_factory.mktemp("tls"), *options) as server:
        yield server


def offer(server):
    with peers.channel(server) as channel:
        return TensorStoreServiceStub(channel).Info(pb.InfoRequest(ticket=True), 20, peers.bearer(server)).data_port


def test_auto_takes_the_data_port_and_says_why(server):
    with server.connect() as store:
        assert (store.transport, store.info().data_port) == ("tcp", offer(server).port)
        assert "socket is not within reach" in store.transport.reason
        before = scrape(server.metrics_port)
        assert store.put("x", np.ones(1 << 20, np.uint8)).copy_to_host().all()
        after = scrape(server.metrics_port)
    for key in [("tensorhold_message_bytes_total", direction, "tcp") for direction in ("in", "out")]:
        assert 1 << 20 < after[key] - before.get(key, 0) < (1 << 20) + 1000


def test_the_port_can_be_fixed_or_closed():
    with th.embedded(device="cpu", data_port=(port := free_port()), transport="tcp") as store:
        assert store.info().data_port == port
        with pytest.raises(th.FailedPreconditionError, match="choose another port with --data-port"):
            th.embedded(device="cpu", data_port=port)
    with Server("--no-data-port") as server:
        listening = [each.laddr.port for each in psutil.Process(server.process.pid).net_connections("tcp")]
        assert [f"127.0.0.1:{port}" for port in listening] == [server.address]
        with pytest.raises(th.FailedPreconditionError, match="has no data port"):
            server.connect("tcp")


def test_only_a_ticket_from_grpc_with_its_own_key_is_admitted(server):
    port, other, info = offer(server), offer(server), peers.frame(LAST, "Info", pb.InfoRequest(ticket=True))
    with admitted(port) as connection:
        connection.sendall(info)
        kind, message = answer(connection)
        assert (kind, pb.InfoResponse.FromString(message).data_port.ticket) == (LAST, b"")  # it cannot renew itself
    later = struct.pack("<d", struct.unpack_from("<d", port.ticket)[0] + 1e-3) + port.ticket[8:]
    for ticket, key in [(None, other.key), (other.ticket, None), (later, None), (None, bytes(32))]:
        with admitted(port, ticket, key) as connection:
            connection.sendall(info)
            assert answer(connection) is None
    with dial(port.port) as connection:
        connection.sendall(info * 10)
        assert answer(connection) is None


def test_a_client_with_an_old_ticket_gets_a_new_one():
    patch = "from tensorhold_server.transports import tickets; tickets.LIFE_SECONDS = 2"
    with peers.PatchedServer(patch) as server, server.connect("tcp") as store, store.watch():
        port = offer(server)

        def is_refused():
            with dial(port.port) as connection:
                connection.sendall(b"tnsrhld1" + port.ticket + bytes(16))
                return not connection.recv(48)

        eventually(is_refused)
        assert (store.put("x", [1]).item(), store.transport) == (1, "tcp")  # the watch has the only connection


def test_peers_that_prove_nothing_take_no_thread_shut_nobody_out_and_are_dropped(server):
    port, process = offer(server).port, psutil.Process(server.process.pid)
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        idlers = [stack.enter_context(dial(port)) for _ in range(40)]
        with server.connect("tcp") as store:
            assert store.put("x", [1]).item() == 1
        assert process.num_threads() < threads + 8
        assert [answer(idler) for idler in idlers] == [None] * 40


def test_past_the_limit_of_connections_clients_go_on_over_grpc(server):
    with server.connect() as store, contextlib.ExitStack() as stack:
        watches = [stack.enter_context(store.watch("w")) for _ in range(12)]
        version = store.put("w", 1).version
        assert (store.transport, {next(watch).version for watch in watches}) == ("grpc", {version})
    eventually(lambda: not any(n for key, n in scrape(server.metrics_port).items() if "open_calls" in key[0]))


@contextlib.contextmanager
def stranger(converse):
    """A listener that is not the server. It gives its port, and all that it has been sent."""
    heard = bytearray()

    def listen():
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ssl.SSLError, ConnectionError), converse(listener.accept()[0]) as connection:
                    while data := connection.recv(1 << 16):
                        heard.extend(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=listen, daemon=True).start()
        yield listener.getsockname()[1], heard
        listener.shutdown(socket.SHUT_RDWR)


def bluff(connection):
    connection.sendall(os.urandom(48))
    return connection


def stays_on_grpc(server, reason, **options):
    with server.connect(**options) as store:
        assert store.put("x", np.ones(100_000)).sum() == 100_000
        assert store.transport == "grpc"
        assert reason in store.transport.reason


@pytest.mark.parametrize(("converse", "reason"), [(bluff, "is not that server"), (lambda it: it, "did not answer")])
def test_a_stranger_on_the_port_is_sent_only_the_hello(server, converse, reason):
    with stranger(converse) as (port, heard):
        server.disguise(port=port)
        stays_on_grpc(server, reason)
        assert len(eventually(lambda: heard)) == 48


def test_another_server_on_the_port_is_not_used(server, local_store):
    server.disguise(port=local_store.info().data_port)
    stays_on_grpc(server, "cannot use the data port")
    assert "x" not in local_store


def test_a_closed_port_leaves_grpc_unless_tcp_is_asked_for(server):
    server.disguise(port=free_port())
    stays_on_grpc(server, "refused")
    with pytest.raises(th.UnavailableError, match="cannot use the data port"):
        server.connect("tcp")


def test_a_port_whose_packets_are_dropped_leaves_grpc(server):
    """Linux drops a connection's first packet while the listener's backlog is full."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, dial(port := listener.getsockname()[1]):
        server.disguise(port=port)
        stays_on_grpc(server, "did not answer in time")


@pytest.mark.parametrize(("only_loopback", "reason"), [(True, "only on the loopback"), (False, "through a tunnel")])
def test_the_near_end_of_a_tunnel_is_not_tried(server, only_loopback, reason):
    with stranger(bluff) as (port, heard):
        server.disguise(port=port, loopback="another/1", only_loopback=only_loopback)
        stays_on_grpc(server, reason)
        assert not heard


def test_a_containers_published_port_is_used(server):
    server.disguise(loopback=offer(server).loopback + "0", only_loopback=False)
    with server.connect() as store:
        assert store.transport == "tcp"


def test_a_client_leaves_a_port_that_has_gone_silent(server):
    with server.connect(timeout=1) as store, store.watch(), stranger(lambda it: it) as (port, _):
        store._connection._transport._ip = "127.0.0.1", port  # the watch has its only connection
        server.disguise(port=port)
        with pytest.raises(th.DeadlineError, match=r"accept a connection within 1 s$"):
            store.put("x", [1])
        assert (store.put("x", [2]).item(), store.transport) == (2, "grpc")


def test_a_large_transfer_does_without_stripes_if_they_cannot_connect(server, monkeypatch):
    monkeypatch.setattr("tensorhold._transport.tcp._unstriped_until", unstriped := {})
    array = sample((17 << 20,), "uint8")
    with server.connect() as store, contextlib.ExitStack() as stack:
        for _ in range(7):
            (connection := stack.enter_context(admitted(offer(server)))).sendall(
                peers.frame(LAST, "Info", pb.InfoRequest())
            )
            answer(connection)
        store.put("x", array)
        unstriped.clear()
        store._connection._transport.stripes = 2
        assert_same_bits(store.get("x"), array)


def test_a_host_behind_a_proxy_is_not_tried(monkeypatch):
    from tensorhold._transport.grpc.channel import is_proxied

    for name in ("grpc_proxy", "http_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "lab.example")
    assert list(map(is_proxied, ["far.example", "gpu.lab.example", "localhost"])) == [True, False, False]


def test_tls_is_never_given_up_for_speed(with_tls, pem):
    describing = pb.DataPort(port=1, ticket=b"t")
    endpoint = th._transport.dial.make_endpoint("host", None, True, None, "tcp")
    assert "speaks TLS" in th._transport.dial._obstacle_to_tcp(describing, endpoint)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem / "stranger.crt", pem / "stranger.key")
    with stranger(lambda connection: context.wrap_socket(connection, server_side=True)) as (port, heard):
        with_tls.disguise(port=port)
        stays_on_grpc(with_tls, "another certificate", tls=pem / "server.crt")
        assert not heard
    with_tls.disguise()


def test_the_port_speaks_tls_with_grpcs_certificate_and_nothing_else(with_tls, pem):
    with with_tls.connect(tls=pem / "server.crt") as store:
        port = store.info().data_port
    trusting = ssl.create_default_context(cafile=pem / "server.crt")
    with trusting.wrap_socket(dial(port), server_hostname="127.0.0.1") as connection:
        found = hashlib.sha256(connection.getpeercert(binary_form=True)).digest()
    assert found == hashlib.sha256(ssl.PEM_cert_to_DER_cert((pem / "server.crt").read_text())).digest()
    with dial(port) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(b"tnsrhld1" + bytes(40))
        assert len(peers.rest_of(connection)) < 48


@pytest.mark.parametrize("nbytes", [0, 1, 16_384, 32_769, 262_145, 5_000_001])
def test_bytes_cross_tls_whole_with_both_clients_at_once(with_tls, pem, nbytes):
    batch = {"a": sample((nbytes,), "uint8"), "b": sample((3, 5), "float32"), "c": sample((nbytes // 4, 2), "int16").T}

    async def asynchronously(prefix):
        async with await th.aio.connect(with_tls.address, tls=pem / "server.crt") as client:
            await client.put_many(batch, prefix=prefix)
            return await client.get_many(prefix)

    with with_tls.connect(tls=pem / "server.crt") as store, ThreadPoolExecutor(3) as pool:
        other = pool.submit(asyncio.run, asynchronously("2/"))
        results = pool.map(lambda at: (store.put_many(batch, prefix=at), store.get_many(at))[1], ["0/", "1/"])
        for result in [*results, other.result()]:
            for name, array in batch.items():
                assert_same_bits(result[name], array)
        assert store.transport == "tcp"


def test_a_refused_upload_gives_its_cause_however_much_was_left_to_send(server, with_tls, pem):
    vast = np.broadcast_to(np.uint8(1), (1 << 42,))
    for store in (server.connect(), with_tls.connect(tls=pem / "server.crt")):
        with store, pytest.raises(th.OutOfMemoryError, match="cannot put 'vast'"):
            store.put("vast", vast)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (peers.frame(MORE, "CopyFromHost", peers.declaration("y", 4096, raw=True)) + b"1", b"made no progress"),
        (peers.frame(LAST, "CopyFromHost", peers.declaration("y", 1, raw=True)) + b"1", b"goes in a MORE frame"),
        (peers.frame(MORE, "CopyFromHost", peers.declaration("y", 1, raw=True, commit=True)), b"neither `data`"),
        (peers.frame(MORE, "CopyFromHost", peers.declaration("y", 1, lend_on="cpu")), b"only the local socket"),
    ],
    ids=["stalled", "raw at the end", "raw with the commit", "a loan"],
)
def test_a_bad_upload_writes_nothing(server, sent, cause):
    with admitted(offer(server)) as connection, server.connect() as store:
        connection.sendall(sent)
        kind, message = answer(connection)
        assert (kind, cause in message, "y" in store, peers.pinned(store)) == (ERROR, True, False, 0)


@pytest.mark.parametrize("count", [2, 3])
def test_stripes_carry_a_batch_whole_wherever_they_cut_it(server, count):
    sizes = [0, 1, 9_000_001, 7, 0, 12_000_003, 4_200_000, 0]
    batch = {str(n): sample((size,), "uint8", seed=n) for n, size in enumerate(sizes)}
    with server.connect() as store:
        transport = store._run(store._connection.transport())
        transport.stripes = count
        store.put_many(batch, prefix="striped/")
        assert len(transport._idle) == count
        for name, array in store.get_many("striped/").items():
            assert_same_bits(array, batch[name])
        store.delete_many("striped/")


@pytest.mark.parametrize("fault", ["never joins", "stalls", "hangs up", "commits early"])
def test_an_upload_whose_second_stripe_fails_writes_nothing(server, fault):
    half, port = 8 << 20, offer(server)
    with admitted(port) as first, admitted(port) as second, server.connect() as store:
        first.sendall(peers.frame(MORE, "CopyFromHost", peers.declaration("y", 2 * half, raw=True, stripes=2)))
        stripes = pb.CopyFromHostResponse.FromString(answer(first)[1]).stripes
        first.sendall(bytes(half))
        if fault != "never joins":
            joining = pb.Stripes(transfer=stripes.transfer, index=1).SerializeToString()
            second.sendall(struct.pack("<BBHI", LAST, 255, 0, len(joining)) + joining + bytes(half - 1))
        if fault == "commits early":
            first.sendall(peers.frame(LAST, "CopyFromHost", pb.CopyFromHostRequest(commit=True)))
        if fault in ("hangs up", "commits early"):
            second.close()
        assert (stripes.count, answer(first)[0], "y" in store, peers.pinned(store)) == (2, ERROR, False, 0)


def test_a_stalled_reader_loses_its_reference_and_is_sent_no_error_as_data(server):
    with admitted(offer(server)) as connection, server.connect() as store:
        store.create("large", 64 << 20, "uint8")
        connection.sendall(peers.frame(LAST, "CopyToHost", pb.CopyToHostRequest(tensors=[{"name": "large"}])))
        connection.recv(4096)
        store.delete("large")
        eventually(lambda: not peers.pinned(store))
        rest = peers.rest_of(connection)
    assert (len(rest) < 64 << 20, rest.strip(b"\0")) == (True, b"")


def test_a_stopping_server_finishes_an_upload_and_tells_idle_connections_that_it_ran_nothing():
    with Server() as server, admitted(port := offer(server)) as idle, admitted(port) as busy:
        busy.sendall(peers.frame(MORE, "CopyFromHost", peers.declaration("x", 2, raw=True)) + b"1")
        with server.connect() as store:
            eventually(lambda: peers.pinned(store))
        server.process.terminate()
        assert idle.recv(2) == bytes([ERROR, 1])
        busy.sendall(b"2" + peers.frame(LAST, "CopyFromHost", pb.CopyFromHostRequest(commit=True)))
        assert (answer(busy)[0], server.process.wait(60)) == (LAST, 0)
