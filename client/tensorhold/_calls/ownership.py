"""Values that end with this process, or with their handle."""

import atexit
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress

from google.protobuf.message import Message

from tensorhold._common.errors import DeadlineError, TensorholdError
from tensorhold._common.protocol import wire
from tensorhold._common.system.finalizers import step
from tensorhold._common.system.threads import start_daemon
from tensorhold._drivers.blocking import run
from tensorhold._transport.connection import RECONNECT_SECONDS, Connection, calling
from tensorhold._transport.dial import Endpoint
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorRef


class _Process:
    """A forked child starts afresh: it owns nothing of its parent's."""

    def __init__(self) -> None:
        self.owner = os.urandom(16).hex()
        self.lock = threading.Lock()
        self.held_for_fork: dict[int, list[threading.RLock]] = {}  # by the thread that forks
        self.renewals: dict[tuple[str, str | None], _Renewal] = {}  # by address and token
        self.nameless: weakref.WeakKeyDictionary[Connection, _NamelessResults] = weakref.WeakKeyDictionary()
        self.dropped: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self.cleaning = threading.Lock()  # held by the thread that empties `dropped`


_process = _Process()


def owner() -> str:
    return _process.owner


async def _quietly(connection: Connection, name: str, request: Message) -> Message | TensorholdError:
    """A call that nobody waits for, so nobody is told if it fails."""
    try:
        response: Message = await connection.attempt(calling(wire.METHODS[name], request), repeatable=True, until=0)
    except TensorholdError as error:
        return type(error)()  # with no traceback to keep the connection alive
    return response


class _Renewal:
    """Renews this process's lease for as long as the server holds anything under it, even after `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.connection = Connection(replace(endpoint, timeout=RECONNECT_SECONDS))
        self.wanted = True
        self.calling = threading.RLock()
        self.running = threading.Lock()  # held by its thread

    def renew(self) -> None:
        if not self.running.acquire(blocking=False):
            return
        lease, gone_at = RECONNECT_SECONDS, math.inf
        while True:
            self.wanted = False
            with self.calling:
                response = run(_quietly(self.connection, "Renew", pb.RenewRequest(owner=owner())))
            if isinstance(response, pb.RenewResponse):
                held, lease, gone_at = response.held, response.lease_seconds, math.inf
            elif isinstance(response, DeadlineError):  # a paused server keeps its leases, however long the pause
                held, gone_at = True, math.inf
            else:
                gone_at = min(gone_at, time.monotonic() + lease)
                held = time.monotonic() < gone_at
            with _process.lock:
                if not held and not self.wanted:
                    del _process.renewals[self.connection.endpoint.address, self.connection.endpoint.token]
                    break
            time.sleep(lease / (16 if isinstance(response, TensorholdError) else 4))
        run(self.connection.close())


def keep_alive(connection: Connection) -> None:
    """Call it after making an owned value. If the server cannot watch this process, a thread renews a lease."""
    if not connection.binds_owner:
        with _process.lock:
            key = connection.endpoint.address, connection.endpoint.token
            renewal = _process.renewals.get(key) or _Renewal(connection.endpoint)
            renewal.wanted, _process.renewals[key] = True, renewal
            if not renewal.running.locked():  # it is new, or an interrupt came before its thread began
                start_daemon("tensorhold renewal", renewal.renew)


class _NamelessResults:
    """One connection's nameless results."""

    def __init__(self, connection: Connection) -> None:
        self.connection = weakref.ref(connection)
        self.alive: dict[str, weakref.ref[object]] = {}  # by name, a reference to each one's handle
        self.dropped: set[str] = set()
        self.calling = threading.RLock()
        connection.on_close.append(self.close)

    async def settle(self) -> float:
        """Delete the dropped results, and return the seconds taken. It needs no lock, as deleting twice is harmless."""
        started = time.monotonic()
        if connection := self.connection():
            while names := list(self.dropped)[:10_000]:
                request = pb.CommitRequest(deletes=[TensorRef(name=name) for name in names], missing_ok=True)
                if isinstance(await _quietly(connection, "Commit", request), TensorholdError):
                    return time.monotonic() - started  # the next call tries again
                for name in names:
                    self.alive.pop(name, None)
                self.dropped.difference_update(names)
            connection.backlog.pop(self.settle, None)
            if self.dropped:  # another was dropped while this entry was being removed
                connection.backlog[self.settle] = None
        return time.monotonic() - started

    async def close(self) -> None:
        self.dropped.update(self.alive)
        await self.settle()


def free_with(handle: object, connection: Connection, name: str) -> Callable[[], object]:
    """Delete a nameless result when its handle goes: before the next call, or sooner in the background."""
    with _process.lock:
        if connection not in _process.nameless:
            _process.nameless[connection] = _NamelessResults(connection)
        nameless = _process.nameless[connection]
        if not _process.cleaning.locked():
            start_daemon("tensorhold cleanup", _settle_dropped)
    # The garbage collector may free a handle in the middle of any code, so these steps take no lock and only queue the
    # delete. In a forked child they touch only copies of the parent's objects, which nothing there reads.
    steps = zip(
        step(nameless.dropped.add, name),
        step(connection.backlog.setdefault, nameless.settle),
        step(_process.dropped.put, connection),
        strict=False,
    )
    nameless.alive[name] = weakref.ref(handle, partial(next, steps))
    return partial(next, steps, None)


def _settle_dropped() -> None:
    if not _process.cleaning.acquire(blocking=False):
        return
    while True:
        connections = {_process.dropped.get()}
        time.sleep(0.02)  # a busy client's next call does it anyway, with no switch of threads
        connections.update(_process.dropped.get() for _ in range(_process.dropped.qsize()))
        while connections:
            nameless = _process.nameless[connection := connections.pop()]
            with nameless.calling:
                run(nameless.settle())
        del connection, nameless


@atexit.register
def _release_all() -> None:
    for renewal in list(_process.renewals.values()):
        run(_quietly(renewal.connection, "Renew", pb.RenewRequest(owner=owner(), release=True)))


def _pause_for_fork() -> None:
    """gRPC survives a fork only if no thread is in a call, so wait for the background calls, up to 0.1 s for each."""
    with _process.lock:
        locks = [each.calling for each in _process.renewals.values()]
        locks += [each.calling for each in _process.nameless.values()]
    held = _process.held_for_fork[threading.get_ident()] = []
    for lock in locks:
        held += compress([lock], step(lock.acquire, True, 0.1))  # in one C call, so Ctrl-C cannot lose a lock


def _resume() -> None:
    for lock in _process.held_for_fork.pop(threading.get_ident(), ()):
        lock.release()


def _start_afresh() -> None:
    global _process
    _process = _Process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_for_fork, after_in_parent=_resume, after_in_child=_start_afresh)
