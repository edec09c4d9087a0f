"""This server's place in etcd: a copy of all keys that a watch keeps current, and the keys that are its own."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

from tensorhold._common.errors import NotWrittenError, UnavailableError
from tensorhold.v1.cluster_pb2 import ClusterRecord, FollowRequest
from tensorhold_server.cluster.etcd import MOST_BYTES, MOST_OPERATIONS, Etcd
from tensorhold_server.cluster.state import ClusterState, follow_key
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
        self.closed = False
        self.wakers: set[Callable[[], object]] = set()  # called after each change. They must not block
        self._etcd, self._own = etcd, f"members/{instance}/"
        self._lock = threading.Lock()
        self._declared: Mapping[str, ClusterRecord] = {}
        self._follows: Mapping[str, ClusterRecord] | None = None
        self._trouble = "it has yet to answer"
        self._lease = 0
        self._renewed_at = self._steady_from = -math.inf
        self._remind_at = 0.0
        self._writer = InternalCaller()
        self.wakers.add(self._writer.waker())

    @property
    def connected(self) -> bool:
        return not self._trouble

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

    def declare(self, records: Mapping[str, ClusterRecord], follows: Iterable[FollowRequest] | None) -> None:
        """Have these be the server's own keys from now on, even if etcd loses them.

        The records last as long as its lease, and the follows outlast it. With None, etcd's follows stay as they are.
        """
        self._declared = {self._own + key: record for key, record in records.items()}
        self._follows = (
            None if follows is None else {follow_key(self.name, f.into): ClusterRecord(follow=f) for f in follows}
        )
        self._writer.waker()()

    def is_declared(self) -> bool:
        """Whether `state` shows the host's own record and its follows, as they were last declared."""
        return f"{self._own}host" not in self._unwritten_records() and not self._unwritten_follows()

    def namesakes(self, state: ClusterState) -> list[str]:
        """Where the keys lie of each server that has this one's name or address."""
        hosts = ((key, record.host.info) for key, record in state.under("members/").items())
        return [
            key.removesuffix("host") for key, info in hosts if self.name == info.name or self.address == info.address
        ]

    def refresh(self) -> ClusterState:
        """The state, with all that had happened by the time of this call."""
        known, until = self.state, time.monotonic() + _ELECTION_SECONDS
        revision, changes, total = self._etcd.read(known.revision, until)
        if (revision, total) == (known.revision, len(known.entries)):
            return self.state
        state = known.after(revision, changes)
        if len(state.entries) != total or revision < known.revision:  # a read does not say which keys were deleted
            return self._read_everything(until)
        return self._adopt(state, known)

    def write(self, key: str, record: ClusterRecord, revision: int) -> ClusterState:
        """Put a lasting key, if it was last changed at `revision`. The state afterwards shows if it was."""
        until = time.monotonic() + _ELECTION_SECONDS
        self._etcd.write({key: record.SerializeToString()}, unchanged={key: revision}, until=until)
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

    def wait_while_connected(self, caller: Caller, is_done: Callable[[], bool]) -> None:
        """For as long as it takes, unless etcd is away or takes no writes."""
        while not self.wait(caller, is_done, self.lease_seconds):
            if not self.wait(caller, lambda: is_done() or self.connected, _ELECTION_SECONDS):
                raise UnavailableError(self._trouble)

    def notify(self) -> None:
        with self._lock:
            for wake in self.wakers:
                wake()

    def _read_everything(self, until: float = 0) -> ClusterState:
        known = self.state
        revision, keys, _ = self._etcd.read(0, until)
        return self._adopt(ClusterState().after(revision, keys), known)

    def _adopt(self, state: ClusterState, known: ClusterState) -> ClusterState:
        """What was read after `known` replaces it even at an earlier revision, since etcd may have lost its data."""
        with self._lock:
            if self.state is known or state.revision > self.state.revision:
                self.state = state
        self.notify()
        return self.state

    def _watch(self) -> None:
        while not self.closed:
            with suppress(UnavailableError):  # the lease's thread reports it
                for changes in self._etcd.watch(self._read_everything().revision):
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
                follows = self._unwritten_follows()
                if changes := _first_transaction(follows or self._unwritten_records()):
                    self._catch_up(self._etcd.write(changes, lease=0 if follows else self._lease))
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
        state = self._read_everything()
        for namesake in self.namesakes(state):
            for stale in state.under(namesake):
                self._etcd.write({stale: None})

    def _catch_up(self, revision: int) -> None:
        """The watch brings the server's own write within moments, unless it is being set up again."""
        if not self.wait(InternalCaller(), lambda: self.state.revision >= revision, _RETRY_SECONDS):
            self.refresh()

    def _unwritten_records(self) -> dict[str, bytes | None]:
        return _changes(self.state.under(self._own), self._declared)

    def _unwritten_follows(self) -> dict[str, bytes | None]:
        follows = self._follows
        return {} if follows is None else _changes(self.state.under(follow_key(self.name, "")), follows)

    def _report(self, trouble: str) -> None:
        if self.closed:
            return
        if trouble and (self.connected or time.monotonic() >= self._remind_at):
            self._remind_at = time.monotonic() + _REMINDER_SECONDS
            log.warning("nothing can be published or followed for now", extra={"cause": trouble})
        elif not (trouble or self.connected):
            log.info("joined the cluster", extra={"address": self.address})
        was_connected, self._trouble = self.connected, trouble
        if was_connected != self.connected:
            self.notify()


@contextmanager
def before_writing(outcome: str) -> Iterator[None]:
    """If etcd fails in this block, the client is told the `outcome`, and not that its write may have happened."""
    try:
        yield
    except UnavailableError as error:
        raise NotWrittenError(f"{error}. {outcome}") from None


def _changes(written: Mapping[str, ClusterRecord], declared: Mapping[str, ClusterRecord]) -> dict[str, bytes | None]:
    changed = {key: each.SerializeToString() for key, each in declared.items() if written.get(key) != each}
    return changed | dict.fromkeys(written.keys() - declared.keys())


def _first_transaction(changes: Mapping[str, bytes | None]) -> dict[str, bytes | None]:
    taken, room = dict[str, bytes | None](), MOST_BYTES
    for key, value in islice(changes.items(), MOST_OPERATIONS):
        if (room := room - len(value or b"")) < 0 and taken:
            break
        taken[key] = value
    return taken
