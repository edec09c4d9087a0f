"""Connections that make quick calls at the same time share a thread, and none can hold up the others."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorhold._common.protocol.framing import LAST, FramedConnection
from tensorhold_server.transports.crowd import Crowd


class Desk:
    """Answers each request with the thread that served it. The request "wait" blocks until `proceed` is set."""

    def __init__(self):
        self.crowd, self.proceed, self.waiting = Crowd(self._answer), threading.Event(), threading.Event()

    def _answer(self, line):
        request = line.receive()[2]
        if request == b"wait":
            self.waiting.set()
            self.proceed.wait()
        line.send(LAST, 0, threading.current_thread().name.encode())
        return 1.0 if request else 0.0

    def connect(self):
        near, far = (FramedConnection(end, max_descriptors=0) for end in socket.socketpair())
        near.thread = threading.Thread(target=self.crowd.serve, args=(far,), name="own", daemon=True)
        near.thread.start()
        return near


def ask(line, request=b""):
    line.send(LAST, 0, request)
    return line.receive()[2].decode()


def gather(lines):
    deadline = time.monotonic() + 20
    while {ask(line) for line in lines} != {"local crowd"}:
        assert time.monotonic() < deadline


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def lines(desk):
    lines = [desk.connect() for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tensorhold_server.transports.crowd._PATIENCE_SECONDS", 60
        )  # or a busy machine would send one away
        gather(lines)
    yield lines
    desk.proceed.set()  # after a failure too, or the joins would never end
    for line in lines:
        line.close()
        line.thread.join()


def test_a_connection_that_is_alone_or_slow_goes_back_to_its_own_thread(lines):
    assert [ask(lines[0]) for _ in range(100)][-1] == "own"
    ask(lines[1], b"slow")
    assert ask(lines[1]) == "own"


def test_a_call_that_blocks_holds_up_no_other(desk, lines):
    lines[0].send(LAST, 0, b"wait")
    desk.waiting.wait()
    gather(lines[1:])
    desk.proceed.set()
    lines[0].receive()
    assert ask(lines[0]) == "own"


def test_with_no_thread_to_take_over_everyone_goes_back_to_their_own(desk, lines, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    lines[0].send(LAST, 0, b"wait")
    desk.waiting.wait()
    assert {ask(line) for _ in range(10) for line in lines[1:]} == {"own"}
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
