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
from tensorhold_server.persistence.records import json_string, record_weight
from tensorhold_server.persistence.saved_names import SavedNames
from tensorhold_server.persistence.store_snapshot import StoreSnapshot
from tensorhold_server.store.registry import Changes, Registry
from tensorhold_server.store.value import Value

_BATCH = 256  # names for each turn at the lock
_FIRST_TIMEOUT_SECONDS = 2.0
_DELETE_ENTRY_BYTES = 96  # of a frame that deletes one tensor, apart from its name


class DirtySet:
    """The names that the next checkpoint must save. Take `lock` after the registry's, never before it."""

    def __init__(self, registry: Registry, index: FileIndex) -> None:
        self.lock = threading.Lock()
        self.names = SavedNames()
        self.origins = Origins(self.names)
        self.snapshots = BufferSnapshots(registry.memory)
        self.live: dict[str, int] = {}  # the saved live tensors, each with its bytes that are not in a live file
        self.cost = 0  # the bytes that a checkpoint would write, apart from changes to live tensors
        self.live_bytes = 0  # that are not in live files, and that any checkpoint may find changed by a view
        self.gain = 0  # the bytes that it would free, with the time that it would save a restart counted as bytes
        self.delete_bytes = 0  # the log that deleting every saved name, one by one, would take
        self.claimed = 0  # the most that the writes under way will add to the cost
        self.saving = 0  # the part of its cost for which the checkpoint under way has yet to take space
        self._replacing = 0  # the bytes of old copies that it will delete, which make room for the next ones
        self._registry, self._index = registry, index
        self._costs: dict[str, int] = {}  # of each name's record
        self._unwritten: dict[Buffer, int] = {}  # their buffers that no data file holds, with the sizes in `cost`
        self._in_place: set[str] = set()  # names that are being written
        self._late_one_ended = threading.Condition(self.lock)
        self._timeout = _FIRST_TIMEOUT_SECONDS
        self._store_snapshot: StoreSnapshot | None = None

    def __len__(self) -> int:
        return len(self._costs)

    @property
    def owed(self) -> int:
        """The bytes of disk that must stay at hand, so that the next checkpoint and every delete can be written."""
        return self.saving + max(self.cost + self.claimed - self._replacing, 0) + self.live_bytes + self.delete_bytes

    def cost_of_changing(self, value: Value, diff: bool) -> int:
        """The most that a write in place to its data or its diff adds to what is owed."""
        buffer = value.buffer(diff)
        if value.live:  # Room for its changes is always owed. A new diff needs that, and room for its first copy.
            return 0 if buffer else 2 * value.spec.nbytes
        return 0 if buffer and buffer.names == 1 and buffer in self._unwritten else value.spec.nbytes

    def note(self, changes: Changes, replaced: Mapping[str, Value]) -> list[DataFile]:
        """Call it under `lock`, just before a commit takes effect. Returns the files that the commit makes needless."""
        lost: list[Buffer] = []
        for name, value in changes.items():
            old = replaced.get(name)
            if self._store_snapshot:
                self._store_snapshot.keep(name, old)
            old = old if old and old.attributes.persists else None
            value = value if value and value.attributes.persists else None
            if old or value:
                before, after = old.buffers if old else (), value.buffers if value else ()
                self.track(name, value, before, after)
                self._mark(name, value, before, after)
                lost += before
        unsaved = {*lost}.difference(self.names.first)
        for buffer in unsaved:
            self.cost -= self._unwritten.pop(buffer, 0)
        freed, later = self.origins.release(unsaved)
        self.gain += later
        return freed

    def track(self, name: str, value: Value | None, before: tuple[Buffer, ...], after: tuple[Buffer, ...]) -> None:
        """Note a name's saved value, and its buffers `before` and `after`, without marking the name as changed."""
        self.names.replace(name, before, after)
        if not (before and after):
            self.delete_bytes += (_DELETE_ENTRY_BYTES + len(json_string(name).encode())) * (1 if after else -1)
        if value and value.live:
            nbytes = sum(buffer.nbytes for buffer in after if not is_mapped(buffer))
            self.live_bytes += nbytes - self.live.get(name, 0)
            self.live[name] = nbytes
        elif self.live:
            self.live_bytes -= self.live.pop(name, 0)

    def is_late(self, name: str) -> bool:
        """Whether the checkpoint under way is to save the name as a write that has not yet ended will leave it."""
        return (state := self._store_snapshot) is not None and name in state.late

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
            costs, unwritten, gain = self._costs, self._unwritten, self.gain
            self._costs, self._unwritten, self.saving, self.cost, self.gain = {}, {}, self.cost, 0, 0
            origins = self.origins.blocks
            self._replacing = sum(origins[buffer].nbytes for buffer in origins.keys() & unwritten.keys())
            version, deletions = self._registry.version, self._registry.saved_deletions()
            state = self._store_snapshot = StoreSnapshot(
                version, deletions, costs, set(self._in_place), self.origins, self.snapshots
            )
        try:
            self._keep_all(state)
            yield state
            with self.lock:  # A commit may have given another name to a buffer that has been written since.
                self._recount(buffer for buffer in self._unwritten if buffer.stamp not in self._index.blocks)
        except BaseException:
            with self.lock:
                self._costs = costs | self._costs
                self._recount(buffer for buffer in unwritten | self._unwritten if buffer in self.names.first)
                self.gain += gain
            raise
        finally:
            with self.lock:
                self._store_snapshot, self.saving, self._replacing = None, 0, 0
            state.close()

    def _recount(self, unwritten: Iterable[Buffer]) -> None:
        self._unwritten = {buffer: buffer.nbytes for buffer in unwritten}
        self.cost = sum(self._costs.values()) + sum(self._unwritten.values())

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

    def _mark(self, name: str, value: Value | None, before: tuple[Buffer, ...], after: tuple[Buffer, ...]) -> None:
        for buffer in after:
            if value and value.live and (buffer in before or buffer in self.origins.blocks):
                continue  # Its changes count in `live_bytes`.
            if not (buffer.stamp in self._index.blocks or is_mapped(buffer)):
                self.cost += buffer.nbytes - self._unwritten.get(buffer, 0)  # an append has made it longer
                self._unwritten[buffer] = buffer.nbytes
        if before and name not in self._costs:  # its record, and its arrays if they are small, lie in a shared file
            self.gain += sum(buffer.nbytes for buffer in before if buffer.nbytes < ALONE_BYTES)
        # A record's weight is an estimate, and the cost must not fall short. The manifest lists a deleted name.
        cost = 2 * record_weight(name, value) if value else len(name)
        self.cost += cost - self._costs.get(name, 0)
        self._costs[name] = cost


class BusyError(FailedPreconditionError):
    """The store snapshot was given up, and another may be tried at once."""
