"""Names, their values and the version counter.

Readers take a snapshot, which pins what it holds. Writers first claim the names that they touch, so the
lock itself is held only for moments, and a long write delays only other writers of the same names.
"""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Self, TypeAlias

from sortedcontainers import SortedList

from tensorhold._shared.errors import NotFoundError, OutOfMemoryError, VersionConflictError, quote
from tensorhold._shared.messages import UNNAMED
from tensorhold_server.memory import Buffer, Memory, Pins
from tensorhold_server.value import Value

MAX_TENSORS = 2_000_000
_COPY_BYTES_A_SECOND = 5e9
_LONGEST_PATIENCE, _PIN_POLL_SECONDS = 0.1, 1e-4

Changes: TypeAlias = Mapping[str, Value | None]  # None deletes
Observer: TypeAlias = Callable[[int, Changes, Mapping[str, Value]], None]
"""Told each commit's version, its changes and the values that they replaced, in order and under the lock."""


class Page(NamedTuple):
    values: dict[str, Value]
    store_version: int


def group_version(values: Iterable[Value]) -> int:
    return max([value.version for value in values], default=0)


def check_version(version: int, required: int | None, name: str | None = None) -> None:
    """0 stands for nothing being there. With no name, it is a group's version."""
    if required is not None and version != required:
        subject = "the group" if name is None else quote(name)
        found = f"is at version {version}" if version else "does not exist"
        wanted = f"version {required} was required" if required else "it was required not to exist"
        raise VersionConflictError(f"{subject} {found}, and {wanted}")


def require(value: Value | None, name: str, if_version: int | None = None) -> Value:
    if value is None and name.startswith(UNNAMED):
        raise NotFoundError("a nameless result lasts only as long as its first handle. Use into= to keep one")
    if value is None:
        raise NotFoundError(f"there is no tensor named {quote(name)}")
    check_version(value.version, if_version, name)
    return value


class Registry:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        # A commit takes over a microsecond, so a counter that starts from the clock never repeats.
        self.version = time.time_ns() // 1000
        self.observers: list[Observer] = []
        self._values: dict[str, Value] = {}
        self._sorted: SortedList[str] = SortedList()  # without the unnamed
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting = 0
        self._claims: list[Claim] = []  # held or awaited, oldest first
        self._being_written: set[str] = set()  # in place
        self._held_up: list[_Scope] = []  # readers of those

    def __len__(self) -> int:
        return len(self._sorted)

    def peek(self, name: str) -> Value | None:
        """For its description only: its buffers are not pinned."""
        return self._values.get(name)

    def page(self, prefix: str, after: str = "", count: int | None = None) -> Page:
        """For their descriptions only."""
        with self._lock:
            names = itertools.islice(self._under(prefix, after), count)
            return Page({name: self._values[name] for name in names}, self.version)

    def snapshot(self, pins: Pins, names: Collection[str] = (), prefix: str | None = None) -> dict[str, Value]:
        """Those of the names that exist, or all under the prefix, as of one moment."""
        with self._lock:
            if self._being_written:
                self._await_writers(_Scope(names, prefix))
            found = self._values
            values = {name: found[name] for name in (names if prefix is None else self._under(prefix)) if name in found}
            pins.add([buffer for value in values.values() for buffer in value.buffers])
            return values

    def claim(self, names: Collection[str] = (), prefix: str | None = None) -> "Claim":
        """Use it in a `with`. Claims that overlap are granted in the order asked."""
        claim = Claim(self, names, prefix)
        with self._lock:
            claims = self._claims
            claims.append(claim)
            while claims[0] is not claim and any(map(claim.overlaps, claims[: claims.index(claim)])):
                self._wait()
        return claim

    def restore(self, values: Mapping[str, Value], version: int) -> None:
        """Start from saved values, which keep their versions, and from after a saved version."""
        with self._lock:
            self.version = max(self.version, version + 1)
            self._apply(values)

    def _await_writers(self, reader: "_Scope") -> None:
        self._held_up.append(reader)
        while reader.covers(self._being_written):
            self._wait()
        self._held_up.remove(reader)
        self._notify()

    def _wait(self, timeout: float | None = None) -> None:
        self._waiting += 1
        self._changed.wait(timeout)
        self._waiting -= 1

    def _notify(self) -> None:
        if self._waiting:
            self._changed.notify_all()

    def _under(self, prefix: str, after: str = "") -> Iterator[str]:
        names = self._sorted.irange(max(prefix, after), inclusive=(after < prefix or not after, True))
        return itertools.takewhile(lambda name: name.startswith(prefix), names)

    def _apply(self, changes: Changes) -> dict[str, Value]:
        values, replaced = self._values, {}
        gained: list[Buffer] = []
        lost: list[Buffer] = []
        for name, value in changes.items():
            if (old := values.get(name)) is not None:
                replaced[name] = old
                lost += old.buffers
            if value is not None:
                values[name] = value
                gained += value.buffers
            else:
                del values[name]
            if (old is None or value is None) and not name.startswith(UNNAMED):
                (self._sorted.add if old is None else self._sorted.remove)(name)
        self.memory.rename(gained, lost)
        return replaced


