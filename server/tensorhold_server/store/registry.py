"""Names, their values and the version counter.

Readers take a snapshot, which references what it holds. Writers first lock the names that they touch, so the
lock itself is held only for moments, and a long write delays only other writers of the same names.
"""

import bisect
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Self, TypeAlias

from sortedcontainers import SortedList

from tensorhold._common.errors import (
    FailedPreconditionError,
    NotFoundError,
    OutOfMemoryError,
    VersionConflictError,
    quote,
)
from tensorhold._common.protocol.messages import NAMELESS
from tensorhold_server.memory import Allocator, Buffer, References
from tensorhold_server.memory.allocator import PoolUsage
from tensorhold_server.store import deletions
from tensorhold_server.store.name_cover import NameCover
from tensorhold_server.store.value import Value, heap_bytes, now
from tensorhold_server.store.write_locks import Caller, InternalCaller, Prefixes, Scope, WriteLockTable

MAX_TENSORS = 2_000_000
ONE_NAME = "This call takes one name, and not a prefix"
_POLL_SECONDS = 1e-4  # a reader does not signal when it has finished, so a writer polls


Changes: TypeAlias = Mapping[str, Value | None]  # None deletes
Observer: TypeAlias = Callable[[int, Changes, Mapping[str, Value]], None]
"""Told a commit's version, its changes and the values that they replace. It runs under the registry's lock."""


class Page(NamedTuple):
    values: dict[str, Value]
    store_version: int


class Census(NamedTuple):
    values: dict[str, Value]
    nameless: dict[str, Value]
    usage: dict[str, PoolUsage]  # by device


class Group(NamedTuple):
    values: dict[str, Value]
    version: int

    def showing_version(self) -> dict[str, Value]:
        """The values, for an older client that takes the highest of their versions to be the group's.

        If a deletion came last, the first is described at that version, since it was the same then as it is now.
        """
        if self.version == max((value.version for value in self.values.values()), default=0):
            return self.values
        name, first = next(iter(self.values.items()))
        first.described_at = self.version
        return {**self.values, name: dataclasses.replace(first, version=self.version)}


def check_version(version: int, required: int | None, name: str | None = None) -> None:
    """Enforce an `if_version`, where 0 means that nothing exists. With no `name`, the version is a group's."""
    if required is not None and version != required:
        subject = "the group" if name is None else quote(name)
        found = f"is at version {version}" if version else "does not exist"
        wanted = f"version {required} was required" if required else "it was required not to exist"
        raise VersionConflictError(f"{subject} {found}, and {wanted}")


def require(value: Value | None, name: str, if_version: int | None = None) -> Value:
    if value is None:
        if name.startswith(NAMELESS):
            raise NotFoundError("a nameless result lasts only as long as its first handle. Use into= to keep one")
        advice = f". {ONE_NAME}: use get_many, view_many, put_many or delete_many" if name.endswith("/") else ""
        raise NotFoundError(f"there is no tensor named {quote(name)}{advice}")
    if if_version != value.described_at:
        check_version(value.version, if_version, name)
    return value


