"""Writes that wait: for a write lock, or for a read to end where there is no room for a copy."""

import concurrent.futures
import contextlib
import socket
import threading
import time

import numpy as np
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.store.write_locks import InternalCaller, Scope, WriteLockTable
from tests.deployment import peers
from tests.servers import Server, eventually, python

ROWS = 5 << 10  # of 4 KiB, which is over half of the quota


@pytest.fixture(scope="module")
def server():
    with Server("--memory", "32MiB", "--lease", "600") as server:
        yield server


@pytest.fixture
def store(server, transport, settled):
    with server.connect(transport) as store:
        yield store
        store.delete_many(list(store))
        settled(store)


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool


@contextlib.contextmanager
def unfinished_read(server, name):
    """A download on the local socket whose client takes its time."""
    with peers.local_connection(server) as line:
        line.sendall(peers.frame(peers.LAST, "CopyToHost", pb.CopyToHostRequest(tensors=[{"name": name}])))
        line.recv(1, socket.MSG_PEEK)
        yield


def is_locked(server, name):
    with server.connect("local", timeout=0.1) as probe:
        try:
            probe.delete(name, if_version=1)
        except th.DeadlineError:
            return True
        except th.VersionConflictError:
            return False


@contextlib.contextmanager
def long_write(server, store, pool, name):
    """A write that holds its name for as long as the block lasts, since it waits for a read."""
    tensor = store[name]
    with unfinished_read(server, name):
        write = pool.submit(tensor.add_, 1, index=[0])
        eventually(lambda: is_locked(server, name))
        yield
        assert not write.done()
    write.result(20)


@pytest.mark.slow
def test_a_write_with_no_room_for_a_copy_waits_for_a_read_and_lets_other_readers_by(server, store, pool):
    table = store.create("table", (ROWS, 1024))
    with long_write(server, store, pool, "table"):
        assert [table[0].sum() for _ in range(20)] == [0] * 20
    assert table.sum() == 1024


def test_reads_that_always_overlap_do_not_starve_a_write(server, store, pool):
    table = store.create("table", (ROWS, 1024))
    done, reading = threading.Event(), threading.Semaphore(0)

    def read():
        while not done.is_set():
            with unfinished_read(server, "table"):
                reading.release()
                time.sleep(0.02)

    readers = [pool.submit(read) for _ in range(6)]
    try:
        assert all(reading.acquire(timeout=20) for _ in readers)
        pool.submit(table.add_, 1, index=[0]).result(60)
    finally:
        done.set()
    assert ([reader.result() for reader in readers], table.sum()) == ([None] * 6, 1024)


def test_when_a_view_or_a_name_forces_the_copy_the_error_says_so(server):
    with server.connect("local") as store:
        table = store.create("table", (ROWS, 1024))
        store.copy("table", "twin")
        with pytest.raises(th.OutOfMemoryError, match="shares its memory with another name"):
            table.fill_(1)
        store.delete("twin")
        view = table.view()
        for write in (lambda: table.fill_(1), lambda: table.resize_((ROWS - 1, 1024))):
            with pytest.raises(th.OutOfMemoryError, match="a view of it is open"):
                write()
        del view
        assert table.fill_(1).resize_((ROWS - 1, 1024)).sum() == (ROWS - 1) * 1024
        store.delete("table")


def test_a_write_that_times_out_waiting_for_a_read_never_lands(server, store, transport):
    table = store.create("table", (ROWS, 1024))
    with server.connect(transport, timeout=0.3) as hasty, unfinished_read(server, "table"):
        with pytest.raises(th.DeadlineError):
            hasty["table"].fill_(1)
        eventually(lambda: not is_locked(server, "table"))
    assert store["table"].version == table.version


def test_writes_that_time_out_waiting_for_a_lock_never_land(server, store, transport, pool):
    store.create("p/table", (ROWS, 1024)), store.put("small", [1.0])
    writes = [
        lambda s: s.delete_many("p/"),
        lambda s: s.put("p/table", 1),
        lambda s: s.put_many({"new": 1}, prefix="p/", replace=True),
        lambda s: s.rename("p/table", "elsewhere"),
        lambda s: s["small"].sum(into="p/table"),
        lambda s: s["p/table"].scale_(0),
    ]
    with long_write(server, store, pool, "p/table"), server.connect(transport, timeout=0.5) as hasty:
        for outcome in [pool.submit(write, hasty) for write in writes]:
            assert isinstance(outcome.exception(20), th.DeadlineError)
        eventually(lambda: is_locked(server, "p/table"))  # a round trip, by which the server has seen them go
    assert not is_locked(server, "p/table")
    assert (list(store), store["p/table"].sum()) == (["p/table", "small"], 1024)


def test_a_waiting_write_holds_up_no_other_name(server, store, pool):
    store.create("p/table", (ROWS, 1024))
    with long_write(server, store, pool, "p/table"):
        deleting = pool.submit(store.delete_many, "p/")
        for number in range(50):
            store.put(f"p/{number}", number)
        assert not deleting.done()
    assert deleting.result(20) == 51


def test_a_long_write_delays_only_its_own_names_expiry_and_release(server, store, pool):
    program = f"""
        store = th.connect(sys.argv[1])
        store.create("table", ({ROWS}, 1024), owned=True), store.put("owned", 1, owned=True)
        print(), input()
    """
    with python(program, server.address) as owner:
        owner.stdout.readline()
        with long_write(server, store, pool, "table"):
            owner.kill()
            eventually(lambda: "owned" not in store)
            store.put("brief", 1, ttl=0.01)
            eventually(lambda: list(store) == ["table"])
    eventually(lambda: "table" not in store)


def test_tensors_that_are_each_others_operands_do_not_deadlock(store, pool):
    one, other = (store.put(name, np.ones(3 << 20, np.int32)) for name in "ab")

    def add(to, addend):
        for _ in range(10):
            to.add_(addend, alpha=0)

    for outcome in [pool.submit(add, one, other), pool.submit(add, other, one), pool.submit(add, one, one)]:
        outcome.result(60)
    assert one.sum() == other.sum() == 3 << 20


def test_a_writer_of_a_prefix_is_not_starved_by_writers_that_always_overlap(pool):
    locks, done, started = WriteLockTable(), threading.Event(), threading.Semaphore(0)
    holding = set()

    def write(name):
        while not done.is_set():
            locks.acquire(scope := Scope([name]), InternalCaller())
            holding.add(name)
            started.release()
            time.sleep(0.05)  # longer than the first reservation
            holding.remove(name)
            locks.release(scope)

    def write_all():
        locks.acquire(scope := Scope([], "p/"), InternalCaller())
        others = set(holding)
        locks.release(scope)
        return others

    for number in range(4):
        pool.submit(write, f"p/{number}")
        time.sleep(0.012)
    try:
        assert all(started.acquire(timeout=20) for _ in range(4))
        assert pool.submit(write_all).result(20) == set()
    finally:
        done.set()


def test_a_write_that_was_given_up_while_the_server_was_paused_never_lands(server):
    with server.connect("local", timeout=0.3) as hasty, server.connect() as store:
        tensor = hasty.put("t", [1])
        server.freeze()
        try:
            with pytest.raises(th.DeadlineError):
                tensor.fill_(2)
        finally:
            server.thaw()
        time.sleep(0.2)  # for the server to catch up with what it was sent
        assert store.get("t") == [1]
        store.delete("t")
