"""Write locks on names and prefixes, which a writer may give up waiting for.

A free name goes to the oldest writer that can use it. A writer that is still waiting for other names does not keep it,
so one long write delays only the writers that need its names. That alone could starve a writer of many names. So once
all the locks that it found in its way have been released, it reserves its names for a moment, and for twice as long
each time that this happens.
"""

import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol, TypeAlias

Prefixes: TypeAlias = str | tuple[str, ...] | None

_FIRST_RESERVATION_SECONDS = 0.02


class Caller(Protocol):
    """The call that a write is for. `sleep` and `check` raise once its client has given up."""

    def waker(self) -> Callable[[], None]: ...
    def sleep(self, timeout: float | None) -> None: ...
    def check(self) -> None: ...


class InternalCaller:
    """The caller of the server's own writes, which never gives up."""

    def __init__(self) -> None:
        self._woken = threading.Event()

    def waker(self) -> Callable[[], None]:
        return self._woken.set

    def sleep(self, timeout: float | None) -> None:
        self._woken.wait(timeout)
        self._woken.clear()

    def check(self) -> None:
        pass


class Scope:
    """Some names, and perhaps all that start with some prefixes."""

    __slots__ = ("names", "prefixes")

    def __init__(self, names: Collection[str], prefix: Prefixes = None) -> None:
        self.names, self.prefixes = frozenset(names), (prefix,) if isinstance(prefix, str) else prefix or ()

    def has(self, name: str) -> bool:
        return name in self.names or name.startswith(self.prefixes)

    def has_any(self, names: Collection[str]) -> bool:
        prefixes = self.prefixes
        return not self.names.isdisjoint(names) or (bool(prefixes) and any(n.startswith(prefixes) for n in names))

    def overlaps(self, other: "Scope") -> bool:
        if not (self.prefixes or other.prefixes):
            return not self.names.isdisjoint(other.names)
        return any(one.has_any(two.names) or one.has_any(two.prefixes) for one, two in ((self, other), (other, self)))


class _Waiter:
    __slots__ = ("in_the_way", "reservation_seconds", "reserved_until", "scope", "wake")

    def __init__(self, scope: Scope, wake: Callable[[], None], in_the_way: set[Scope]) -> None:
        self.scope, self.wake, self.in_the_way = scope, wake, in_the_way
        self.reserved_until: float | None = None
        self.reservation_seconds = _FIRST_RESERVATION_SECONDS


class WriteLockTable:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._held: set[Scope] = set()
        self._waiters: dict[Scope, _Waiter] = {}  # oldest first

    def acquire(self, scope: Scope, caller: Caller) -> None:
        """Wait for the lock. If the caller gives up, this raises, and nothing is held."""
        with self._mutex:
            if not self._held and not self._waiters:
                self._held.add(scope)
                return
            in_the_way = set(filter(scope.overlaps, self._held))
            reserved = (each.scope for each in self._waiters.values() if each.reserved_until is not None)
            if not in_the_way and not any(map(scope.overlaps, reserved)):
                self._held.add(scope)
                return
            waiter = self._waiters[scope] = _Waiter(scope, caller.waker(), in_the_way)
        try:
            self._wait(waiter, caller)
        except BaseException:
            self.release(scope)
            raise

    def acquire_free(self, scope: Scope) -> list[set[str]]:
        """Narrow the scope to its names that are free, and lock those. Returns the others, by who holds them."""
        with self._mutex:
            busy = [set(filter(held.has, scope.names)) for held in self._held if held.overlaps(scope)]
            scope.names = scope.names.difference(*busy)
            self._held.add(scope)
            return busy

    def release(self, scope: Scope) -> None:
        with self._mutex:
            self._held.discard(scope)
            if self._waiters:
                self._waiters.pop(scope, None)
                self._pass_on(scope)

    def _wait(self, waiter: _Waiter, caller: Caller) -> None:
        while True:
            with self._mutex:
                left = None if waiter.reserved_until is None else waiter.reserved_until - time.monotonic()
                if left is not None and left <= 0:
                    left = waiter.reserved_until = None
                    self._pass_on(waiter.scope)
                if waiter.scope in self._held:
                    return
            caller.sleep(left)

    def _pass_on(self, freed: Scope) -> None:
        """Give names that are no longer held, or no longer reserved, to those who wait for them."""
        reserved: list[Scope] = []
        for scope, waiter in list(self._waiters.items()):
            if scope.overlaps(freed):
                holders = set(filter(scope.overlaps, self._held))
                if not holders and not any(map(scope.overlaps, reserved)):
                    del self._waiters[scope]
                    self._held.add(scope)
                    waiter.wake()
                    continue
                if waiter.reserved_until is None and waiter.in_the_way.isdisjoint(holders):
                    self._reserve(waiter, holders)
            if waiter.reserved_until is not None:
                reserved.append(scope)

    def _reserve(self, waiter: _Waiter, holders: set[Scope]) -> None:
        # A writer of one name needs no reservation, since the name comes to it in its turn.
        if waiter.scope.prefixes or len(waiter.scope.names) > 1:
            waiter.in_the_way = holders
            waiter.reserved_until = time.monotonic() + waiter.reservation_seconds
            waiter.reservation_seconds *= 2
            waiter.wake()  # so that it ends the reservation on time
