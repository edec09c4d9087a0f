"""Committing durably: log what a commit needs while it can still be refused, commit it, and then wait for the disk.

The commit is visible, and its write locks are free, before it is synced. So readers never wait for the disk, and
writers of the same name share a sync too.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Concatenate, ParamSpec

from tensorhold._common.errors import FailedPreconditionError, TensorholdError, UnavailableError, quote
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.checkpoints import Checkpoints
from tensorhold_server.persistence.directory import RESERVE_BYTES, Directory, is_full
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.entries import EntryBuilder, LoggedOperation, SavedAs
from tensorhold_server.persistence.file_index import FileIndex
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.log_format import Kind, make_record
from tensorhold_server.persistence.records import PARTS, to_json
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Value

_BACKGROUND_SECONDS = 0.05  # for which commits accumulate before a sync that nobody waits for
_MOST_BACKLOG = 32 << 20  # bytes of records; past that, writers wait after all
# A checkpoint's gain is in bytes, so a second that it saves a restart counts as this many.
_BYTES_A_SECOND = 128 << 20
_REPLAY_BYTES = 8 << 10  # what replaying any record counts as
_ZEROED_A_SECOND = 4 << 30  # bytes, by a restart


_Arguments = ParamSpec("_Arguments")


class CommitLog:
    def __init__(
        self,
        directory: Directory,
        registry: Registry,
        index: FileIndex,
        dirty: DirtySet,
        log: LogWriter,
        background: bool,
    ) -> None:
        self.checkpoints = Checkpoints(directory, registry, index, dirty, log)
        self.log, self.before_write = log, dirty.snapshots.before_write
        self._directory, self._registry, self._index, self._dirty = directory, registry, index, dirty
        self._background = background
        self._refusals = 0
        self._freed: deque[tuple[int, str]] = deque()  # files to delete, each once the log is synced up to its version
        self._removing = threading.Lock()
        self._alarm = Alarm("log writer", self._sync_in_background)

    @property
    def failures(self) -> int:
        return self._refusals + self.checkpoints.failures

    def commit(
        self,
        references: References,
        lock: WriteLock,
        changes: Changes,
        sources: Collection[str] = (),
        zeros: Collection[Buffer] = (),
    ) -> tuple[int, Entry | None]:
        """Commit new values, which may share the buffers of the locked `sources`.

        Returns the store's version, and what to wait for.
        """
        saved: dict[str, Value | None] = {}  # the changes that a restart must know of
        replaced: list[Value] = []
        shared: list[Buffer] = []  # the buffers of those new values that share memory with an existing name
        for name, value in changes.items():
            if (old := self._registry.peek(name)) and old.attributes.persists:
                replaced.append(old)
                saved[name] = None
            if value and value.attributes.persists:
                saved[name] = value
                if value.data.names or (value.diff and value.diff.names):
                    shared += value.buffers
        if not saved:
            return lock.commit(changes), None if changes else self.latest()
        others = builder = None
        try:
            saved_as: SavedAs = {}
            if shared:
                others = self._lock_other_holders(shared, changes, sources)
                saved_as = self._saved_as(changes, sources, others.names)
            # A confirmed write may have changed bytes in place, so a nearly full disk must not refuse it now.
            urgent = lock.confirmed
            builder = self._prepare(references, replaced, EntryBuilder.add_values, saved, saved_as, zeros, urgent)
            for value in saved.values():
                if value and value.live:
                    self._use_live_files(builder, value)
            seconds = builder.zeroed_bytes / _ZEROED_A_SECOND
            return lock.commit(changes, partial(self._append, builder, seconds, ())), builder.entry
        finally:
            if builder and not builder.entry.version:
                builder.discard()
            if others:
                others.release()

    @contextmanager
    def operation(
        self,
        references: References,
        lock: WriteLock,
        operation: LoggedOperation,
        sources: Collection[str] = (),
        seconds: float = 0,
    ) -> Iterator[Callable[[Value], Entry]]:
        """Log an operation in place of its result. The block may change bytes, and then calls what this yields.

        The operand may be a buffer of the locked `sources`. `seconds` is how long it has taken so far.
        """
        _, _, name, diff, operand = operation
        old = self._registry.peek(name)
        saved_as = self._saved_as((name,), sources) if operand and operand.buffer.names else {}
        builder = self._prepare(references, (old,) if old else (), EntryBuilder.add_operation, operation, saved_as)
        started = time.perf_counter() - seconds

        def commit(value: Value) -> Entry:
            read = {*(old.buffers if old else ())} - {value.buffer(diff)} | {*([operand.buffer] if operand else ())}
            lock.commit({name: value}, partial(self._append, builder, time.perf_counter() - started, read))
            return builder.entry

        try:
            with self._dirty.writing_in_place(name):
                yield commit
        finally:
            if not builder.entry.version:
                builder.discard()

    def check_room(self, references: References, buffers: Collection[Buffer]) -> None:
        """Refuse now a write that is to change these live buffers in place, and only then be logged by `commit`."""
        nbytes = sum(buffer.nbytes for buffer in buffers if not live_files.is_mapped(buffer))
        self._prepare(references, (), lambda _: self._directory.check_free(nbytes)).discard()

    def latest(self) -> Entry:
        """What to wait for when a write finds its work done already, perhaps by a commit that is not yet synced."""
        return Entry(version=self.log.appended)

    def wait(self, entry: Entry, will_block: Callable[[], None]) -> None:
        if not self._background or self.log.backlog > _MOST_BACKLOG:
            will_block()
            self.log.sync(entry.version)
        if entry.deletes:
            if self._directory.free_bytes() < 2 * RESERVE_BYTES:
                self._make_room()
            self._remove_freed()

    def flush(self) -> int:
        """Return once every earlier write is on disk, those through views too, with the version saved."""
        version = self._registry.version
        self.log.sync(self.log.appended)
        self._remove_freed()
        self.checkpoints.save_live_tensors()
        return version

    def _lock_other_holders(self, shared: Iterable[Buffer], *locked: Collection[str]) -> WriteLock:
        """Lock the saved names that may hold these buffers too, so that the log can refer to them.

        A copy of an unsaved value may share its memory with a saved name. If the log wrote those bytes again, a restart
        would hold them twice, and might not fit in the quota. A name that another write has locked is left out.
        """
        names = {buffer.saved_as for buffer in shared if buffer.names > 1}
        return self._registry.write_lock_if_free(names.difference(("",), *locked))[0]

    def _saved_as(self, *locked: Iterable[str]) -> SavedAs:
        """The buffers that a restart could take from these names."""
        found = {}
        for name in itertools.chain(*locked):
            if (value := self._registry.peek(name)) and value.attributes.persists:
                for part, buffer in zip(PARTS, value.buffers, strict=False):
                    # If a live buffer has been written in place since its last commit, the log lacks its bytes.
                    if not value.live or live_files.is_mapped(buffer) or buffer.stamp in self._dirty.live[name]:
                        found[buffer] = name, part
        return found

    def _prepare(
        self,
        references: References,
        replaced: Collection[Value],
        build: Callable[Concatenate[EntryBuilder, _Arguments], None],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> EntryBuilder:
        """Build an entry, write its files and reserve its room. If the disk is full, free what can go and try again.

        The caller must discard the builder unless it commits.
        """
        snapshots, made_room = self._dirty.snapshots if self._background else None, False
        while True:
            builder = EntryBuilder(self._directory, self._index, self.log, references, snapshots)
            try:
                build(builder, *arguments, **options)
                builder.reserve(replaced)
                return builder
            except BaseException as error:
                builder.discard()
                if not isinstance(error, OSError) or isinstance(error, TensorholdError):
                    raise
                if made_room or not is_full(error):
                    raise self._refusal(error) from error
            self._make_room()
            made_room = True

    def _use_live_files(self, builder: EntryBuilder, value: Value) -> None:
        """Sync the live files that the value has, which this write may have changed, and give it its new ones."""
        for buffer in () if self._background else filter(live_files.is_mapped, value.buffers):
            try:
                live_files.sync(buffer)
            except OSError as error:
                raise self.log.fail(error) from error
        builder.use_live_files(value)

    def _append(
        self,
        builder: EntryBuilder,
        seconds: float,
        read: Collection[Buffer],
        version: int,
        changes: Changes,
        replaced: Mapping[str, Value],
    ) -> None:
        """Queue the entry. It runs under the registry's lock, once nothing can refuse the commit.

        A replay of the entry would take about `seconds`, and would need the buffers that its operation has `read`.
        """
        entry, dirty = builder.entry, self._dirty
        with dirty.lock:
            if read:
                dirty.origins.note_reads(read, version)
            freed = dirty.note(changes, replaced)
            dirty.gain += entry.reserved + _REPLAY_BYTES * len(changes) + int(seconds * _BYTES_A_SECOND)
            if builder.files:
                dirty.origins.blocks.update(builder.origins)
                owned = {block.file for block in builder.origins.values()}
                for new in builder.files:
                    new.file.logged_at = version
                    dirty.gain += 0 if new.file in owned else sum(array.block.nbytes for array in new.arrays)
        if freed:
            entry.records.append(make_record(Kind.FREED, to_json([file.name for file in freed])))
            for file in freed:
                file.freed_at = version
                self._freed.append((version, file.name))
        self.log.append(entry, version)
        if freed or self._background:
            self._alarm.within(_BACKGROUND_SECONDS)
        self.checkpoints.consider()

    def _sync_in_background(self) -> None:
        with suppress(UnavailableError):  # the server is stopping, and says why
            self.log.sync(self.log.appended)
            self._remove_freed()

    def _remove_freed(self) -> None:
        with self._removing:
            while self._freed and self._freed[0][0] <= self.log.synced:
                with suppress(OSError):  # then a checkpoint deletes it
                    self._directory.remove(self._freed.popleft()[1])

    def _make_room(self) -> None:
        self.log.sync(self.log.appended)
        self._remove_freed()
        self.checkpoints.make_room()

    def _refusal(self, error: OSError) -> FailedPreconditionError:
        self._refusals += 1
        remedy = ". Free some space there, delete tensors, or pass persist=False" if is_full(error) else ""
        return FailedPreconditionError(
            f"the server cannot save it in {quote(str(self._directory.path))}: {error.strerror}{remedy}"
        )
