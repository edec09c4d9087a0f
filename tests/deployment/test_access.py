import asyncio
import multiprocessing
import os
import pickle
import shutil
import socket
import ssl
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import tensorhold as th
from tensorhold._common.protocol import discovery
from tensorhold_server.auth.certificates import Certificates
from tensorhold_server.settings import Settings
from tensorhold_server.transports.access import permitted_port
from tensorhold_server.transports.discovery import kept_token
from tensorhold_server.transports.unix import LocalListener
from tests.deployment import peers
from tests.servers import Server, eventually, free_port


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    with Server("--data-dir", folder / "data", "--socket", folder / "s", "--log-level", "debug") as server:
        server.folder = folder
        yield server


def refusal(server):
    """What a server that cannot start says."""
    assert server.launch().wait(60) in (1, 2)
    assert "Traceback" not in server.log
    return server.log


def test_every_rpc_and_reflection_refuse_a_caller_before_reading_its_request(server):
    never = threading.Event()
    paths = [f"/tensorhold.v1.TensorStoreService/{name}" for name in peers.METHODS]
    paths += [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]
    with peers.channel(server) as channel:
        for path in paths:
            for metadata in ((), (("authorization", "Bearer wrong"),)):
                call = channel.stream_stream(path)(iter(never.wait, True), timeout=20, metadata=metadata)
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED, path
    never.set()


def test_reflection_lists_the_services_for_a_caller_with_the_token(server):
    with peers.channel(server) as channel:
        ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        (answer,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]), metadata=peers.bearer(server))
    listed = {service.name for service in answer.list_services_response.service}
    assert listed >= {"tensorhold.v1.TensorStoreService", "grpc.health.v1.Health"}


def test_health_needs_no_token(server):
    with peers.channel(server) as channel:
        assert peers.health(channel) == peers.health(channel, "tensorhold.v1.TensorStoreService") == "SERVING"
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            peers.health(channel, "another.Service")


def test_health_checks_that_never_finish_are_cut_off_and_hold_up_no_other(server):
    never = threading.Event()
    with peers.channel(server) as channel:
        check = channel.stream_unary("/grpc.health.v1.Health/Check")
        stalled = [check.future(iter(never.wait, True), timeout=20) for _ in range(12)]
        assert peers.health(channel) == "SERVING"
        codes = [call.code() for call in stalled]
    never.set()
    assert set(codes) == {grpc.StatusCode.OK, grpc.StatusCode.CANCELLED}
    assert codes.count(grpc.StatusCode.CANCELLED) == 1


def test_only_the_owner_can_read_the_token_or_open_the_socket(server):
    runtime = discovery.runtime_dir()
    for path in (server.folder / "data/token", server.folder / "s", *runtime.glob("*.card")):
        assert path.stat().st_mode & 0o777 == 0o600


def test_the_token_is_in_no_log_or_error(server):
    token = discovery.find_server(server.address).token
    with pytest.raises(th.AuthError) as refused:
        server.connect("grpc", token=token + "x")
    server.connect("grpc").close()
    assert token not in str(refused.value) + server.log


def test_a_token_is_kept_for_the_next_start_and_made_private_again(tmp_path):
    token = kept_token(tmp_path / "token")
    (tmp_path / "token").chmod(0o644)
    assert kept_token(tmp_path / "token") == token != kept_token(tmp_path / "other")
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600


