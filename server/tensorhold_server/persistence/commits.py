"""Committing durably: log what a commit needs while it can still be refused, commit it, and then wait for the disk.

The commit is visible, and its write locks are free, before it is synced. So readers never wait for the disk, and
writers of the same name share a sync too.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec

from tensorhold._common.errors import DiskFullError, FailedPreconditionError, TensorholdError, UnavailableError, quote
from tensorhold._common.protocol.messages import NAMELESS
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.checkpoints import Checkpoints
from tensorhold_server.persistence.directory import Directory, is_full, no_space
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.entries import EntryBuilder, LoggedOperation, SavedAs
from tensorhold_server.persistence.file_index import FileIndex
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.log_format import Kind, make_record
from tensorhold_server.persistence.records import PARTS, to_json
from tensorhold_server.persistence.reserve import DiskReserve
from tensorhold_server.persistence.unsaved_names import UnsavedNames
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Value

_BACKGROUND_SECONDS = 0.05  # for which commits accumulate before a sync that nobody waits for
_MOST_BACKLOG = 32 << 20  # bytes of records; past that, writers wait after all
# A checkpoint's gain is in bytes, so a second that it saves a restart counts as this many.
_BYTES_A_SECOND = 128 << 20
_REPLAY_BYTES = 8 << 10  # what replaying any record counts as
_ZEROED_A_SECOND = 4 << 30  # bytes, by a restart
_POLL_SECONDS = 0.005


_Arguments = ParamSpec("_Arguments")


class Overwrite(NamedTuple):
    """A change to the bytes of live tensors, which cannot be undone. So it is made only once its commit is certain."""

    buffers: Collection[Buffer]
    run: Callable[[], object]  # It must confirm the write lock before it changes a byte.


class _OutdatedError(Exception):
    """Other commits have changed which saved names hold an entry's buffers, so it must be built again."""


