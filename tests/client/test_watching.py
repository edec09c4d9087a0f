import concurrent.futures
import signal
import subprocess

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.servers import Server, eventually, python


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(500) as pool:
        yield pool


def test_a_waiter_wakes_for_a_newer_version_only(host_store, pool):
    first = host_store.put("t", [1])
    assert host_store.wait("t").version == first.version
    waiter = pool.submit(host_store.wait, "t", newer_than=first.version, timeout=60)
    host_store.put("t2", [5])
    with pytest.raises(TimeoutError, match="cannot wait for 't'"):
        host_store.wait("t", newer_than=first.version, timeout=0.05)
    assert not waiter.done()
    assert first.add_(1).version == waiter.result().version


def test_a_batch_waiter_gets_a_whole_version_and_holds_nothing_meanwhile(host_store, pool, settled):
    version = host_store.put_many({"a": 1, "b": 1}, prefix="m/")
    by_prefix = pool.submit(host_store.view_many, "m/", newer_than=version, timeout=60)
    by_names = pool.submit(host_store.get_many, ["m/a", "late"], newer_than=0, timeout=60)
    with pytest.raises(th.DeadlineError):
        host_store.get_many("m/", newer_than=version, timeout=0.05)
    host_store.put("m2", 0), host_store.delete("m2")
    settled(host_store)
    newer = host_store.put_many({"m/a": 2, "m/b": 2, "late": 3})
    assert (by_prefix.result(), by_prefix.result().version) == ({"a": 2, "b": 2}, newer)
    assert by_names.result() == {"m/a": 2, "late": 3}


def test_a_watch_gives_each_commit_under_its_prefix_in_order(host_store):
    start = host_store.put("m/early", 0).version
    with host_store.watch("m/") as commits:
        one = host_store.put_many({"m/a": 1, "other": 1})
        host_store["m/a"].reshape(-1)
        host_store.put("other", 2)
        two = host_store.rename("m/a", "m/b").version
        expected = [th.Commit(one, ["m/a"], []), th.Commit(two, ["m/b"], ["m/a"])]
        assert [next(commits), next(commits)] == expected
    assert list(commits) == []
    with host_store.watch("m/", since=start) as replay:
        assert [next(replay), next(replay)] == expected


def test_closing_a_watch_or_its_store_ends_the_iteration_on_another_thread(server_on, transport, pool):
    store = th.connect(server_on("cpu"), transport=transport)
    first, second = store.watch("quiet/"), store.watch("quiet/")
    ends = [pool.submit(list, first), pool.submit(list, second)]
    first.close()
    assert ends[0].result(20) == []
    store.close()
    assert ends[1].result(20) == []


def test_a_commit_too_large_for_one_message_is_one_event(host_store):
    names = [f"{i:01000}" for i in range(5000)]
    with host_store.watch() as commits:
        host_store.put_many(dict.fromkeys(names, np.zeros(1)))
        assert next(commits).changed == names


@pytest.mark.slow
def test_a_watcher_that_falls_behind_is_told_and_caught_up(server_on, transport, local_store):
    program = """
        commits = th.connect(sys.argv[1], transport=sys.argv[2]).watch()
        print()
        lost = next(commit for commit in commits if commit.lost)
        print(sorted(name[:5] for name in lost.changed))
    """
    long = "x" * 1000
    with python(program, server_on("cpu"), transport) as watcher:
        watcher.stdout.readline()
        frozen = needs.module("psutil").Process(watcher.pid)
        frozen.suspend()
        for _ in range(30):  # more than any socket's buffers hold
            local_store.put_many(dict.fromkeys([f"{i}{long}" for i in range(1000)], np.zeros(1)), prefix="fill/")
        local_store.delete_many("fill/")
        local_store.put("first", 0)
        busy = local_store.put("often", 0)
        for _ in range(local_store.info().limits["watch_backlog"]):
            busy.fill_(1)
        frozen.resume()
        assert watcher.stdout.read() == "['first', 'often']\n"


@pytest.mark.slow
def test_waits_and_watches_carry_on_across_a_restart(transport, pool):
    with Server() as server, server.connect(transport) as store, store.watch() as commits:
        before = store.put("t", [1]).version
        assert next(commits).version == before
        waiter = pool.submit(store.view_many, "t", newer_than=before)
        patient = pool.submit(store.wait, "t", newer_than=before, timeout=60)
        assert server.stop() == 0
        server.start()
        after = store.put("t", [2]).version
        assert waiter.result(30).version == patient.result(30).version == after
        assert next(commits) == th.Commit(after, ["t"], [], lost=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", ["store.wait('never')", "next(store.watch('never'))", "store.get_many('never', newer_than=0)"]
)
def test_ctrl_c_ends_a_wait_and_the_store_still_works(server_on, transport, call):
    program = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        store = th.connect(sys.argv[1], transport=sys.argv[2])
        try:
            print(), {call}
        except KeyboardInterrupt:
            print("never" in store)
    """
    with python(program, server_on("cpu"), transport) as waiter:
        waiter.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(0.2)
        waiter.send_signal(signal.SIGINT)
        assert waiter.communicate(timeout=20)[0] == "False\n"


def test_five_hundred_idle_waiters_hold_up_no_other_call(pool):
    with Server() as server, server.connect("grpc", timeout=30) as store:
        process = needs.module("psutil").Process(server.process.pid)
        waiters = [pool.submit(store.wait, "go", timeout=120) for _ in range(500)]
        eventually(lambda: process.num_threads() > 500)
        assert store.put("other", [1, 2]).sum() == 3
        assert not any(waiter.done() for waiter in waiters)
        version = store.put("go", 0).version
        assert {waiter.result().version for waiter in waiters} == {version}


def test_nameless_results_take_no_room_in_the_history(local_store):
    tensor = local_store.put("t", np.ones(4))
    real = local_store.put("u", 1).version
    results = [tensor.reshape((2, 2)) for _ in range(local_store.info().limits["watch_backlog"])]
    with local_store.watch(since=tensor.version) as commits:
        assert (next(commits), results[-1].shape) == (th.Commit(real, ["u"], []), (2, 2))


def test_the_history_is_bounded_in_bytes(local_store):
    since = local_store.info().version
    for _ in range(30):  # 30 MB of names
        local_store.put_many(dict.fromkeys([f"{i:01000}" for i in range(1000)], np.zeros(1)))
    with local_store.watch(since=since) as commits:
        assert next(commits).lost


def test_calls_that_take_one_name_say_so_when_given_a_prefix(host_store, pool):
    early = pool.submit(host_store.wait, "m/", timeout=60)
    host_store.put("m/a", 1)
    with pytest.raises(th.InvalidArgumentError, match="takes one name, and not a prefix: use view_many"):
        early.result()
    for call in (host_store.get, host_store.view, host_store.delete, host_store.__getitem__):
        with pytest.raises(th.NotFoundError, match="takes one name, and not a prefix"):
            call("m/")
    for call in (host_store.copy, host_store.rename):
        with pytest.raises(th.NotFoundError, match="takes one name, and not a prefix"):
            call("m/", "n/")
    first = host_store.put("m/", 2)
    waiter = pool.submit(host_store.wait, "m/", newer_than=first.version, timeout=60)
    assert first.add_(1).version == waiter.result().version
    assert host_store.copy("m/", "n/").copy_to_host() == 3
