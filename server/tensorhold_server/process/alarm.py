"""Work that is due at some time, done on a thread that otherwise sleeps."""

import logging
import math
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)


class Alarm:
    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._work = work
        self._due = math.inf
        self._changed = threading.Condition(threading.Lock())
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def by(self, deadline: float) -> None:
        """Have the work start at this `time.monotonic()`, unless it is due sooner."""
        if deadline < self._due:
            with self._changed:
                self._due = min(deadline, self._due)
                self._changed.notify()

    def within(self, seconds: float) -> None:
        self.by(time.monotonic() + seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                while (left := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX / 2))
                self._due = math.inf
            try:
                self._work()
            except Exception:
                log.exception("%s failed", threading.current_thread().name)


class LeaseClock:
    """A clock for leases, which stands still while the server is paused, since no client could be heard then.

    A pause shows as a long gap between two readings. So whoever awaits a deadline must read it as `next_reading` says.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._step = lease_seconds / 8
        self._lock = threading.Lock()
        self._now = self._read_at = time.monotonic()

    def now(self) -> float:
        with self._lock:
            previous, self._read_at = self._read_at, time.monotonic()
            self._now += min(self._read_at - previous, 2 * self._step)
            return self._now

    def next_reading(self, deadline: float) -> float:
        """The `time.monotonic()` at which to look again whether the deadline has come."""
        return math.inf if deadline == math.inf else self._read_at + min(deadline - self._now, self._step)
