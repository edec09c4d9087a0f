"""Launches under way. Each Store runs its own in the order issued, on one background thread."""

import atexit
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensorhold._common.errors import DeadlineError, FailedPreconditionError, KernelError, TensorholdError, quote
from tensorhold._common.system import relay
from tensorhold._drivers.blocking import run
from tensorhold._drivers.effects import Latch, LatchSet, Operation
from tensorhold._drivers.methods import operation
from tensorhold._transport.connection import Connection

Work: TypeAlias = Callable[[], Operation[float]]

_moments = itertools.count()  # orders the starts of launches and the reports of their failures


@dataclass(eq=False)
class _Failure:
    """Shared by the launch that failed and by those that came after it, so that it is reported once."""

    cause: str
    reported_at: int = -1


class EventOperations:
    def __init__(self, name: str) -> None:
        self._name, self._issued_at, self._pid = name, next(_moments), os.getpid()
        self._ended = Latch()
        self._elapsed = 0.0
        self._error_type = TensorholdError
        self._message = ""
        self._failure: _Failure | None = None

    def __repr__(self) -> str:
        return f"Event({self._name!r}, {'pending' if not self.done() else 'failed' if self._failure else 'done'})"

    def done(self) -> bool:
        """Whether the launch has ended, well or badly. It never waits."""
        return self._ended.is_set

    @operation
    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the launch is committed, or raise its error. A `timeout` leaves it running."""
        await self._join(timeout)
        if self._failure:
            raise self._report()

    async def _seconds(self) -> float:
        await EventOperations.wait(self)
        return self._elapsed

    async def _join(self, timeout: float | None = None) -> None:
        if not self.done():
            if self._pid != os.getpid():
                raise FailedPreconditionError(f"the launch of {quote(self._name)} belongs to the parent process")
            if not await LatchSet(self._ended, timeout):
                raise DeadlineError(f"the launch of {quote(self._name)} did not end within {timeout} s")

    def _execute(self, work: list[Work], after: Sequence["EventOperations"]) -> None:
        """`work` is a list of one item, which this empties, so that its tensors are released before the event ends."""
        try:
            for earlier in after:
                run(earlier._join())
                if failure := earlier._failure:
                    self._failure = failure
                    raise KernelError(f"cannot launch {quote(self._name)} after a launch that failed: {failure.cause}")
            self._elapsed = run(work[0]())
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


class _LaunchQueue:
    """One connection's launches. Its thread ends with it, and the interpreter waits for that thread at exit."""

    def __init__(self, connection: Connection) -> None:
        from concurrent.futures import ThreadPoolExecutor  # which brings logging, and few programs launch kernels

        self._backlog = connection.backlog
        self._thread = ThreadPoolExecutor(1, "tensorhold-launches")
        self._lock = threading.Lock()
        self._last: EventOperations | None = None
        self._failed: list[EventOperations] = []

    def submit(self, event: EventOperations, work: Work, after: Sequence[EventOperations]) -> None:
        with self._lock:
            previous = self._last
            self._last, self._backlog[self.settle] = event, None
            with suppress(RuntimeError):
                self._thread.submit(self._run, event, [work], after)
                return
        # The interpreter is exiting and the executor takes no more work, so run the launch on this thread.
        if previous:
            run(previous._join())
        self._run(event, [work], after)

    async def drain(self) -> None:
        if last := self._last:
            await last._join()

    async def settle(self) -> None:
        """Before another call: wait for the launches so far, and raise an error that nobody has seen."""
        await self.drain()
        if error := self._next_error():
            raise error

    async def close(self) -> None:
        await self.drain()
        while error := self._next_error():
            warnings.warn(f"nobody waited for a launch that failed: {error}", RuntimeWarning, stacklevel=2)

    def _run(self, event: EventOperations, work: list[Work], after: Sequence[EventOperations]) -> None:
        event._execute(work, after)
        if event._failure:
            with self._lock:
                # One event stands for each failure, however long the chain behind it.
                self._failed = [each for each in self._failed if each._is_unreported()]
                if all(each._failure is not event._failure for each in self._failed):
                    self._failed.append(event)
        event._ended.set()

    def _next_error(self) -> TensorholdError | None:
        with self._lock:
            while self._failed:
                if (event := self._failed.pop(0))._is_unreported():
                    return event._report()
            if self._last is None or self._last.done():
                self._backlog.pop(self.settle, None)
            return None


_queues: "weakref.WeakKeyDictionary[Connection, _LaunchQueue]" = weakref.WeakKeyDictionary()


def submit(connection: Connection, event: EventOperations, work: Work, after: Sequence[EventOperations]) -> None:
    """Run `work`, which returns the time elapsed, after the connection's earlier launches and those events."""
    if connection.closed:
        raise FailedPreconditionError("the store is closed")
    queue = _queues.get(connection) or _queues.setdefault(connection, _LaunchQueue(connection))
    if connection.on_close[-1:] != [queue.close]:  # it must come first, before nameless arguments are freed
        connection.on_close.append(queue.close)
    # An interrupt within `submit` could leave an event that never runs, or the executor's own locks held.
    relay.call(partial(queue.submit, event, work, after))


@atexit.register
def _close_all() -> None:
    for queue in list(_queues.values()):
        run(queue.close())


def _drain_all() -> None:
    """So that a forked child sees the results, and inherits no gRPC call under way."""
    for queue in list(_queues.values()):
        run(queue.drain())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_drain_all, after_in_child=_queues.clear)
