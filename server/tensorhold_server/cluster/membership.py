"""This server's place in etcd: a copy of all keys that a watch keeps current, and keys of its own under a lease."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from tensorhold._common.errors import UnavailableError
from tensorhold.v1.cluster_pb2 import ClusterRecord
from tensorhold_server.cluster.etcd import MOST_BYTES, MOST_OPERATIONS, Etcd
from tensorhold_server.cluster.state import ClusterState
from tensorhold_server.store.write_locks import Caller, InternalCaller

log = logging.getLogger(__name__)

Found = TypeVar("Found")

_RETRY_SECONDS = 0.25
_REMINDER_SECONDS = 60.0  # between two warnings that etcd is still away
_SAFE_SHARE = 0.7  # of a lease. Members renew after a quarter, so none expires in a stall that is shorter than this
_ELECTION_SECONDS = 5.0  # for which a caller waits for etcd, which is enough for it to choose a new leader


class Membership:
    def __init__(self, etcd: Etcd, instance: str, name: str, address: str, lease_seconds: float) -> None:
        self.name, self.address, self.lease_seconds = name, address, lease_seconds
        self.state = ClusterState()
        self.connected = self.closed = False
        self.wakers: set[Callable[[], object]] = set()  # called after each change. They must not block
        self._etcd, self._own = etcd, f"members/{instance}/"
        self._lock = threading.Lock()
        self._declared: Mapping[str, ClusterRecord] = {}
        self._lease = 0
        self._renewed_at = self._steady_from = -math.inf
        self._remind_at = 0.0
        self._writer = InternalCaller()
        self.wakers.add(self._writer.waker())

    @property
    def is_steady(self) -> bool:
        """Whether a host that is missing from `state` can be taken to be gone.

        When etcd stalls for a whole lease, all members' keys expire at once, and they need a moment to put them back.
        """
        return self._steady_from <= time.monotonic() <= self._renewed_at + self.lease_seconds * _SAFE_SHARE

    def start(self) -> None:
        for name, work in (("etcd watch", self._watch), ("etcd lease", self._write)):
            threading.Thread(target=work, name=name, daemon=True).start()

    def close(self) -> None:
        """Leave at once, so that nobody waits for the lease to expire."""
        self.closed = True
        self.notify()
        if self.connected:
            with suppress(UnavailableError):
                self._etcd.revoke(self._lease)
        self._etcd.close()

    def declare(self, records: Mapping[str, ClusterRecord]) -> None:
        """Have these be the server's own keys from now on, also after its lease has been lost and made anew."""
        self._declared = {self._own + key: record for key, record in records.items()}
        self._writer.waker()()

    def is_declared(self) -> bool:
        """Whether `state` shows what was last declared."""
        return not self._undeclared()

    def namesakes(self, state: ClusterState) -> list[str]:
        """Where the keys lie of each server that has this one's name or address."""
        hosts = ((key, record.host.info) for key, record in state.under("members/").items())
        return [
            key.removesuffix("host") for key, info in hosts if self.name == info.name or self.address == info.address
        ]

    def refresh(self) -> ClusterState:
        """The state, with all that had happened by the time of this call."""
        return self._refresh(time.monotonic() + _ELECTION_SECONDS)

    def write(self, key: str, record: ClusterRecord | None, revision: int | None = None) -> ClusterState:
        """Put or delete a lasting key, if it was last changed at `revision`. The state afterwards shows if it was."""
        value = None if record is None else record.SerializeToString()
        unchanged = {} if revision is None else {key: revision}
        self._etcd.write({key: value}, unchanged=unchanged, until=time.monotonic() + _ELECTION_SECONDS)
        return self.refresh()

    def wait(self, caller: Caller, look: Callable[[], Found | None], timeout: float = math.inf) -> Found | None:
        """Call `look` now and after each change, until it finds something or the time is up."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self.wakers.add(wake := caller.waker())
        try:
            while not (found := look()) and (left := deadline - time.monotonic()) > 0:
                if self.closed:
                    raise UnavailableError("the server is stopping")
                caller.sleep(min(left, self.lease_seconds / 8))  # `is_steady` changes with no wake
            return found
        finally:
            with self._lock:
                self.wakers.remove(wake)

    def notify(self) -> None:
        with self._lock:
            for wake in self.wakers:
                wake()

    def _refresh(self, until: float = 0) -> ClusterState:
        known = self.state
        revision, changes, total = self._etcd.read(known.revision, until)
        state = known.after(revision, changes)
        if len(state.entries) != total or revision < known.revision:  # a read does not say which keys were deleted
            revision, changes, _ = self._etcd.read(0, until)
            state = ClusterState().after(revision, changes)
        with self._lock:
            # A read never goes back, unless etcd has been restored or made anew. Then that is the truth.
            if revision > self.state.revision or revision < known.revision:
                self.state = state
        self.notify()
        return self.state

    def _watch(self) -> None:
        while not self.closed:
            with suppress(UnavailableError):  # the lease's thread reports it
                for changes in self._etcd.watch(self._refresh().revision):
                    with self._lock:
                        if news := [change for change in changes if change.modified > self.state.revision]:
                            self.state = self.state.after(news[-1].modified, news)
                    self.notify()
            time.sleep(_RETRY_SECONDS)

    def _write(self) -> None:
        due = 0.0
        while not self.closed:
            try:
                if time.monotonic() >= due:
                    self._renew()
                    due = time.monotonic() + self.lease_seconds / 4
                if changes := _first_transaction(self._undeclared()):
                    self._catch_up(self._etcd.write(changes, lease=self._lease))
                self._report("")
                if not changes:
                    self._writer.sleep(due - time.monotonic())
            except UnavailableError as error:
                self._report(str(error))
                due = 0.0
                time.sleep(_RETRY_SECONDS)

    def _renew(self) -> None:
        if is_first := not self._lease:
            self._evict_earlier_runs()
        if is_first or not self._etcd.renew(self._lease):
            self._lease = self._etcd.grant(math.ceil(self.lease_seconds))
        now = time.monotonic()
        if not is_first and now > self._renewed_at + self.lease_seconds * _SAFE_SHARE:
            self._steady_from = now + self.lease_seconds / 2
        self._renewed_at = now

    def _evict_earlier_runs(self) -> None:
        """A server that was killed here would seem to hold its replicas until its lease ran out."""
        state = self._refresh()
        for namesake in self.namesakes(state):
            for stale in state.under(namesake):
                self._etcd.write({stale: None})

    def _catch_up(self, revision: int) -> None:
        """The watch brings the server's own write within moments, unless it is being set up again."""
        if not self.wait(InternalCaller(), lambda: self.state.revision >= revision, _RETRY_SECONDS):
            self._refresh()

    def _undeclared(self) -> dict[str, bytes | None]:
        declared, written = self._declared, self.state.under(self._own)
        changed = {key: each.SerializeToString() for key, each in declared.items() if written.get(key) != each}
        return changed | dict.fromkeys(written.keys() - declared.keys())

    def _report(self, trouble: str) -> None:
        if self.closed:
            return
        if trouble and (self.connected or time.monotonic() >= self._remind_at):
            self._remind_at = time.monotonic() + _REMINDER_SECONDS
            log.warning("nothing can be published or followed for now", extra={"cause": trouble})
        elif not (trouble or self.connected):
            log.info("joined the cluster", extra={"address": self.address})
        was_connected, self.connected = self.connected, not trouble
        if was_connected != self.connected:
            self.notify()


def _first_transaction(changes: Mapping[str, bytes | None]) -> dict[str, bytes | None]:
    taken, room = dict[str, bytes | None](), MOST_BYTES
    for key, value in islice(changes.items(), MOST_OPERATIONS):
        if (room := room - len(value or b"")) < 0 and taken:
            break
        taken[key] = value
    return taken
