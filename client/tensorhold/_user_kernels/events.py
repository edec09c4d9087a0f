"""Launches under way. Each Store runs its own in the order issued, on one background thread."""

import atexit
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from tensorhold._common.errors import DeadlineError, FailedPreconditionError, KernelError, TensorholdError, quote
from tensorhold._transport import relay
from tensorhold._transport.connection import Connection

_moments = itertools.count()


@dataclass(eq=False)
class _Failure:
    """Shared by the launch that failed and by those that came after it, so that it is reported once."""

    cause: str
    reported_at: int = -1


class Event:
    """One launch, which may not have ended yet."""

    def __init__(self, name: str) -> None:
        self._name, self._issued_at, self._pid = name, next(_moments), os.getpid()
        # Not a `threading.Event`, whose lock an interrupted `wait` can leave held.
        self._ended = False
        self._waiters: list[SimpleQueue[None]] = []
        self._elapsed = 0.0
        self._error_type = TensorholdError
        self._message = ""
        self._failure: _Failure | None = None

    def __repr__(self) -> str:
        return f"Event({self._name!r}, {'pending' if not self.done() else 'failed' if self._failure else 'done'})"

    def done(self) -> bool:
        """Whether the launch has ended, well or badly. It never blocks."""
        return self._ended

    def wait(self, timeout: float | None = None) -> None:
        """Block until the launch is committed, or raise its error. A `timeout` leaves it running."""
        self._join(timeout)
        if self._failure:
            raise self._report()

    @property
    def elapsed(self) -> float:
        """The seconds that the kernel itself ran. It waits as `wait` does."""
        self.wait()
        return self._elapsed

    def _join(self, timeout: float | None = None) -> None:
        if not self.done():
            if self._pid != os.getpid():
                raise FailedPreconditionError(f"the launch of {quote(self._name)} belongs to the parent process")
            waiter: SimpleQueue[None] = SimpleQueue()
            self._waiters.append(waiter)
            try:
                if not self._ended:
                    waiter.get(timeout=None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
            except Empty:
                raise DeadlineError(f"the launch of {quote(self._name)} did not end within {timeout} s") from None
            finally:
                self._waiters.remove(waiter)

    def _end(self) -> None:
        self._ended = True
        for waiter in list(self._waiters):
            waiter.put(None)

    def _run(self, work: list[Callable[[], float]], after: Sequence["Event"]) -> None:
        """Takes the work out of its list, so that its tensors are let go before the event ends."""
        try:
            for earlier in after:
                earlier._join()
                if failure := earlier._failure:
                    self._failure = failure
                    raise KernelError(f"cannot launch {quote(self._name)} after a launch that failed: {failure.cause}")
            self._elapsed = work[0]()
        except Exception as error:
            self._error_type = type(error) if isinstance(error, TensorholdError) else TensorholdError
            self._message = str(error)
            self._failure = self._failure or _Failure(self._message)
        finally:
            work.clear()

    def _is_unreported(self) -> bool:
        return self._failure is not None and self._failure.reported_at < self._issued_at

    def _report(self) -> TensorholdError:
        assert self._failure is not None
        self._failure.reported_at = next(_moments)
        return self._error_type(self._message)


class _Queue:
    """One connection's launches. Its thread ends with it, and the interpreter waits for that thread at exit."""

    def __init__(self, connection: Connection) -> None:
        self._backlog = connection.backlog
        self._thread = ThreadPoolExecutor(1, "tensorhold-launches")
        self._lock = threading.Lock()
        self._last: Event | None = None
        self._failed: list[Event] = []

    def submit(self, name: str, work: Callable[[], float], after: Sequence[Event]) -> Event:
        with self._lock:
            event, previous = Event(name), self._last
            self._last, self._backlog[self.settle] = event, None
            with suppress(RuntimeError):
                self._thread.submit(self._run, event, [work], after)
                return event
        # The main thread has ended, and with it the background one.
        if previous:
            previous._join()
        self._run(event, [work], after)
        return event

    def drain(self) -> None:
        if last := self._last:
            last._join()

    def settle(self) -> None:
        """Before another call: wait for the launches so far, and raise an error that nobody has seen."""
        self.drain()
        if error := self._next_error():
            raise error

    def close(self) -> None:
        self.drain()
        while error := self._next_error():
            warnings.warn(f"nobody waited for a launch that failed: {error}", RuntimeWarning, stacklevel=4)

    def _run(self, event: Event, work: list[Callable[[], float]], after: Sequence[Event]) -> None:
        event._run(work, after)
        if event._failure:
            with self._lock:
                # One event stands for each failure, however long the chain behind it.
                self._failed = [each for each in self._failed if each._is_unreported()]
                if all(each._failure is not event._failure for each in self._failed):
                    self._failed.append(event)
        event._end()

    def _next_error(self) -> TensorholdError | None:
        with self._lock:
            while self._failed:
                if (event := self._failed.pop(0))._is_unreported():
                    return event._report()
            if self._last is None or self._last.done():
                self._backlog.pop(self.settle, None)
            return None


_queues: "weakref.WeakKeyDictionary[Connection, _Queue]" = weakref.WeakKeyDictionary()


def submit(connection: Connection, name: str, work: Callable[[], float], after: Sequence[Event]) -> Event:
    """Run `work`, which returns the time elapsed, after the connection's earlier launches and those events."""
    if connection.closed:
        raise FailedPreconditionError("the store is closed")
    queue = _queues.get(connection) or _queues.setdefault(connection, _Queue(connection))
    if connection.on_close[-1:] != [queue.close]:  # it must come first, before nameless arguments are freed
        connection.on_close.append(queue.close)
    # An interrupt within `submit` could leave an event that never runs, or the executor's own locks held.
    return relay.call(partial(queue.submit, name, work, after))


@atexit.register
def _close_all() -> None:
    for queue in list(_queues.values()):
        queue.close()


def _drain_all() -> None:
    """So that a forked child sees the results, and inherits no gRPC call under way."""
    for queue in list(_queues.values()):
        queue.drain()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_drain_all, after_in_child=_queues.clear)
