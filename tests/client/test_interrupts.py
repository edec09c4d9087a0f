"""After Ctrl-C at any moment the Store still works and nothing has leaked. A timeout is a deadline."""

import contextlib
import dataclasses
import functools
import itertools
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.protocol import framing, wire
from tensorhold._common.system import parallel
from tensorhold.v1.store_pb2 import InfoResponse
from tests.client.interrupter import CALLS
from tests.servers import Server, eventually, free_port, scrape


@pytest.fixture(scope="module")
def server():
    port = free_port()
    with Server("--metrics", port) as server:
        server.metrics_port = port
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_point_of_a_call_breaks_and_leaks_nothing(host_store, call):
    command = [sys.executable, "-m", "tests.client.interrupter", host_store.address, host_store.transport, call]
    points = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=300)
    assert int(points) > 50


@contextlib.contextmanager
def signals(handler):
    """Every 10 ms, as from a profiler."""
    done = threading.Event()

    def send():
        while not done.wait(0.01):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous, sender = signal.signal(signal.SIGUSR1, lambda *_: handler()), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def once(action):
    """A handler that acts at the tenth signal, by when a call is well under way."""
    ticks = itertools.count()
    return lambda: next(ticks) == 10 and action()


def raising(error):
    def action():
        raise error

    return once(action)


WAITS = [
    lambda store: store.wait("t"),
    lambda store: store.get_many("t", newer_than=0),
    lambda store: next(store.watch("t")),
]


def test_ctrl_c_ends_a_wait_on_the_server_too(server, transport):
    def open_calls():
        return sum(count for key, count in scrape(server.metrics_port).items() if key[0] == "tensorhold_open_calls")

    def ctrl_c():
        eventually(open_calls)
        raise KeyboardInterrupt

    with server.connect(transport) as store:
        for wait in WAITS:
            with pytest.raises(KeyboardInterrupt), signals(once(ctrl_c)):
                wait(store)
            eventually(lambda: not open_calls())
            assert "t" not in store


def test_an_alarms_own_error_is_not_taken_for_the_connections(host_store):
    with pytest.raises(TimeoutError, match="the alarm's"), signals(raising(TimeoutError("the alarm's"))):
        host_store.wait("t", timeout=20)


def test_a_signal_handler_may_use_the_store_in_the_midst_of_a_wait(host_store):
    with signals(once(lambda: host_store.put("t", [7]))):
        assert host_store.wait("t", timeout=20).copy_to_host() == 7


def test_an_interrupt_stops_the_pool_before_it_is_raised():
    running, done = [], []

    def work(item):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        running.append(item)
        time.sleep(0.01)
        done.append(item)

    with pytest.raises(KeyboardInterrupt):
        parallel.run(work, range(1000))
    assert len(running) == len(done) < 999


def test_a_frozen_server_is_a_timeout_whatever_signals_come_and_sockets_default_to(server, transport, request):
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    socket.setdefaulttimeout(1e-6)
    request.addfinalizer(server.thaw)
    with server.connect(transport, timeout=30) as store:
        store.put("u", [1]).reshape((1, 1))  # which leaves a delete for the next call to do first
        store._connection.endpoint = dataclasses.replace(store._connection.endpoint, timeout=0.1)
        server.freeze()
        calls = [store.info, lambda: store.get("u"), lambda: store.watch("u")]
        calls += [functools.partial(store.put, "u", np.zeros(nbytes, "u1")) for nbytes in (1, 255 << 10, 16 << 20)]
        with signals(lambda: None):
            for call in calls:
                with pytest.raises(th.DeadlineError):
                    call()


@contextlib.contextmanager
def stand_in(path, answer):
    """A local socket that greets its clients, and leaves their other calls to `answer`."""

    def converse(line):
        with contextlib.suppress(OSError), line.socket:
            while line.receive()[1] == wire.METHODS["Info"].number:
                line.send(framing.LAST, 0, InfoResponse(server_version=th.__version__).SerializeToString())
            answer(line)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                line = framing.FramedConnection(listener.accept()[0], max_descriptors=4)
                threading.Thread(target=converse, args=(line,), daemon=True).start()

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield path
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("pause", [0, 0.02])
def test_a_server_that_is_never_silent_and_never_done_is_a_timeout(tmp_path, pause):
    hung_up = threading.Event()

    def trickle(line):
        with pytest.raises(ConnectionError):  # noqa: PT012
            while True:
                line.send(framing.MORE, 0, b"")
                time.sleep(pause)
        hung_up.set()

    with stand_in(tmp_path / "s", trickle) as path, th.connect(path, timeout=0.5) as store:
        with pytest.raises(th.DeadlineError, match=r"within 0\.5 s"):
            store.get("t")
        assert hung_up.wait(20)


def test_reconnecting_does_not_start_the_timeout_again(tmp_path):
    tries = []

    def stall_and_hang_up(line):
        tries.append(line)
        time.sleep(0.4)

    with stand_in(tmp_path / "s", stall_and_hang_up) as path, th.connect(path, timeout=0.7) as store:
        with pytest.raises((th.DeadlineError, th.UnavailableError)):
            store.get("t")
        assert len(tries) <= 2


def test_the_block_of_an_edit_does_not_count_towards_the_timeout(local_store):
    local_store.put("t", [1])
    with th.connect(local_store.address, timeout=1) as store, store["t"].edit() as array:
        array[0] = 2
        time.sleep(1.1)
    assert local_store.get("t") == 2