def test_a_given_token_is_required_and_reaches_no_file_or_child_process(tmp_path):
    token = "given-s3cret"
    variables = {"TENSORHOLD_TOKEN": token, "XDG_CACHE_HOME": str(tmp_path / "cold")}  # so that a compiler is started
    with Server("--data-dir", tmp_path / "data", env=variables) as server:
        process = psutil.Process(server.process.pid)
        with server.connect("grpc", token=token) as store:
            store.create("x", (2048, 2048), "float32", persist=False).reorder(axes=(1, 0))
        child = eventually(lambda: [each for each in process.children() if each.cmdline() != process.cmdline()])[0]
        seen = [child.environ(), child.cmdline(), process.cmdline(), discovery.find_server(server.address), server.log]
        child.kill()
        assert "XDG_CACHE_HOME" in seen[0]
        assert token not in str(seen)
        assert not (tmp_path / "data/token").exists()
        with pytest.raises(th.AuthError):
            server.connect("grpc")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared", "message"),
    [
        ("port", "another server or program is using it"),
        ("--socket", "another server is using it"),
        ("--data-dir", "another"),
    ],
)
def test_a_second_server_is_refused_and_the_first_goes_on(server, shared, message):
    paths = {"--socket": server.folder / "s", "--data-dir": server.folder / "data"}
    second = Server(*((shared, paths[shared]) if shared in paths else ()))
    if shared == "port":
        second.address = server.address
    assert message in refusal(second).splitlines()[-1]
    for transport in ("local", "tcp", "grpc"):
        server.connect(transport).close()


