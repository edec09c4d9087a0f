"""Connections that make quick calls at the same time share a thread, and none can hold up the others."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorhold._common.protocol.framing import LAST, FramedConnection
from tensorhold_server.transports.shared_loop import SharedEventLoop
from tests.servers import eventually

MUCH = bytes(range(256)) * 4096


class Desk:
    """Answers each request with the thread that served it. The request "wait" blocks until `proceed` is set.

    The answer to "much" is more than a socket holds.
    """

    def __init__(self):
        self.loop, self.proceed, self.waiting = SharedEventLoop(), threading.Event(), threading.Event()

    def _answer(self, connection, may_queue):
        request = connection.receive()[2]
        if request == b"wait":
            self.waiting.set()
            self.proceed.wait()
        response = MUCH if request == b"much" else threading.current_thread().name.encode()
        (connection.queue if may_queue else connection.send)(LAST, 0, response)
        return 1.0 if request in (b"wait", b"slow") else 0.0

    def connect(self):
        near, far = (FramedConnection(end, max_descriptors=0) for end in socket.socketpair())
        near.thread = threading.Thread(target=self.loop.serve, args=(far, self._answer), name="own", daemon=True)
        near.thread.start()
        return near


def ask(connection, request=b""):
    connection.send(LAST, 0, request)
    return connection.receive()[2].decode()


def gather(connections):
    deadline = time.monotonic() + 20
    while {ask(connection) for connection in connections} != {"shared loop"}:
        assert time.monotonic() < deadline


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def connections(desk):
    connections = [desk.connect() for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        # With the usual timeout, a busy machine would send a connection back to its own thread.
        patch.setattr("tensorhold_server.transports.shared_loop._HANDOVER_TIMEOUT_SECONDS", 60)
        gather(connections)
    yield connections
    desk.proceed.set()  # after a failure too, or the joins would never end
    for connection in connections:
        connection.close()
        connection.thread.join()


def test_a_connection_that_is_alone_or_slow_goes_back_to_its_own_thread(connections):
    assert [ask(connections[0]) for _ in range(100)][-1] == "own"
    ask(connections[1], b"slow")
    assert ask(connections[1]) == "own"


def test_a_call_that_blocks_holds_up_no_other(desk, connections):
    connections[0].send(LAST, 0, b"wait")
    desk.waiting.wait()
    gather(connections[1:])
    desk.proceed.set()
    connections[0].receive()
    assert ask(connections[0]) == "own"


def test_a_response_that_was_queued_before_a_call_that_blocks_is_still_sent(desk, connections):
    with desk.loop._lock:  # it stops the loop after one call, so that the next two come in one round
        connections[2].send(LAST, 0, b"")
        eventually(lambda: desk.loop._serving)
        connections[0].send(LAST, 0, b"")
        connections[1].send(LAST, 0, b"wait")
    desk.waiting.wait()
    assert connections[0].receive()[2] == b"shared loop"


def test_a_client_that_leaves_its_response_unread_holds_up_no_other(connections):
    connections[0].send(LAST, 0, b"much")
    eventually(connections[0].has_data)
    gather(connections[1:])
    assert connections[0].receive()[2] == MUCH
    assert ask(connections[0]) == "own"


def test_with_no_thread_to_take_over_everyone_goes_back_to_their_own(desk, connections, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    connections[0].send(LAST, 0, b"wait")
    desk.waiting.wait()
    assert {ask(connection) for _ in range(10) for connection in connections[1:]} == {"own"}
    desk.proceed.set()


def test_many_clients_mix_quick_calls_with_waits_and_loans(local_store):
    def work(number):
        for turn in range(150):
            values = np.full(100_000 if turn % 37 == number else 4, turn + number)
            version = local_store.put(f"t{number}", values).version
            assert np.array_equal(local_store.get(f"t{number}"), values)
            if turn % 50 == number:
                with pytest.raises(TimeoutError):
                    local_store.wait(f"t{number}", newer_than=version, timeout=0.01)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
