"""Which names have changed since the last save, and their values as of one moment."""

import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from tensorhold_server.memory import Pins
from tensorhold_server.persistence.pacing import batches
from tensorhold_server.registry import Changes, Registry
from tensorhold_server.value import Value

_BATCH = 256  # names for each turn at a lock


class Cut(NamedTuple):
    version: int
    values: Changes  # None where the name holds nothing to save


def _lasting(value: Value | None) -> Value | None:
    return value if value and value.attributes.expires is None and not value.attributes.owner else None


class Journal:
    """One snapshot of all the changed names would hold the registry's lock for long, and among busy writers might
    never find a moment when none is being written. So they are pinned a few at a time, while following commits.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry, self._memory = registry, registry.memory
        self._lock = threading.Lock()
        self._version = registry.version
        self._changed: set[str] = set()
        self._held: dict[str, Value | None] | None = None  # while a cut is being made
        self._changed_since: float | None = None
        self._cut_since: float | None = None
        registry.observers.append(self._committed)

    @property
    def lag_seconds(self) -> float:
        with self._lock:
            oldest = self._cut_since or self._changed_since
        return 0.0 if oldest is None else time.monotonic() - oldest

    def saved(self) -> None:
        """Every cut so far is on disk."""
        self._cut_since = None

    @contextmanager
    def cut(self, also: Iterable[str]) -> Iterator[Cut]:
        """The changed names and some others, pinned. If the block fails, they still count as changed."""
        held: dict[str, Value | None] = {}
        with self._lock:
            changed, self._changed, self._held = self._changed, set(), held
        try:
            try:
                for names in batches(itertools.chain(changed, also), _BATCH):
                    self._gather(held, names)
            finally:
                with self._lock:
                    self._held, version = None, self._version
                    self._cut_since, self._changed_since = self._cut_since or self._changed_since, None
            yield Cut(version, held)
        except BaseException:
            with self._lock:
                self._changed.update(changed, held)
            raise
        finally:
            for values in batches(held.values(), _BATCH):
                self._memory.unpin([buffer for value in values if value for buffer in value.buffers])

    def _gather(self, held: dict[str, Value | None], names: list[str]) -> None:
        lasting = [name for name in names if _lasting(self._registry.peek(name))]
        with Pins(self._memory) as pins:
            found = self._registry.snapshot(pins, lasting)
            with self._lock:  # a name that is held already has been followed, and is at least as new
                self._hold(held, {name: _lasting(found.get(name)) for name in names if name not in held})

    def _hold(self, held: dict[str, Value | None], changes: Changes) -> None:
        self._memory.pin([buffer for value in changes.values() if value for buffer in value.buffers])
        self._memory.unpin([buffer for name in changes if (old := held.get(name)) for buffer in old.buffers])
        held.update(changes)

    def _committed(self, version: int, changes: Changes, replaced: Mapping[str, Value]) -> None:
        names = [name for name, value in changes.items() if _lasting(value) or _lasting(replaced.get(name))]
        with self._lock:
            self._version = version
            if names and self._changed_since is None:
                self._changed_since = time.monotonic()
            if self._held is None:
                self._changed.update(names)
            else:
                self._hold(self._held, {name: _lasting(changes[name]) for name in names})
