"""Compiling faster kernels in the background, while callers do the same work in a slower way."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

Key = TypeVar("Key")
Code = TypeVar("Code")


class CompileQueue(Generic[Key, Code]):
    """Builds each key once, on a thread that lasts as long as there is work. A failure costs only speed."""

    def __init__(self, device: str, build: Callable[[Key], Code]) -> None:
        self._device, self._build = device, build
        self.ready: dict[Key, Code] = {}
        self.ordered: set[Key] = set()  # every key ever ordered, so that one that fails is not tried on every call
        self._queue: list[Key] = []
        self._changed = threading.Condition()
        self._working = self._has_failed = False

    def get_if_ready(self, key: Key) -> Code | None:
        """The kernel, unless it has yet to be compiled: then it goes to the front of the queue."""
        code = self.ready.get(key)
        if code is None:
            self.order([key])
        return code

    def order(self, keys: Sequence[Key]) -> None:
        """Compile these in the background, ahead of earlier orders."""
        with self._changed:
            fresh = [key for key in keys if key not in self.ordered or key in self._queue]
            self.ordered.update(fresh)
            self._queue = list(dict.fromkeys([*fresh, *self._queue]))
            if self._queue and not self._working:
                threading.Thread(target=self._work, name="tensorhold-kernels", daemon=True).start()
                self._working = True

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the queue has run out of work, within `timeout` seconds."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._working, timeout)

    def cancel(self) -> None:
        """Drop the orders that have not been started."""
        with self._changed:
            self._queue.clear()

    def _work(self) -> None:
        while (key := self._next()) is not None:
            try:
                self.ready[key] = self._build(key)
            except Exception as error:
                level = logging.DEBUG if self._has_failed else logging.WARNING
                log.log(level, "cannot compile a kernel for %s, so some large work is slower: %s", self._device, error)
                self._has_failed = True

    def _next(self) -> Key | None:
        with self._changed:
            self._working = bool(self._queue)
            self._changed.notify_all()
            return self._queue.pop(0) if self._queue else None
