"""What has changed since the last checkpoint, and what the next would cost and save."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from tensorhold._common.errors import FailedPreconditionError
from tensorhold_server.memory import Buffer
from tensorhold_server.persistence.buffer_snapshots import BufferSnapshots
from tensorhold_server.persistence.file_index import ALONE_BYTES, DataFile, FileIndex
from tensorhold_server.persistence.live_files import is_mapped
from tensorhold_server.persistence.origins import Origins
from tensorhold_server.persistence.pacing import batches
from tensorhold_server.persistence.records import record_weight
from tensorhold_server.persistence.store_snapshot import StoreSnapshot
from tensorhold_server.store.registry import Changes, Registry
from tensorhold_server.store.value import Value

_BATCH = 256  # names for each turn at the lock
_FIRST_TIMEOUT_SECONDS = 2.0


class DirtySet:
    """The names that the next checkpoint must save. Take `lock` after the registry's, never before it."""

    def __init__(self, registry: Registry, index: FileIndex) -> None:
        self.lock = threading.Lock()
        self.origins = Origins()
        self.snapshots = BufferSnapshots(registry.memory)
        self.live: dict[str, tuple[int, ...]] = {}  # saved live tensors, and their buffers' stamps at the last commit
        self.cost = 0  # the bytes that a checkpoint would write
        self.gain = 0  # the bytes that it would free, with the time that it would save a restart counted as bytes
        self._registry, self._index = registry, index
        self._costs: dict[str, int] = {}
        self._in_place: set[str] = set()  # names that are being written
        self._late_one_ended = threading.Condition(self.lock)
        self._timeout = _FIRST_TIMEOUT_SECONDS
        self._store_snapshot: StoreSnapshot | None = None

    def __len__(self) -> int:
        return len(self._costs)

    def note(self, changes: Changes, replaced: Mapping[str, Value]) -> list[DataFile]:
        """Call it under `lock`, just before a commit takes effect. Returns the files that the commit makes needless."""
        lost: list[Buffer] = []
        for name, value in changes.items():
            if old := replaced.get(name):
                lost += old.buffers
            if self._store_snapshot:
                self._store_snapshot.keep(name, old)
            if value and value.attributes.persists:
                self._mark(name, old, value)
            elif old and old.attributes.persists:
                self._mark(name, old, None)
        freed, later = self.origins.release(lost, changes)
        self.gain += later
        return freed

    def note_live(self, name: str, value: Value | None) -> None:
        if value and value.live:
            self.live[name] = tuple(buffer.stamp for buffer in value.buffers)
        elif self.live:
            self.live.pop(name, None)

    @contextmanager
    def writing_in_place(self, name: str) -> Iterator[None]:
        """Mark a name as being written in place. Hold its write lock, and stay inside until after the commit."""
        with self.lock:
            if self._store_snapshot:
                self._store_snapshot.keep(name, self._registry.peek(name))
            self._in_place.add(name)
        try:
            yield
        finally:
            with self.lock:
                self._in_place.remove(name)
                if self._store_snapshot and name in self._store_snapshot.late:
                    self._store_snapshot.late.remove(name)
                    self._store_snapshot.keep(name, self._registry.peek(name))
                    self._late_one_ended.notify()

    @contextmanager
    def snapshot_store(self, also: Iterable[str]) -> Iterator[StoreSnapshot]:
        """A snapshot of the changed names and of `also`. If the block fails, they still count as changed."""
        for names in batches(also, _BATCH):
            with self.lock:
                self._include(names)
        with self._registry.between_commits, self.lock:
            self._include((*self.live, *self._in_place))
            costs, gain, self._costs, self.cost, self.gain = self._costs, self.gain, {}, 0, 0
            version, deletions = self._registry.version, self._registry.saved_deletions()
            state = self._store_snapshot = StoreSnapshot(
                version, deletions, costs, set(self._in_place), self.origins, self.snapshots
            )
        try:
            self._keep_all(state)
            yield state
        except BaseException:
            with self.lock:
                self._costs = costs | self._costs
                self.cost, self.gain = sum(self._costs.values()), self.gain + gain
            raise
        finally:
            with self.lock:
                self._store_snapshot = None
            state.close()

    def _include(self, names: Iterable[str]) -> None:
        for name in names:
            self._costs.setdefault(name, 0)

    def _keep_all(self, state: StoreSnapshot) -> None:
        with self.lock:
            # A late write may itself be waiting for memory that this store snapshot keeps, so the wait has an end.
            if not self._late_one_ended.wait_for(lambda: not state.late, self._timeout):
                self._timeout *= 2
                raise BusyError("a long write in place was under way")
        self._timeout = _FIRST_TIMEOUT_SECONDS
        for names in batches(state.names, _BATCH):
            with self.lock:
                for name in names:
                    state.keep(name, self._registry.peek(name))

    def _mark(self, name: str, old: Value | None, value: Value | None) -> None:
        cost = 0
        if value:
            cost = record_weight(name, value)
            for buffer in value.buffers:
                if buffer.stamp not in self._index.blocks and not (value.live and is_mapped(buffer)):
                    cost += buffer.nbytes
        if old and name not in self._costs:  # its record, and its arrays if they are small, lie in a shared file
            self.gain += sum(buffer.nbytes for buffer in old.buffers if buffer.nbytes < ALONE_BYTES)
        self.cost += cost - self._costs.get(name, 0)
        self._costs[name] = cost
        self.note_live(name, value)


class BusyError(FailedPreconditionError):
    """The store snapshot was given up, and another may be tried at once."""