class CommitLog:
    def __init__(
        self,
        directory: Directory,
        reserve: DiskReserve,
        registry: Registry,
        index: FileIndex,
        dirty: DirtySet,
        log: LogWriter,
        unsaved: UnsavedNames,
        background: bool,
    ) -> None:
        self.checkpoints = Checkpoints(directory, reserve, registry, index, dirty, log)
        self.log, self.before_write = log, dirty.snapshots.before_write
        self._directory, self._registry, self._index, self._dirty = directory, registry, index, dirty
        self._reserve, self._unsaved, self._background = reserve, unsaved, background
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
        zeros: Collection[Buffer] = (),
        overwrite: Overwrite | None = None,
    ) -> tuple[int, Entry | None]:
        """Commit new values. Returns the store's version, and what to wait for."""
        saved: dict[str, Value | None] = {}  # the changes that a restart must know of
        replaced: dict[str, Value] = {}
        buffers: list[Buffer] = []
        unsaved: list[str] = []  # the names that are to have an unsaved value for the first time
        for name, value in changes.items():
            if (old := self._registry.peek(name)) and old.attributes.persists:
                replaced[name], saved[name] = old, None
            if value and value.attributes.persists:
                saved[name] = value
                buffers += value.buffers
            elif (
                value
                and (not old or name in saved)
                and not (name.startswith(NAMELESS) or self._unsaved.cover.has(name))
            ):
                unsaved.append(name)
        if unsaved:
            self._unsaved.add(unsaved)
        if not saved:
            if overwrite:
                overwrite.run()
            return lock.commit(changes), None if changes else self.latest()
        while True:
            shared = self._dirty.names.first.keys() & buffers
            saved_as = self._saved_as(lock, shared, replaced) if shared else {}
            # The new bytes of a live buffer that is not a file go to the log, so they can be read only after the write.
            changing = (
                {each for each in overwrite.buffers if not live_files.is_mapped(each)} & shared if overwrite else ()
            )
            for buffer in changing:
                del saved_as[buffer]
            builder = self._prepare(
                references, replaced.values(), not changing, EntryBuilder.add_values, saved, saved_as, zeros
            )
            try:
                if overwrite:
                    overwrite.run()
                if changing:
                    self._or_stop(builder.fill)
                for value in saved.values():
                    if value and value.live:
                        self._use_live_files(builder, value)
                # An overwrite's buffers are new or belong to its locked names, so no other commit can outdate it.
                assumed = None if overwrite else saved_as
                seconds = builder.zeroed_bytes / _ZEROED_A_SECOND
                append = partial(self._append, builder, assumed, seconds, ())
                return lock.commit(changes, append, builder.written), builder.entry
            except _OutdatedError:
                continue
            finally:
                if not builder.entry.version:
                    builder.discard()

    def commit_result(
        self, references: References, lock: WriteLock, operation: LoggedOperation, value: Value, seconds: float
    ) -> Entry | None:
        """Commit the saved value that an operation took `seconds` to compute, without changing any buffer in place.

        The log holds the operation in place of the value's bytes, if a restart would have its operand.
        """
        name, operand = operation.name, operation.operand
        replaced = self._saved_values((name,))

        def cost() -> int:
            return sum(buffer.nbytes for buffer in value.buffers if buffer not in self._dirty.names.first)

        while True:
            saved_as = self._saved_as(lock, {operand.buffer}, replaced) if operand else {}
            if operand and not saved_as:
                return self.commit(references, lock, {name: value})[1]
            builder = self._prepare(
                references, replaced.values(), True, EntryBuilder.add_operation, operation, saved_as, cost
            )
            try:
                read = _buffers_read(operation, replaced.get(name), value)
                lock.commit({name: value}, partial(self._append, builder, saved_as, seconds, read), builder.written)
                return builder.entry
            except _OutdatedError:
                continue
            finally:
                if not builder.entry.version:
                    builder.discard()

    @contextmanager
    def operation(
        self, references: References, lock: WriteLock, operation: LoggedOperation, old: Value, growth: int
    ) -> Iterator[Callable[[Value], Entry]]:
        """Log an operation that changes the `old` value in place. The block runs it, and then calls what this yields.

        An append makes each buffer longer by up to `growth` bytes.
        Such a write cannot start again. So the log may refer to its operand only by a name that is locked.
        """
        name, operand, saved_as = operation.name, operation.operand, {}
        other = None

        def cost() -> int:
            parts = (False, True) if growth and old.diff else (operation.diff,)
            return sum(self._dirty.cost_of_changing(old, diff) + growth for diff in parts)

        def commit(builder: EntryBuilder, started: float, value: Value) -> Entry:
            seconds, read = time.perf_counter() - started, _buffers_read(operation, old, value)
            lock.commit({name: value}, partial(self._append, builder, None, seconds, read), builder.written)
            return builder.entry

        try:
            if operand and (holder := self._dirty.names.first.get(operand.buffer)):
                saved_as = _parts(self._saved_values(lock.names))
                if operand.buffer not in saved_as:  # it is an unsaved value that shares a saved one's memory
                    other, _ = self._registry.write_lock_if_free((holder,))
                    saved_as = _parts(self._saved_values(other.names))
            while True:
                builder = self._prepare(references, (old,), True, EntryBuilder.add_operation, operation, saved_as, cost)
                try:
                    with self._dirty.writing_in_place(name):
                        # A checkpoint that began meanwhile has used the room that the write counted on. More cannot
                        # be claimed in this block, since a checkpoint may hold the reserve while it waits for its end.
                        if cost() <= builder.claimed:
                            yield partial(commit, builder, time.perf_counter())
                            return
                finally:
                    if not builder.entry.version:
                        builder.discard()
        finally:
            if other:
                other.release()

    def latest(self) -> Entry:
        """What to wait for when a write finds its work done already, perhaps by a commit that is not yet synced."""
        return Entry(version=self.log.appended)

    def wait(self, entry: Entry, will_block: Callable[[], None]) -> None:
        if not self._background or self.log.backlog > _MOST_BACKLOG:
            will_block()
            self.log.sync(entry.version)
        if entry.deletes:
            self._remove_freed()
            self._reserve.fit()
            if self._reserve.is_nearly_full:
                self._sync()
                self.checkpoints.reclaim()

    def flush(self) -> int:
        """Return once every earlier write is on disk, those through views too, with the version saved."""
        version = self._registry.version
        self._sync()
        self.checkpoints.save_live_tensors()
        return version

    def _saved_values(self, names: Iterable[str]) -> dict[str, Value]:
        return {name: value for name in names if (value := self._registry.peek(name)) and value.attributes.persists}

    def _saved_as(
        self, lock: WriteLock, buffers: Set[Buffer], replaced: Mapping[str, Value]
    ) -> dict[Buffer, tuple[str, str]]:
        """A saved name for each of these buffers that has one, so that a restart shares the memory as the store does.

        The names that the commit replaces come first, since they are locked. Any other may change before the commit,
        so `_append` checks it again.
        """
        found, first = _parts(replaced), self._dirty.names.first
        while rest := buffers - found.keys():
            with self._registry.between_commits:
                holders = self._saved_values({first[buffer] for buffer in rest if buffer in first})
            if not any(map(self._dirty.is_late, holders)):
                return _parts(holders) | found
            lock.caller.check()
            time.sleep(_POLL_SECONDS)  # until that write ends, or the checkpoint gives up waiting for it
        return found

    def _is_outdated(self, buffers: Iterable[Buffer], saved_as: SavedAs) -> bool:
        """Whether an entry refers to a name that no longer serves, or logs a buffer that has been saved meanwhile."""
        for buffer in buffers:
            if buffer in saved_as:
                name, part = saved_as[buffer]
                value = self._saved_values((name,)).get(name)
                if not value or value.buffer(part == "diff") is not buffer or self._dirty.is_late(name):
                    return True
            elif buffer in self._dirty.names.first:
                return True
        return False

    def _prepare(
        self,
        references: References,
        replaced: Collection[Value],
        fill: bool,
        build: Callable[Concatenate[EntryBuilder, _Arguments], None],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> EntryBuilder:
        """Build an entry, reserve its room, and perhaps `fill` it. If the disk is full, free what can go and try again.

        The caller must discard the builder unless it commits.
        """
        snapshots = self._dirty.snapshots if self._background else None
        outcome: EntryBuilder | OSError

        def attempt() -> bool:
            """Returns whether the outcome is final."""
            nonlocal outcome
            outcome = builder = EntryBuilder(
                self._directory, self._reserve, self._index, self.log, references, snapshots
            )
            try:
                build(builder, *arguments, **options)
                if self.checkpoints.overdue and not builder.entry.deletes:
                    raise no_space()
                builder.reserve(replaced)
                if fill:
                    builder.fill()
            except BaseException as error:
                builder.discard()
                if not isinstance(error, OSError) or isinstance(error, TensorholdError):
                    raise
                outcome = error
                return not is_full(error)
            return True

        if not attempt():
            self._sync()
            self.checkpoints.make_room(attempt)
        if isinstance(outcome, OSError):
            raise self._refusal(outcome) from outcome
        return outcome

    def _use_live_files(self, builder: EntryBuilder, value: Value) -> None:
        """Sync the live files that the value has, which this write may have changed, and give it its new ones."""
        for buffer in () if self._background else filter(live_files.is_mapped, value.buffers):
            self._or_stop(partial(live_files.sync, buffer))
        builder.use_live_files(value)

    def _or_stop(self, step: Callable[[], None]) -> None:
        """Run a step that comes after live bytes have changed. It is too late to refuse, so a failure is fatal."""
        try:
            step()
        except OSError as error:
            raise self.log.fail(error) from error

    def _append(
        self,
        builder: EntryBuilder,
        assumed: SavedAs | None,
        seconds: float,
        read: Collection[Buffer],
        version: int,
        changes: Changes,
        replaced: Mapping[str, Value],
    ) -> None:
        """Queue the entry. It runs under the registry's lock, once nothing else can refuse the commit.

        It first checks the saved names that the entry has `assumed`, unless all of them are locked.
        A replay of the entry would take about `seconds`, and would need the buffers that its operation has `read`.
        """
        entry, dirty = builder.entry, self._dirty
        with dirty.lock:
            if assumed is not None and self._is_outdated(builder.places, assumed):
                for value in filter(None, changes.values()):
                    value.version = 0  # or the next entry would state a version that is not its own
                raise _OutdatedError
            if read:
                dirty.origins.note_reads(read, version)
            freed = dirty.note(changes, replaced)
            dirty.claimed -= builder.claimed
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
            self._sync()

    def _remove_freed(self) -> None:
        with self._removing:
            while self._freed and self._freed[0][0] <= self.log.synced:
                with suppress(OSError):  # then a checkpoint deletes it
                    self._directory.remove(self._freed.popleft()[1])

    def _sync(self) -> None:
        self.log.sync(self.log.appended)
        self._remove_freed()

    def _refusal(self, error: OSError) -> FailedPreconditionError:
        self._refusals += 1
        text = f"the server cannot save it in {quote(str(self._directory.path))}: {error.strerror}"
        if not is_full(error):
            return FailedPreconditionError(text)
        return DiskFullError(f"{text}. {self._reserve.advice()}, or pass persist=False")


def _parts(values: Mapping[str, Value]) -> dict[Buffer, tuple[str, str]]:
    """The values' buffers, each with a name that holds it and its part there."""
    return {
        buffer: (name, part)
        for name, value in values.items()
        for part, buffer in zip(PARTS, value.buffers, strict=False)
    }


def _buffers_read(operation: LoggedOperation, old: Value | None, value: Value) -> set[Buffer]:
    """The buffers that a replay of the operation would need, apart from one that it writes in place."""
    read = {*(old.buffers if old else ())} - {value.buffer(operation.diff)}
    return read | {operation.operand.buffer} if operation.operand else read
