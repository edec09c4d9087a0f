"""Values that are deleted automatically: when their ttl ends, their owner goes, or their token is revoked."""

import math
import os
import select
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from sortedcontainers import SortedList

from tensorhold._common.protocol.messages import NAMELESS
from tensorhold_server.process.alarm import Alarm, LeaseClock
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Attributes, Value

_Doomed: TypeAlias = Callable[[Attributes], bool]


@dataclass(slots=True)
class _Owner:
    deadline: float  # by the lease clock; infinite while its process is watched instead
    names: set[str] = field(default_factory=set)


class Lifetimes:
    def __init__(self, registry: Registry, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._registry, self._clock = registry, LeaseClock(lease_seconds)
        self._lock = threading.Lock()
        self._expiring: SortedList[tuple[float, str]] = SortedList()
        self._owners: dict[str, _Owner] = {}
        self._revoked: set[bytes] = set()  # the ids of tokens
        self._revoked_has_written = False
        self._alarm = Alarm("expiry", self._expire)
        self._processes = select.epoll()
        self._owner_of_pidfd: dict[int, str] = {}
        threading.Thread(target=self._watch_processes, name="owner watch", daemon=True).start()
        registry.observers.append(self._committed)

    def renew(self, owner: str) -> bool:
        """Extend the owner's lease. Returns whether it has any values."""
        with self._lock:
            return owner in self._owners and bool(self._renewed(owner).names)

    def release(self, owner: str) -> None:
        with self._lock:
            names = list(self._owners[owner].names) if owner in self._owners else []
        self._delete(names, lambda attributes: attributes.owner == owner)

    def release_token(self, token_id: bytes) -> None:
        """Delete a revoked token's nameless results, which nobody else can name. Any still being made go too."""
        self._revoked.add(token_id)
        self._delete_revoked()

    def bind(self, owner: str, pidfd: int) -> None:
        """Let the owner last exactly as long as a process, with no need to renew."""
        with self._lock:
            if self._renewed(owner).deadline < math.inf:
                self._owners[owner].deadline = math.inf
                pidfd = os.dup(pidfd)
                self._owner_of_pidfd[pidfd] = owner
                self._processes.register(pidfd, select.EPOLLIN)

    def _renewed(self, name: str) -> _Owner:
        owner = self._owners.get(name) or self._owners.setdefault(name, _Owner(0))
        owner.deadline = max(owner.deadline, self._clock.now() + self.lease_seconds)
        self._alarm.by(self._clock.next_reading(owner.deadline))
        return owner

    def _committed(self, version: int, changes: Changes, replaced: Mapping[str, Value]) -> None:
        for name, value in changes.items():
            old = replaced[name].attributes if name in replaced else _NONE
            new = value.attributes if value else _NONE
            if old is not new and (old.expires != new.expires or old.owner != new.owner):
                was_due, had_owner, due, owner = old.expires, old.owner, new.expires, new.owner
                with self._lock:
                    if was_due is not None:
                        self._expiring.discard((was_due, name))
                    if due is not None:
                        self._expiring.add((due, name))
                        self._alarm.by(due)
                    if had_owner:
                        self._owners[had_owner].names.remove(name)
                    if owner:
                        self._renewed(owner).names.add(name)
                    if new.writer.token_id in self._revoked and name.startswith(NAMELESS):
                        self._revoked_has_written = True
                        self._alarm.by(0)

    def _expire(self) -> None:
        now, lease_now = time.monotonic(), self._clock.now()
        with self._lock:
            count = self._expiring.bisect_left((now, ""))
            due = [name for _, name in self._expiring[:count]]
            del self._expiring[:count]
            lapsed = [name for name, owner in self._owners.items() if owner.deadline <= lease_now]
            revoked_has_written, self._revoked_has_written = self._revoked_has_written, False
        if revoked_has_written:
            self._delete_revoked()
        self._delete(due, lambda attributes: attributes.expires is not None and attributes.expires <= now)
        for name in lapsed:
            self.release(name)
        with self._lock:
            for name in lapsed:
                if self._owners[name].names:  # a write has locked some of them, and their deletion is waiting for it
                    self._renewed(name)
                elif self._owners[name].deadline <= lease_now:
                    del self._owners[name]
            deadline = min((owner.deadline for owner in self._owners.values()), default=math.inf)
            self._alarm.by(min([self._clock.next_reading(deadline), *(due for due, _ in self._expiring[:1])]))

    def _delete_revoked(self) -> None:
        def doomed(attributes: Attributes) -> bool:
            return attributes.writer.token_id in self._revoked

        self._delete([name for name, value in self._registry.nameless().items() if doomed(value.attributes)], doomed)

    def _delete(self, names: Collection[str], doomed: _Doomed) -> None:
        """Names that a write holds are left to a thread that waits for that write, so that they delay no others."""
        lock, busy = self._registry.write_lock_if_free(names)
        with lock:
            _delete_locked(lock, doomed)
        for held in busy:
            waiter = threading.Thread(target=self._delete_in_turn, args=(held, doomed), name="late expiry", daemon=True)
            try:
                waiter.start()
            except RuntimeError:  # the system has no more threads, and nothing else would delete them
                self._delete_in_turn(held, doomed)

    def _delete_in_turn(self, names: Collection[str], doomed: _Doomed) -> None:
        with self._registry.write_lock(names) as lock:
            _delete_locked(lock, doomed)

    def _watch_processes(self) -> None:
        while True:
            for pidfd, _ in self._processes.poll():
                with self._lock:
                    self._processes.unregister(pidfd)
                    self._owners[self._owner_of_pidfd.pop(pidfd)].deadline = 0
                    os.close(pidfd)
                self._alarm.by(0)


def _delete_locked(lock: WriteLock, doomed: _Doomed) -> None:
    """Check each value again under the write lock, since its name may have been overwritten meanwhile."""
    lock.commit({name: None for name, value in lock.group().items() if doomed(value.attributes)})


_NONE = Attributes()
