import contextlib
import queue
import threading
import time

import grpc
import numpy as np
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub
from tensorhold_server.transports.call_threads import CallThreads
from tests.deployment import peers
from tests.deployment.peers import LAST, MORE
from tests.servers import Server, eventually

LEASE = 1
LARGE = 64 << 20  # more than any buffer between the two ends


@pytest.fixture(scope="module")
def server():
    with Server("--lease", LEASE) as server:
        yield server


@pytest.fixture
def store(server):
    with server.connect("local") as store:
        yield store
        store.delete_many(list(store))


@pytest.fixture(scope="module")
def cramped():
    patch = "from tensorhold._common import limits; limits.GRPC_CALLS = limits.LOCAL_CONNECTIONS = 4"
    with peers.PatchedServer(patch) as server:
        yield server


def test_info_states_the_limits(store):
    stated = {"name_bytes", "rank", "metadata_bytes", "batch_tensors", "tensors", "kernel_source_bytes"}
    assert set(store.info().limits) >= stated | {"grpc_calls", "local_connections", "message_bytes"}


@pytest.mark.parametrize("cut", [0, 3, 100], ids=["between frames", "in a header", "in a message"])
def test_a_stalled_local_upload_is_dropped(server, store, cut):
    with peers.local_connection(server) as line:
        line.sendall(peers.frame(MORE, "CopyFromHost", peers.declaration("x", 4096, data=b"1")))
        line.sendall(peers.frame(MORE, "CopyFromHost", pb.CopyFromHostRequest(data=bytes(1000)))[:cut])
        assert b"UNAVAILABLE the transfer made no progress" in peers.rest_of(line).replace(b"cannot put 'x': ", b"")
    assert not peers.pinned(store)
    assert "x" not in store


@pytest.mark.parametrize("sent", [0, 1])
def test_a_stalled_grpc_upload_is_dropped(server, store, sent):
    requests = queue.SimpleQueue()
    for _ in range(sent):
        requests.put(peers.declaration("x", 4096, data=b"1"))
    with peers.channel(server) as channel, pytest.raises(grpc.RpcError, match="CANCELLED"):
        TensorStoreServiceStub(channel).CopyFromHost(iter(requests.get, None), 20, peers.bearer(server))
    requests.put(None)
    eventually(lambda: not peers.pinned(store))
    assert "x" not in store


def test_a_slow_upload_that_makes_progress_outlasts_the_lease(server, store):
    def drip():
        yield peers.declaration("x", 30)
        for byte in range(30):
            time.sleep(LEASE / 20)
            yield pb.CopyFromHostRequest(data=bytes([byte]), commit=byte == 29)

    with peers.channel(server) as channel:
        TensorStoreServiceStub(channel).CopyFromHost(drip(), 20, peers.bearer(server))
    np.testing.assert_array_equal(store.get("x"), np.arange(30))


def test_a_stalled_local_reader_loses_its_references_and_its_line(server, store):
    store.put_many({str(n): [n] for n in range(400)}, prefix="x/", metadata={"long": "." * 16000})
    with peers.local_connection(server) as line:
        line.sendall(peers.frame(LAST, "CopyToHost", pb.CopyToHostRequest(prefix="x/")))
        line.recv(4096)
        store.delete_many("x/")
        eventually(lambda: not peers.pinned(store))
        rest = peers.rest_of(line)
    assert len(rest) < 400 * 16000
    assert b"UNAVAILABLE" not in rest  # within a frame, an error would be read as data


def test_a_stalled_grpc_reader_loses_its_reference(server, store):
    store.create("x", (LARGE,), "uint8")
    with peers.channel(server, ("grpc.http2.bdp_probe", 0)) as channel:
        request = pb.CopyToHostRequest(tensors=[{"name": "x"}])
        responses = TensorStoreServiceStub(channel).CopyToHost(request, 20, peers.bearer(server))
        next(responses)
        store.delete("x")
        eventually(lambda: not peers.pinned(store))
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            list(responses)


def test_editors_idle_lines_waiters_and_watchers_are_not_stalled(server, store):
    remote, found = server.connect("grpc"), []
    waiters = [threading.Thread(target=lambda s=s: found.append(s.wait("late", timeout=20))) for s in (store, remote)]
    tensor = store.create("x", (4,))
    with remote, store.watch("late") as near, remote.watch("late") as far, peers.local_connection(server) as idle:
        drops = server.log.count("stalled")
        for waiter in waiters:
            waiter.start()
        with tensor.edit() as array:
            time.sleep(2 * LEASE)
            array[:] = 7
        version = store.put("late", [1]).version
        for waiter in waiters:
            waiter.join()
        assert [next(near).version, next(far).version, *(each.version for each in found)] == [version] * 4
        idle.sendall(peers.frame(LAST, "Info", pb.InfoRequest()))
        assert idle.recv(1)[0] == LAST
    assert tensor.sum() == 28
    assert server.log.count("stalled") == drops


def test_past_the_limit_of_open_calls_health_and_renewals_are_still_answered(cramped):
    with peers.channel(cramped) as channel:
        stub, token = TensorStoreServiceStub(channel), peers.bearer(cramped)
        watches = [stub.Watch(pb.WatchRequest(), 20, token) for _ in range(4)]
        for watch in watches:
            next(watch)
        refused = stub.List.future(pb.ListRequest(), 20, token)
        assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "4 gRPC calls open" in refused.details()
        assert peers.health(channel) == "SERVING"
        assert stub.Renew(pb.RenewRequest(owner="o"), 20, token).lease_seconds == 30
        watches[0].cancel()
        eventually(lambda: stub.List.future(pb.ListRequest(), 20, token).code() == grpc.StatusCode.OK)


def test_past_the_limit_of_local_connections_a_client_is_told_so(cramped):
    with contextlib.ExitStack() as lines:
        for _ in range(8):
            lines.enter_context(peers.local_connection(cramped))
        with pytest.raises(th.OutOfMemoryError, match="4 local connections"):
            cramped.connect("local")

    def has_room():
        with contextlib.suppress(th.OutOfMemoryError), cramped.connect("local"):
            return True

    eventually(has_room)


def test_a_call_that_can_get_no_thread_waits_for_anothers(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    workers, go = CallThreads(), threading.Event()
    workers.submit(go.wait)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        later = [workers.submit(int, digit) for digit in "12"]
    go.set()
    assert [future.result(20) for future in later] == [1, 2]
