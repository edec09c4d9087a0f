import queue
import time

import numpy as np
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub
from tests import needs
from tests.deployment import peers
from tests.servers import Server, eventually, python


@pytest.fixture(scope="module")
def short_leases():
    with th.embedded(device="cpu", lease=1) as store:
        yield store


def test_a_ttl_ends_its_own_value_and_never_a_successor(host_store):
    host_store.put("replaced", 1, ttl=0.3)
    host_store.put("replaced", 2)
    host_store.put("written", 1, ttl=0.3).add_(1)
    host_store.copy("written", "copied")
    host_store.create("old name", 1, ttl=0.3)
    host_store.rename("old name", "renamed")
    host_store.put("old name", 3)
    host_store.put("later", 1, ttl=600)
    eventually(lambda: "renamed" not in host_store)
    assert list(host_store) == ["copied", "later", "old name", "replaced"]


OWNER = """
    store = th.connect(sys.argv[1], transport=sys.argv[2])
    prefix = sys.argv[2] + "/"
    store.put(prefix + "put", np.ones(1 << 18), owned=True)
    store.create(prefix + "created", 3, owned=True).sum(into=prefix + "reduced", owned=True)
    store.put_many({"batch": 1, "replaced": 1}, prefix=prefix, owned=True)
    nameless = store.put(prefix + "kept", [1]).reorder(dtype="float32")
    if not os.fork():
        input()
        os._exit(0)
    print(), input()
"""


@pytest.mark.slow
def test_owned_values_last_while_their_maker_does_and_go_when_it_is_killed(short_leases, transport):
    store = short_leases
    with python(OWNER, store.address, transport) as owner:
        owner.stdout.readline()
        store.put(f"{transport}/replaced", 2)
        time.sleep(1.6)  # past the lease
        assert len(store.list(transport)) == 6
        owner.kill()
        eventually(lambda: len(store.list(transport)) == 2)
        assert list(store.get_many(f"{transport}/")) == ["kept", "replaced"]
        store.delete_many(f"{transport}/")
        eventually(lambda: store.info().devices["cpu"].used == 0)
        owner.stdin.write("\n")


def test_a_stopped_owner_on_the_same_host_keeps_its_values(short_leases):
    with python("th.connect(sys.argv[1]).put('t', 1, owned=True); print(); input()", short_leases.address) as owner:
        owner.stdout.readline()
        needs.module("psutil").Process(owner.pid).suspend()
        time.sleep(1.3)  # past the lease
        assert "t" in short_leases
        owner.kill()
    eventually(lambda: "t" not in short_leases)


def test_owned_values_outlast_close_and_go_at_a_clean_exit_without_waiting_for_the_lease(host_store):
    program = """
        with th.connect(sys.argv[1], transport=sys.argv[2]) as store:
            store.put("t", 1, owned=True)
        print(), input()
    """
    with python(program, host_store.address, host_store.transport) as owner:
        owner.stdout.readline()
        assert "t" in host_store
        owner.communicate("\n")
    eventually(lambda: "t" not in host_store, seconds=10)


def test_a_nameless_result_is_unlisted_and_goes_with_its_handle(host_store):
    def used():
        return host_store.info().devices["cpu"].used

    tensor = host_store.put("t", np.ones(1000, np.float32))
    start = used()
    gradient = tensor.reorder(dtype="float64").diff
    assert (gradient.name, gradient.asum(), list(host_store), len(host_store)) == (None, 0, ["t"], 1)
    assert (list(host_store.get_many("")), used()) == (["t"], start + 8000)
    del gradient
    assert used() == start
    with th.connect(host_store.address, transport=host_store.transport) as other:
        other["t"].reorder(dtype="float16")
        eventually(lambda: used() == start)  # with no later call to do it
        kept = other["t"].reorder(dtype="float16")
    assert (used(), kept.nbytes) == (start, 2000)


def test_a_loop_of_nameless_results_needs_room_for_only_one(transport):
    with th.embedded(device="cpu", memory="9MiB", transport=transport) as store:
        tensor = store.put("t", np.ones(1 << 20, np.float32))
        assert [tensor.reorder(scale=i).mean() for i in range(20)] == list(range(20))


@pytest.mark.slow
def test_a_nameless_result_whose_call_timed_out_is_freed(transport):
    with Server() as server, server.connect(transport, timeout=1) as store:
        tensor = store.put("t", np.ones(1000))
        server.freeze()
        with pytest.raises(TimeoutError, match="may or may not have happened"):
            tensor.reorder(scale=2)
        server.thaw()
        time.sleep(0.3)  # for the server to catch up with what it was sent
        eventually(lambda: store.info().devices["cpu"].used == 8000)


@pytest.mark.slow
def test_a_server_paused_past_its_lease_keeps_living_clients_values_and_transfers():
    with Server("--lease", "2") as server, server.connect("grpc") as store, peers.channel(server) as channel:
        store.put("mine", 1, owned=True)
        requests = queue.SimpleQueue()
        requests.put(peers.declaration("upload", 1000, data=b"a"))
        stub = TensorStoreServiceStub(channel)
        upload = stub.CopyFromHost.future(iter(requests.get, None), metadata=peers.bearer(server))
        eventually(lambda: peers.pinned(store))
        server.freeze()
        time.sleep(2.2)
        server.thaw()
        time.sleep(0.1)  # for its timers to fire
        requests.put(pb.CopyFromHostRequest(data=bytes(999), commit=True))
        requests.put(None)
        upload.result(20)
        assert list(store) == ["mine", "upload"]
