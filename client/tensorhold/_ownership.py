"""Values that end with this process, or with their handle."""

import atexit
import os
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from google.protobuf.message import Message

from tensorhold._connection import RECONNECT_SECONDS, Connection, unary
from tensorhold._dial import Endpoint
from tensorhold._shared import wire
from tensorhold._shared.errors import TensorholdError
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorRef


class _Process:
    """A forked child starts afresh: it owns nothing of its parent's."""

    def __init__(self) -> None:
        self.owner = secrets.token_hex(16)
        self.lock = threading.Lock()
        self.held_for_fork: dict[int, list[threading.RLock]] = {}  # by the thread that forks
        self.renewals: dict[str, _Renewal] = {}
        self.unnamed: weakref.WeakKeyDictionary[Connection, _Unnamed] = weakref.WeakKeyDictionary()
        self.dropped: queue.SimpleQueue[Connection] | None = None


_process = _Process()


def owner() -> str:
    return _process.owner


def _quietly(connection: Connection, name: str, request: Message) -> Message | None:
    """A call that nobody waits for, so nobody is told if it fails."""
    with suppress(TensorholdError):
        response: Message = connection.attempt(
            lambda transport: unary(transport, wire.METHODS[name], request), repeatable=True, patience=0
        )
        return response
    return None


class _Renewal:
    """Renews this process's lease for as long as the server holds anything under it, even after `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.connection = Connection(replace(endpoint, timeout=RECONNECT_SECONDS))
        self.wanted = True
        self.calling = threading.RLock()
        threading.Thread(target=self._run, name="tensorhold renewal", daemon=True).start()

    def _run(self) -> None:
        lease, heard = RECONNECT_SECONDS, time.monotonic()
        while True:
            self.wanted = False
            with self.calling:
                response = _quietly(self.connection, "Renew", pb.RenewRequest(owner=owner()))
            held = time.monotonic() < heard + lease
            if isinstance(response, pb.RenewResponse):
                held, lease, heard = response.held, response.lease_seconds, time.monotonic()
            with _process.lock:
                if not held and not self.wanted:
                    del _process.renewals[self.connection.endpoint.address]
                    break
            time.sleep(lease / (4 if response else 16))
        self.connection.close()


def keep_alive(connection: Connection) -> None:
    """Call it after making an owned value."""
    if not connection.binds_owner:
        with _process.lock:
            address = connection.endpoint.address
            renewal = _process.renewals.get(address) or _Renewal(connection.endpoint)
            renewal.wanted, _process.renewals[address] = True, renewal


class _Unnamed:
    """One connection's nameless results."""

    def __init__(self, connection: Connection) -> None:
        self.connection = weakref.ref(connection)
        self.alive: set[str] = set()
        self.dropped: list[str] = []
        self.calling = threading.RLock()
        connection.on_close.append(self.close)

    def drop(self, name: str, connection: Connection, process: _Process) -> None:
        """A finalizer, which may run within any other code: so it takes no lock, and leaves the call for later."""
        if process is _process and name in self.alive:
            self.dropped.append(name)
            connection.backlog[self.settle] = None
            assert process.dropped is not None
            process.dropped.put(connection)

    def settle(self) -> None:
        with self.calling:
            if connection := self.connection():
                while names := self.dropped[:10_000]:
                    deletes = [TensorRef(name=name) for name in names]
                    if _quietly(connection, "Commit", pb.CommitRequest(deletes=deletes, missing_ok=True)) is None:
                        return  # the next call tries again
                    self.alive.difference_update(names)
                    del self.dropped[: len(names)]
                connection.backlog.pop(self.settle, None)

    def close(self) -> None:
        self.dropped += list(self.alive)
        self.settle()


def free_with(handle: object, connection: Connection, name: str) -> Callable[[], object]:
    """Delete a nameless result when its handle goes: before the next call, or sooner in the background."""
    with _process.lock:
        if connection not in _process.unnamed:
            _process.unnamed[connection] = _Unnamed(connection)
        unnamed = _process.unnamed[connection]
        if _process.dropped is None:
            _process.dropped = queue.SimpleQueue()
            threading.Thread(target=_settle_dropped, name="tensorhold cleanup", daemon=True).start()
    unnamed.alive.add(name)
    drop = weakref.finalize(handle, unnamed.drop, name, connection, _process)
    drop.atexit = False
    return drop


def _settle_dropped() -> None:
    assert _process.dropped is not None
    while True:
        connections = {_process.dropped.get()}
        time.sleep(0.02)  # a busy client's next call does it anyway, with no switch of threads
        connections.update(_process.dropped.get() for _ in range(_process.dropped.qsize()))
        while connections:
            _process.unnamed[connections.pop()].settle()


@atexit.register
def _release_all() -> None:
    for renewal in list(_process.renewals.values()):
        _quietly(renewal.connection, "Renew", pb.RenewRequest(owner=owner(), release=True))


def _pause_for_fork() -> None:
    """gRPC prepares for a fork only while no thread is in a call. A stalled server gets a moment, no more."""
    with _process.lock:
        locks = [each.calling for each in _process.renewals.values()]
        locks += [each.calling for each in _process.unnamed.values()]
    _process.held_for_fork[threading.get_ident()] = [lock for lock in locks if lock.acquire(timeout=0.1)]


def _resume() -> None:
    for lock in _process.held_for_fork.pop(threading.get_ident()):
        lock.release()


def _start_afresh() -> None:
    global _process
    _process = _Process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume, after_in_child=_start_afresh)
