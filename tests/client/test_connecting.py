import concurrent.futures
import contextlib
import os
import socket
import threading

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.protocol import addresses, discovery
from tests import needs
from tests.servers import Server, eventually, free_port, python


def test_a_client_on_the_same_host_finds_the_socket_without_grpc(server_on, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_ADDRESS", server_on("cpu").replace("127.0.0.1", "localhost"))
    with python("print(th.connect().transport, 'grpc' in sys.modules)") as program:
        assert program.stdout.read() == "local False\n"


def test_a_sockets_path_is_an_address(local_store):
    local_store.put("t", [1])
    with th.connect(local_store.info().socket) as store:
        assert (store.transport, list(store)) == ("local", ["t"])


@contextlib.contextmanager
def tunnel(address):
    """Forwards a port of its own to the address, as `ssh -L` does."""

    def pump(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                target.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(addresses.split_address(address))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_a_tunnel_leads_to_the_socket_only_of_the_very_same_server(tmp_path):
    path = tmp_path / "s"
    with th.embedded(device="cpu", socket=path) as far, tunnel(far.address) as address:
        token = discovery.find_server(far.address).token
        far.put("far", [1])
        with pytest.raises(th.AuthError, match="needs a token"):
            th.connect(address)
        with th.connect(address, token=token) as store:
            assert store.transport == "local"
        path.unlink()
        path.with_name("s.lock").unlink()
        with th.embedded(device="cpu", socket=path), th.connect(address, token=token) as store:
            assert (store.transport, list(store)) == ("tcp", ["far"])
            with pytest.raises(th.FailedPreconditionError, match="not within reach"):
                th.connect(address, token=token, transport="local")


def test_a_dead_servers_token_is_not_offered_to_whoever_takes_its_port():
    with Server() as server:
        assert discovery.find_server(server.address).token
        server.kill()
        assert discovery.find_server(server.address) is None


def test_a_socket_that_may_not_be_opened_gives_one_warning_and_the_network():
    needs.require(os.geteuid() == 0, "root, to be another user")
    program = """
        import warnings
        th.connect(sys.argv[1], transport="tcp").info()  # a stranger may not read the library
        os.setuid(4242)
        with warnings.catch_warnings(record=True, action="always") as caught:
            print([th.connect(sys.argv[1], token=sys.argv[2]).transport for _ in range(2)], len(caught))
    """
    path = f"/tmp/tensorhold-test-{free_port()}.sock"
    with th.embedded(device="cpu", socket=path) as store:
        token = discovery.find_server(store.address).token
        with python(program, store.address, token) as stranger:
            assert stranger.stdout.read() == "['tcp', 'tcp'] 1\n"


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "/nonexistent/tensorhold.sock"])
def test_no_server_is_a_connection_error_that_names_the_address(address):
    address = address.format(port=free_port())
    with pytest.raises(ConnectionError, match=f"no server answers at {address}"):
        th.connect(address)


@pytest.mark.parametrize(
    "options", [{"address": "a:b:c"}, {"address": "http://localhost"}, {"transport": "udp"}, {"timeout": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(th.InvalidArgumentError):
        th.connect(**options)


@pytest.mark.slow
def test_a_frozen_server_is_a_timeout(transport):
    with Server() as server, server.connect(transport, timeout=1) as store:
        server.freeze()
        with pytest.raises(TimeoutError, match="within 1 s"):
            store.put("t", [1])
        with pytest.raises(TimeoutError):
            store.wait("t", timeout=0.01)


def test_a_closed_store_says_so(server_on, transport):
    store = th.connect(server_on("cpu"), transport=transport)
    store.close()
    store.close()
    with pytest.raises(th.FailedPreconditionError, match="closed"):
        store.info()


def test_threads_share_a_store_and_lose_no_update(store):
    tensor = store.create("t", 50_000, "int32")

    def work(_):
        tensor.add_(1)
        return len(np.unique(tensor.copy_to_host()))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(100))) == {1}
    assert tensor.min() == 100


def test_an_embedded_server_ends_with_its_parent_even_if_that_has_a_child():
    program = """
        store = th.embedded(device="cpu")
        if os.fork():
            print(store.address)
        input()
    """
    with python(program) as parent:
        address = parent.stdout.readline().strip()
        th.connect(address).close()
        parent.kill()
        eventually(lambda: discovery.find_server(address) is None)
        parent.stdin.write("\n")


def test_an_embedded_server_reports_why_it_cannot_start():
    with pytest.raises(th.TensorholdError, match="opencl:99"):
        th.embedded(device="opencl:99")
    with pytest.raises(th.InvalidArgumentError, match="colour"):
        th.embedded(colour="red")
