"""Telling waiters and watchers of commits, with bounded memory however far they fall behind."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tensorhold._common.protocol.messages import NAMELESS
from tensorhold_server.store.registry import Changes, Registry
from tensorhold_server.store.value import Value, text_bytes

LOG_COMMITS = 4096
_LOG_BYTES = 24 << 20  # of names: enough for a whole batch of ordinary ones
_NAME_OVERHEAD = 64  # bytes


@dataclass(slots=True)
class CommitEvent:
    version: int
    changed: list[str]
    deleted: list[str]
    nbytes: int = 0


class Backlog:
    """The latest commits. Those up to the version `horizon` may have been dropped."""

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        self.events: deque[CommitEvent] = deque()
        self._nbytes = 0

    def append(self, event: CommitEvent, *, keep: int) -> None:
        """The last `keep` events stay, whatever their size."""
        self.events.append(event)
        self._nbytes += event.nbytes
        while len(self.events) > LOG_COMMITS or (self._nbytes > _LOG_BYTES and len(self.events) > keep):
            self.horizon = self.pop().version

    def pop(self) -> CommitEvent:
        event = self.events.popleft()
        self._nbytes -= event.nbytes
        return event


class Subscription:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.log: Backlog | None = None


class Watches:
    def __init__(self, registry: Registry) -> None:
        self._lock = threading.Lock()
        self._history = Backlog(registry.version)
        self._by_prefix: dict[str, set[Subscription]] = {}
        self._lengths: Counter[int] = Counter()  # of those prefixes, so that a name costs a few look-ups
        self.closed = False
        registry.observers.append(self._committed)

    @contextmanager
    def subscribe(
        self, prefixes: Collection[str], wake: Callable[[], None], since: int | None = None
    ) -> Iterator[Subscription]:
        """Call `wake` after each commit under a prefix. With `since`, also log those after that version."""
        subscription, prefixes = Subscription(wake), set(prefixes)
        with self._lock:
            if since is not None:
                subscription.log = Backlog(self._history.horizon)
                for event in self._history.events:
                    if event.version > since:
                        subscription.log.append(event, keep=1)
            for prefix in prefixes:
                self._by_prefix.setdefault(prefix, set()).add(subscription)
            self._lengths.update(map(len, prefixes))
        try:
            yield subscription
        finally:
            with self._lock:
                for prefix in prefixes:
                    self._by_prefix[prefix].remove(subscription)
                    if not self._by_prefix[prefix]:
                        del self._by_prefix[prefix]
                self._lengths -= Counter(map(len, prefixes))

    def next_event(self, log: Backlog) -> tuple[int, CommitEvent | None]:
        """A subscription's horizon, and its oldest event."""
        with self._lock:
            return log.horizon, log.pop() if log.events else None

    def close(self) -> None:
        """Wake everyone, to find that the server is stopping."""
        with self._lock:
            self.closed = True
            for subscriptions in self._by_prefix.values():
                for subscription in subscriptions:
                    subscription.wake()

    def _committed(self, version: int, changes: Changes, replaced: Mapping[str, Value]) -> None:
        changed: list[str] = []
        deleted: list[str] = []
        nbytes = 0
        for name, value in changes.items():
            if not name.startswith(NAMELESS):  # no watch shows those, so they must not take the room of others
                (deleted if value is None else changed).append(name)
                nbytes += _NAME_OVERHEAD + text_bytes(name)
        event = CommitEvent(version, changed, deleted, nbytes) if nbytes else None
        with self._lock:
            if event:
                self._history.append(event, keep=0)
            if not self._lengths:
                return
            prefixes = {name[:length] for length in self._lengths for name in changes}
            for subscription in {each for prefix in prefixes for each in self._by_prefix.get(prefix, ())}:
                if subscription.log is None:
                    subscription.wake()
                elif event:
                    subscription.log.append(event, keep=1)
                    subscription.wake()