class _Scope:
    """Some names, and perhaps all that start with a prefix."""

    __slots__ = ("_names", "_prefix")

    def __init__(self, names: Collection[str], prefix: str | None) -> None:
        self._names, self._prefix = frozenset(names), prefix

    def covers(self, names: Collection[str]) -> bool:
        """Whether it has any of them."""
        prefix = self._prefix
        return not self._names.isdisjoint(names) or (prefix is not None and any(n.startswith(prefix) for n in names))

    def overlaps(self, other: "_Scope") -> bool:
        return any(
            one.covers(two._names) or (two._prefix is not None and one.covers((two._prefix,)))
            for one, two in ((self, other), (other, self))
        )


class Claim(_Scope):
    """The sole right to write some names. Their values stay as they are until it commits."""

    __slots__ = ("_registry",)

    def __init__(self, registry: Registry, names: Collection[str], prefix: str | None) -> None:
        self._registry, self._names, self._prefix = registry, frozenset(names), prefix

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        registry = self._registry
        with registry._lock:
            registry._claims.remove(self)
            registry._being_written -= self._names
            registry._notify()

    def get(self, name: str, if_version: int | None = None) -> Value | None:
        value = self._registry.peek(name)
        if if_version is not None:
            check_version(value.version if value else 0, if_version, name)
        return value

    def group(self) -> dict[str, Value]:
        """The values under the claimed prefix, or else those of the claimed names that exist."""
        if self._prefix is not None:
            return self._registry.page(self._prefix).values
        return {name: value for name in sorted(self._names) if (value := self.get(name))}

    def seize(self, name: str, buffer: Buffer) -> bool:
        """Whether nobody else can see the buffer. If so, readers wait from now until the claim ends."""
        registry = self._registry
        with registry._lock:
            while any(reader.covers((name,)) for reader in registry._held_up):  # or writers could starve it
                registry._wait()
            registry._being_written.add(name)
            # A read under way may well end sooner than a copy would.
            patience = time.monotonic() + min(buffer.nbytes / _COPY_BYTES_A_SECOND, _LONGEST_PATIENCE)
            while buffer.pins and buffer.names == 1 and time.monotonic() < patience:
                registry._wait(_PIN_POLL_SECONDS)
            if not (private := registry.memory.is_private(buffer)):
                registry._being_written.remove(name)
                registry._notify()
            return private

    def commit(self, changes: Changes) -> int:
        """Make the changes at one new version. Each value is new, and each name deleted exists."""
        registry = self._registry
        with registry._lock:
            if not changes:
                return registry.version
            if len(registry._values) + len(changes) > MAX_TENSORS:
                growth = sum(-1 if new is None else name not in registry._values for name, new in changes.items())
                if len(registry._values) + growth > MAX_TENSORS:
                    raise OutOfMemoryError(f"the store is at its limit of {MAX_TENSORS} tensors")
            version = registry.version = registry.version + 1
            for value in changes.values():
                if value is not None:
                    value.version = version
            replaced = registry._apply(changes)
            for observer in registry.observers:
                observer(version, changes, replaced)
            return version
