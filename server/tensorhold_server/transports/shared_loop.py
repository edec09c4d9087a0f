"""The shared event loop: one thread for all of the framed connections that are making quick calls at the same time.

On threads of their own, they would spend longer passing the GIL between cores than working. Each keeps its thread,
which sleeps until the connection is alone again or makes a slow call.

The loop answers all of the calls that are waiting before it sends any response. A response wakes its client, which
would take the loop's core and leave its caches cold for the next call.
"""

import logging
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorhold._common.protocol.framing import FramedConnection
from tensorhold_server.process.alarm import Alarm

log = logging.getLogger(__name__)

_QUICK_SECONDS = 300e-6
_HANDOVER_TIMEOUT_SECONDS = 2e-3  # that one call may block the loop before a new thread takes over the others
_QUICK_CALLS = 4  # in a row, before a connection joins the loop
_LONE_CALLS = 64  # in a row with no other connection calling, before it leaves

Answer: TypeAlias = Callable[[FramedConnection, bool], float | None]
"""Serves one call, and may leave its last response queued if told so. It gives the seconds that the call took, or
None if the connection is finished."""


@dataclass(eq=False, slots=True)
class _LoopMember:
    connection: FramedConnection
    answer: Answer
    quick_calls: int = 0
    is_open: bool = True
    left: threading.Event = field(default_factory=threading.Event)


class SharedEventLoop:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ready = select.epoll()
        self._members: dict[int, _LoopMember] = {}
        self._latest: _LoopMember | None = None
        self._lone_calls = 0  # that `_latest` has made since any other connection made one
        self._led = False
        self._serving: _LoopMember | None = None  # the connection whose call the loop is running
        self._answered: list[_LoopMember] = []  # whose responses it has yet to send
        self._due = 0.0
        self._watchdog = Alarm("shared loop watchdog", self._relieve_if_stuck)

    def serve(self, connection: FramedConnection, answer: Answer) -> None:
        """Serve a connection until it closes, on the calling thread or on the loop."""
        member = _LoopMember(connection, answer)
        while member.is_open:
            if self._take_call(member, on_loop=False) and not self._lone_calls and self._join(member):
                member.left.wait()
                member.left.clear()
                try:
                    connection.flush()
                except OSError:
                    return

    def _take_call(self, member: _LoopMember, *, on_loop: bool) -> bool:
        """Serve one call. Returns whether the connection's next call should run on the loop."""
        try:
            seconds = member.answer(member.connection, on_loop)
        except OSError:  # the client hung up
            seconds = None
        except Exception:
            log.exception("a connection failed")
            seconds = None
        member.is_open = seconds is not None
        member.quick_calls = member.quick_calls + 1 if seconds is not None and seconds < _QUICK_SECONDS else 0
        self._lone_calls, self._latest = self._lone_calls + 1 if self._latest is member else 0, member
        # Epoll would not report a request that is already in the connection's read buffer.
        return (
            member.quick_calls >= _QUICK_CALLS and self._lone_calls < _LONE_CALLS and not member.connection.within_frame
        )

    def _join(self, member: _LoopMember) -> bool:
        with self._lock:
            self._led = self._led or self._start_leader()
            if self._led:
                self._members[member.connection.socket.fileno()] = member
                self._ready.register(member.connection.socket, select.EPOLLIN)
            return self._led

    def _remove(self, member: _LoopMember) -> None:
        self._ready.unregister(member.connection.socket)
        del self._members[member.connection.socket.fileno()]

    def _start_leader(self) -> bool:
        with suppress(RuntimeError):  # the system has no more threads
            threading.Thread(target=self._lead, name="shared loop", daemon=True).start()
            return True
        return False

    def _lead(self) -> None:
        while True:
            self._send_responses()
            for fd, _ in self._ready.poll():
                self._due = time.monotonic() + _HANDOVER_TIMEOUT_SECONDS
                member = self._serving = self._members[fd]
                self._watchdog.by(self._due)
                stays = self._take_call(member, on_loop=True)
                with self._lock:
                    relieved = self._serving is not member
                    if not relieved:
                        self._serving = None
                        if stays:
                            self._answered.append(member)
                        else:
                            self._remove(member)
                if relieved or not stays:
                    _sent(member.connection)  # sooner than its own thread would get to it
                    member.left.set()
                if relieved:
                    return

    def _send_responses(self) -> None:
        """A connection that does not take its response at once is left to its own thread, which can wait."""
        answered, self._answered = self._answered, []
        for member in answered:
            if not _sent(member.connection):
                with self._lock:
                    self._remove(member)
                member.left.set()

    def _relieve_if_stuck(self) -> None:
        with self._lock:
            if (member := self._serving) is None:
                return
            if time.monotonic() < self._due:
                self._watchdog.by(self._due)
                return
            self._serving = None
            self._remove(member)
            self._led = self._start_leader()
            if not self._led:
                self._answered.clear()
                for other in list(self._members.values()):
                    self._remove(other)
                    other.left.set()


def _sent(connection: FramedConnection) -> bool:
    """Send what is queued, without waiting. Returns whether all of it went."""
    try:
        return connection.write()
    except OSError:
        return False