def test_a_file_or_another_programs_socket_is_never_replaced(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(th.FailedPreconditionError, match="is not a socket"):
        LocalListener(tmp_path / "file", 0o600)
    with socket.create_server(str(tmp_path / "taken"), family=socket.AF_UNIX):
        with pytest.raises(th.FailedPreconditionError, match="another program"):
            LocalListener(tmp_path / "taken", 0o600)
        assert sorted(os.listdir(tmp_path)) == ["file", "taken"]


def test_a_runtime_folder_that_others_can_enter_is_refused(tmp_path):
    tmp_path.chmod(0o755)
    assert "belongs to this user alone" in refusal(Server(env={"TENSORHOLD_RUNTIME_DIR": str(tmp_path)}))


def test_listening_beyond_loopback_needs_tls_or_consent():
    for address in ("0.0.0.0:1", "[::]:1"):
        with pytest.raises(th.InvalidArgumentError, match="--plaintext"):
            permitted_port(address, Settings())
    assert permitted_port("0.0.0.0:1", Settings(plaintext=True)) == ("0.0.0.0", 1)
    assert permitted_port("0.0.0.0:1", Settings(tls_cert=Path("c"))) == ("0.0.0.0", 1)


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_tls_admits_a_client_that_trusts_the_server_and_has_the_token(pem, transport):
    with Server("--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key") as server:
        with server.connect(transport, tls=pem / "server.crt") as store:
            assert store.put("x", [1, 2]).sum() == 3
        with pytest.raises(th.AuthError):
            server.connect(transport, tls=pem / "server.crt", token="wrong")
        for tls in (None, pem / "stranger.crt"):
            with pytest.raises(th.UnavailableError):
                server.connect(transport, tls=tls, timeout=0.1)


def test_a_renewed_certificate_is_served_once_its_files_are_whole_and_match(pem, tmp_path):
    def install(name, contents):
        (tmp_path / name).write_bytes(contents)

    def served():
        """By gRPC, the data port and the metrics."""
        return {certificate_at(port) for port in (int(server.address.rpartition(":")[2]), data_port, metrics)}

    old, new = ((pem / f"{name}.crt").read_text() for name in ("server", "stranger"))
    data_port, metrics, new_key = free_port(), free_port(), (pem / "stranger.key").read_bytes()
    install("crt", old.encode())
    install("key", (pem / "server.key").read_bytes())
    (trusted := tmp_path / "trusted").write_text(old + new)
    options = "--tls-cert", tmp_path / "crt", "--tls-key", tmp_path / "key", "--data-port", data_port
    with (
        Server(*options, "--metrics", f"0.0.0.0:{metrics}") as server,
        server.connect("tcp", tls=trusted) as store,
    ):
        install("crt", new.encode())
        assert served() == {old}
        install("key", new_key[:100])
        assert served() == {old}
        install("key", new_key)
        install("crt", (new + old[:200]).encode())
        assert served() == {old}
        (tmp_path / "crt").unlink()
        assert served() == {old}
        assert server.log.count("keeping the TLS certificate in use") == 4
        install("crt", new.encode())
        assert served() == {new}
        with store.watch("x") as commits:  # It takes the open connection, so the put needs a new one.
            store.put("x", [1])
            assert (next(commits).changed, store.transport) == (["x"], "tcp")


def test_certificates_load_on_a_python_that_was_built_without_memfd_create(pem, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda's is
    assert Certificates(pem / "server.crt", pem / "server.key", None).current().key == (pem / "server.key").read_bytes()


def certificate_at(port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))


def test_a_server_shows_its_peers_its_renewed_certificate(pem, tmp_path):
    def install(name):
        for suffix in ("crt", "key"):
            shutil.copy(pem / f"{name}.{suffix}", tmp_path / suffix)

    install("stranger")
    own = Certificates(tmp_path / "crt", tmp_path / "key", pem / "client.crt")
    credentials = partial(own.client_credentials, (pem / "server.crt").read_bytes())
    options = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "client.crt"
    with Server(*options, "--no-auth") as server:
        with pytest.raises(th.UnavailableError):
            server.connect("grpc", tls=credentials)
        install("client")
        server.connect("grpc", tls=credentials).close()


def credentials_in(pem, name):
    files = ["server.crt", f"{name}.key", f"{name}.crt"] if name else ["server.crt"]
    return grpc.ssl_channel_credentials(*((pem / file).read_bytes() for file in files))


def sum_in_both_clients(store, aio_store):
    async def total():
        async with aio_store:
            return await (await aio_store["x"]).sum()

    with store:
        return store["x"].sum(), asyncio.run(total()), str(store.transport)


def test_a_store_with_mutual_tls_reaches_a_spawned_worker_if_a_function_makes_its_credentials(pem):
    async def send(transport, credentials):
        with server.connect(transport, tls=credentials) as store:
            store.put("x", [1, 2])
            async with await th.aio.connect(server.address, transport=transport, tls=credentials) as aio_store:
                return worker.submit(sum_in_both_clients, store, aio_store).result(60)

    options = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "client.crt"
    with Server(*options) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for transport in ("tcp", "grpc"):
            assert asyncio.run(send(transport, partial(credentials_in, pem, "client"))) == (3, 3, transport)
        store = server.connect("grpc", tls=credentials_in(pem, "client"))
        with store, pytest.raises(th.FailedPreconditionError, match="give tls= a function"):
            pickle.dumps(store)


def test_mutual_tls_admits_only_clients_of_its_authority(pem):
    credentials = partial(credentials_in, pem)
    options = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "client.crt"
    with Server(*options, "--no-auth") as server:
        for transport in ("tcp", "grpc"):
            with server.connect(transport, tls=credentials("client")) as store:
                assert store.put("x", [1, 2]).sum() == 3
        for name in ("stranger", None):
            with pytest.raises(th.UnavailableError):
                server.connect("tcp", tls=credentials(name))
            channel = grpc.secure_channel(server.address, credentials(name))
            with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                peers.health(channel)


@pytest.mark.parametrize(
    ("cert", "key", "authority", "message"),
    [
        ("missing", "server.key", None, "missing for --tls-cert: No such file"),
        ("server.key", "server.crt", None, "--tls-cert: it holds no usable certificate"),
        ("server.crt", "server.crt", None, "--tls-key: it holds no usable private key"),
        ("server.crt", "client.key", None, "--tls-key: it is not the key of the first certificate"),
        ("locked.crt", "locked.key", None, "--tls-key: it is encrypted"),
        ("server.crt", "server.key", "client.key", "--tls-client-ca: it holds no usable certificate"),
    ],
)
def test_a_bad_tls_file_is_named_with_its_fault(pem, cert, key, authority, message):
    with pytest.raises(th.InvalidArgumentError, match=message):
        Certificates(pem / cert, pem / key, authority and pem / authority)