class Registry:
    def __init__(self, memory: Allocator) -> None:
        self.memory = memory
        # A commit takes over a microsecond, so a counter that starts from the clock never repeats.
        self.version = time.time_ns() // 1000
        self.observers: list[Observer] = []
        self.followed: tuple[str, ...] = ()  # prefixes that only releases may write
        self._values: dict[str, Value] = {}
        self._sorted: SortedList[str] = SortedList()  # without the nameless
        self._nameless: set[str] = set()
        self._deletions = deletions.Deletions(self._sorted)
        self._write_locks = WriteLockTable()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._being_written: set[str] = set()  # names that a writer has made exclusive, to write in place
        self._held_up: list[Scope] = []  # the readers that are waiting for those names

    def __len__(self) -> int:
        return len(self._sorted)

    def count(self, prefix: str) -> int:
        """How many names start with the prefix."""
        if not prefix:
            return len(self)
        with self._lock:
            start = self._sorted.bisect_left(prefix)
            return bisect.bisect(self._sorted, prefix, start, key=lambda name: name[: len(prefix)]) - start

    def peek(self, name: str) -> Value | None:
        """A name's value, taking no lock. Do not touch its bytes: its buffers are not referenced."""
        return self._values.get(name)

    def page(self, prefix: str | tuple[str, ...], after: str = "", count: int | None = None) -> Page:
        """The first `count` values under the prefix that sort after `after`. Their buffers are not referenced.

        Several prefixes must be in order, with no overlap.
        """
        prefixes = (prefix,) if isinstance(prefix, str) else prefix
        with self._lock:
            names = itertools.islice(itertools.chain(*(self._under(each, after) for each in prefixes)), count)
            return Page({name: self._values[name] for name in names}, self.version)

    def nameless(self) -> dict[str, Value]:
        """The nameless results. Their buffers are not referenced."""
        with self._lock:
            return self._find(self._nameless, None)

    def census(self, prefixes: Collection[str]) -> Census:
        """The values under the prefixes, the nameless ones and each device's usage, with no commit between them."""
        with self._lock:
            usage = {name: self.memory.usage(pool) for name, pool in self.memory.pools.items()}
            values = {name: self._values[name] for prefix in prefixes for name in self._under(prefix)}
            return Census(values, self._find(self._nameless, None), usage)

    def snapshot(
        self, references: References, names: Collection[str] = (), prefix: str | None = None
    ) -> dict[str, Value]:
        """The values of those names that exist, or of all under the prefix, at one moment.

        Their buffers are referenced.
        """
        with self._lock:
            return self._reference(references, names, prefix)

    def snapshot_part(self, references: References, name: str, diff: bool) -> Value | None:
        """As `snapshot` of one name, but it references only the diff or only the data. The other stays writable."""
        with self._lock:
            if name in self._being_written:
                self._await_writers(Scope((name,)))
            value = self._values.get(name)
            if value and (buffer := value.buffer(diff)):
                references.add((buffer,))
            return value

    def group_snapshot(self, references: References, names: Collection[str] = (), prefix: str | None = None) -> Group:
        """A snapshot, with the group's version at that moment."""
        with self._lock:
            values = self._reference(references, names, prefix)
            return Group(values, self._group_version(values, names, prefix))

    def group(self, names: Collection[str] = (), prefix: str | None = None) -> Group:
        """The values and their version as a group. Their buffers are not referenced."""
        with self._lock:
            values = self._find(names, prefix)
            return Group(values, self._group_version(values, names, prefix))

    def write_lock(
        self, names: Collection[str] = (), prefix: Prefixes = None, caller: Caller | None = None
    ) -> "WriteLock":
        """Wait for the write lock on the names and the prefixes, and use it in a `with`.

        The wait ends if the caller gives up.
        """
        lock = WriteLock(self, names, prefix, caller or InternalCaller())
        self._write_locks.acquire(lock, lock.caller)
        return lock

    def write_lock_if_free(self, names: Collection[str]) -> tuple["WriteLock", list[set[str]]]:
        """Lock those of the names that need no wait. The others come in sets, one for each write that holds some."""
        lock = WriteLock(self, names, None, InternalCaller())
        return lock, self._write_locks.acquire_free(lock)

    def saved_deletions(self) -> deletions.SavedDeletions:
        """What `restore` needs besides the values to give each group its version. Call it from an observer, or
        within `between_commits`, and it is as of that commit.
        """
        return self._deletions.save()

    @property
    def last_deletion(self) -> int:
        with self._lock:
            return self._deletions.last

    @property
    def between_commits(self) -> threading.Lock:
        """No commit happens within a `with` of this. Nothing else of the registry's may be called there."""
        return self._lock

    def restore(self, values: Mapping[str, Value], version: int, saved: deletions.SavedDeletions | None = None) -> None:
        """Start from saved values, which keep their versions, and from a saved version."""
        with self._lock:
            self._apply(values, version, admit=False)
            if saved is not None:
                self._deletions.restore(saved, version)

    def resume(self, version: int, lost: NameCover) -> None:
        """Go on from a version that no commit has had. The `lost` names count as deleted at that version."""
        with self._lock:
            self.version = version
            self._deletions.record_lost(version, lost)

    def _reference(self, references: References, names: Collection[str], prefix: str | None) -> dict[str, Value]:
        if self._being_written:
            self._await_writers(Scope(names, prefix))
        values = self._find(names, prefix)
        buffers: list[Buffer] = []
        for value in values.values():
            buffers += value.buffers
        references.add(buffers)
        return values

    def _find(self, names: Collection[str], prefix: str | None) -> dict[str, Value]:
        found = self._values
        return {name: found[name] for name in (names if prefix is None else self._under(prefix)) if name in found}

    def _group_version(self, values: Mapping[str, Value], names: Collection[str], prefix: str | None) -> int:
        if not values:
            return 0
        versions = [value.version for value in values.values()]
        if prefix is not None:
            versions.append(self._deletions.last_under(prefix, values))
        elif len(values) < len(names):
            versions += [self._deletions.last_of(name) for name in names if name not in values]
        return max(versions)

    def _await_writers(self, reader: Scope) -> None:
        self._held_up.append(reader)
        while reader.has_any(self._being_written):
            self._changed.wait()
        self._held_up.remove(reader)
        self._changed.notify_all()

    def _under(self, prefix: str, after: str = "") -> Iterator[str]:
        names = self._sorted.irange(max(prefix, after), inclusive=(after < prefix or not after, True))
        return itertools.takewhile(lambda name: name.startswith(prefix), names)

    def _apply(
        self, changes: Changes, version: int, record: Observer | None = None, *, admit: bool
    ) -> dict[str, Value]:
        """Make the changes, and return the values that they replace.

        With `admit`, raise first if they exceed a quota.
        """
        values, replaced, name_bytes = self._values, {}, 0
        gained: list[Buffer] = []
        lost: list[Buffer] = []
        added: list[str] = []  # This and `deleted` leave out nameless results, which are never listed.
        deleted: list[str] = []
        nameless: list[str] = []  # those that are added or deleted
        growth = 0
        for name, value in changes.items():
            if (old := values.get(name)) is not None:
                replaced[name] = old
                for buffer in old.buffers:
                    buffer.last_name = name, old.version
                    lost.append(buffer)
            if value is not None:
                gained += value.buffers
            if old is None or value is None:
                growth += 1 if old is None else -1
                (nameless if name.startswith(NAMELESS) else added if old is None else deleted).append(name)
            if old is None or value is None or old.attributes is not value.attributes:
                name_bytes += heap_bytes(name, value) - heap_bytes(name, old)
        if admit:
            if growth > 0 and len(values) + growth > MAX_TENSORS:
                raise OutOfMemoryError(f"the store is at its limit of {MAX_TENSORS} tensors")
            self.memory.admit(gained, name_bytes)
        if record:
            record(version, changes, replaced)
        self.version = version  # Set first, since `peek` takes no lock and must not find a value newer than the store.
        for name, value in changes.items():
            if value is None:
                del values[name]
            else:
                values[name] = value
        for name in added:
            self._sorted.add(name)
        for name in deleted:
            self._sorted.remove(name)
        if nameless:
            self._nameless.symmetric_difference_update(nameless)
        self._deletions.record(version, changes, deleted)
        self.memory.rename(gained, lost, name_bytes)
        return replaced


class WriteLock(Scope):
    """The sole right to write some names. Their values stay as they are until it commits."""

    __slots__ = ("_exclusive", "_registry", "caller", "confirmed", "installs_release")

    def __init__(self, registry: Registry, names: Collection[str], prefix: Prefixes, caller: Caller) -> None:
        Scope.__init__(self, names, prefix)
        self._registry, self.caller = registry, caller
        self.confirmed = self.installs_release = False
        self._exclusive: str | None = None

    def __enter__(self) -> Self:
        return self

    def release(self, *_: object) -> None:
        if self._exclusive is not None:
            self._let_readers_in()
        self._registry._write_locks.release(self)

    __exit__ = release

    def get(self, name: str, if_version: int | None = None) -> Value | None:
        value = self._registry.peek(name)
        if value is None:
            check_version(0, if_version, name)
        elif if_version is not None:
            require(value, name, if_version)
        return value

    def group(self) -> dict[str, Value]:
        """The values under the first locked prefix, or else those of the locked names that exist."""
        with self._registry._lock:
            return self._registry._find(sorted(self.names), next(iter(self.prefixes), None))

    def make_exclusive(self, name: str, buffer: Buffer, timeout: float, *, despite_views: bool = False) -> bool:
        """Try to become the only one who can see the buffer, waiting up to `timeout` for its readers to finish.

        New readers of the name wait meanwhile. If this succeeds, they wait until the write lock is released.
        A write lock can make only one name exclusive. `despite_views` is for a write past the end of every view.
        """
        registry, had_it = self._registry, self._exclusive is not None
        if registry.followed:
            self._refuse_followed((name,))
        if not had_it:
            with registry._lock:
                # Let waiting readers go first, or a stream of writes would starve them.
                while any(reader.has(name) for reader in registry._held_up):
                    registry._changed.wait()
                registry._being_written.add(name)
                self._exclusive = name
        started = time.monotonic()
        while True:
            holders = registry.memory.holders(buffer)
            lasting = holders.names or (holders.views and not despite_views)
            if not (lasting or holders.reads):
                return True
            waited = time.monotonic() - started
            if lasting or waited >= timeout:
                if not had_it:
                    self._let_readers_in()
                return False
            self.caller.check()
            time.sleep(max(_POLL_SECONDS, waited / 16))

    def confirm(self) -> None:
        """Raise if the caller has given up. After this the commit goes ahead even if it does.

        Call it before changing bytes in place, which cannot be undone.
        """
        if not self.confirmed:
            self.caller.check()
            self.confirmed = True

    def commit(self, changes: Changes, record: Observer | None = None, written: int | None = None) -> int:
        """Make the changes at one new version. Each value must be new, and each name that is deleted must exist.

        `record` is called once nothing else can refuse the commit, and before anything has changed.
        `written` is the commit's time, if the log states one. A value that brings its own time keeps that.
        """
        registry = self._registry
        if not changes:
            return registry.version
        if registry.followed and not self.installs_release:
            self._refuse_followed(changes)
        self.confirm()
        written = now() if written is None else written
        with registry._lock:
            version = registry.version + 1
            for value in changes.values():
                if value is not None:
                    value.version, value.written = version, value.written or written
            replaced = registry._apply(changes, version, record, admit=True)
            for observer in registry.observers:
                observer(version, changes, replaced)
            return version

    def _refuse_followed(self, names: Collection[str]) -> None:
        for name in names:
            if name.startswith(self._registry.followed):
                raise FailedPreconditionError(
                    f"{quote(name)} is under a prefix that this server follows, which only releases may write. Write "
                    "it where it is published, or unfollow the prefix"
                )

    def _let_readers_in(self) -> None:
        registry = self._registry
        with registry._lock:
            registry._being_written.discard(self._exclusive)
            self._exclusive = None
            if registry._held_up:
                registry._changed.notify_all()
