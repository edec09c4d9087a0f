"""Committing durably: log what a commit needs while it can still be refused, commit it, and then wait for the disk.

The commit is visible, and its write locks are free, before it is synced. So readers never wait for the disk, and
writers of the same name share a sync too.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from google.protobuf.message import Message

from tensorhold._common.errors import FailedPreconditionError, TensorholdError, UnavailableError, quote
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.checkpoints import Checkpoints
from tensorhold_server.persistence.directory import RESERVE_BYTES, Directory, is_full
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.entries import EntryBuilder
from tensorhold_server.persistence.file_index import ALONE_BYTES, FileIndex
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.log_format import Kind, make_record
from tensorhold_server.persistence.records import PARTS, to_json
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Value

_BACKGROUND_SECONDS = 0.05  # that commits gather for a sync, when nobody waits for it
_MOST_BACKLOG = 32 << 20  # bytes of records; past that, writers wait after all
# A checkpoint's gain is in bytes, so a second that it saves a restart counts as this many.
_BYTES_A_SECOND = 128 << 20
_REPLAY_BYTES = 8 << 10  # what replaying any record counts as


class LoggedOperation(NamedTuple):
    """A request that gives the same bits when it is run again, on the value that its name had and on its operand."""

    method: str  # the name of the request's type
    request: bytes
    name: str
    diff: bool = False
    operand: Operand | None = None

    @classmethod
    def of(cls, request: Message, name: str, diff: bool = False, operand: Operand | None = None) -> "LoggedOperation":
        return cls(request.DESCRIPTOR.name, request.SerializeToString(), name, diff, operand)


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
        self._freed: deque[tuple[int, str]] = deque()  # files, and the versions that must be synced before they go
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
        saved: dict[str, Value | None] = {}
        for name, value in changes.items():
            if value and value.attributes.persists:
                saved[name] = value
            elif (old := self._registry.peek(name)) and old.attributes.persists:
                saved[name] = None
        if not saved:
            return lock.commit(changes), None if changes else self.latest()
        beside = self._lock_other_holders(saved, changes, sources)

        def build(builder: EntryBuilder) -> None:
            builder.share(self._holders(changes, sources, beside.names if beside else ()))
            records = {name: value and builder.fields(name, value, zeros) for name, value in saved.items()}
            builder.entry.deletes = not any(saved.values())
            builder.entry.urgent = builder.entry.deletes or lock.confirmed  # or bytes may have changed in place
            builder.finish(Kind.VALUES, {"tensors": records})

        with beside or nullcontext(), self._prepare(references, build, saved) as builder:
            for value in filter(None, saved.values()):
                if value.live:
                    self._use_live_files(builder, value)
            work = sum(buffer.nbytes for buffer in zeros) / (4 << 30)
            return lock.commit(changes, partial(self._append, builder, work, ())), builder.entry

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
        method, request, name, diff, operand = operation
        old = self._registry.peek(name)

        def build(builder: EntryBuilder) -> None:
            builder.share(self._holders((name,), sources))
            fields = operand and builder.fields(name, Value(*operand))
            head = {"name": name, "diff": diff, "method": method, "request": len(request), "operand": fields}
            builder.finish(Kind.REQUEST, head, request)
            builder.origins.clear()  # no name takes the operand's file

        with self._prepare(references, build, (name,)) as builder, self._dirty.writing_in_place(name):
            started = time.perf_counter() - seconds

            def commit(value: Value) -> Entry:
                read = {*(old.buffers if old else ())} - {value.buffer(diff)} | {*([operand.buffer] if operand else ())}
                lock.commit({name: value}, partial(self._append, builder, time.perf_counter() - started, read))
                return builder.entry

            yield commit

    def check_room(self, references: References, buffers: Collection[Buffer]) -> None:
        """Refuse now a write that is to change these live buffers in place, and only then be logged by `commit`."""
        nbytes = sum(buffer.nbytes for buffer in buffers if not live_files.is_mapped(buffer))
        self._prepare(references, lambda _: self._directory.check_free(nbytes), ()).discard()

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

    def _lock_other_holders(self, saved: Changes, *locked: Collection[str]) -> WriteLock | None:
        """A copy of an unsaved value may share its memory with a saved name. If the log wrote those bytes again, a
        restart would hold them twice, and might not fit in the quota. Writers of such names are never waited for.
        """
        names = {each.saved_as for value in saved.values() if value for each in value.buffers if each.names > 1}
        if names and (names := names.difference(("",), *locked)):
            return self._registry.write_lock_if_free(names)[0]
        return None

    def _holders(self, *locked: Iterable[str]) -> Iterator[tuple[Buffer, tuple[str, str]]]:
        """The buffers that a restart could take from these names, each with its name and part."""
        for name in itertools.chain(*locked):
            if (value := self._registry.peek(name)) and value.attributes.persists:
                for part, buffer in zip(PARTS, value.buffers, strict=False):
                    # A live buffer may have been written in place just now.
                    if not value.live or live_files.is_mapped(buffer) or buffer.stamp in self._dirty.live[name]:
                        yield buffer, (name, part)

    def _prepare(
        self, references: References, build: Callable[[EntryBuilder], object], names: Collection[str]
    ) -> EntryBuilder:
        """An entry whose files are written and whose room is reserved. Use it in a `with`."""
        snapshots, made_room = self._dirty.snapshots if self._background else None, False
        while True:
            builder = EntryBuilder(self._directory, self._index, self.log, references, snapshots)
            try:
                build(builder)
                builder.reserve(self._freeing_bytes(names))
                return builder
            except BaseException as error:
                builder.discard()
                if not isinstance(error, OSError) or isinstance(error, TensorholdError):
                    raise
                if made_room or not is_full(error):
                    raise self._refusal(error) from error
            self._make_room()
            made_room = True

    def _freeing_bytes(self, names: Collection[str]) -> int:
        """The most that the record of the files freed by replacing these names can take."""
        values = filter(None, map(self._registry.peek, names))
        return sum([128 for value in values if value.live or value.spec.nbytes >= ALONE_BYTES])

    def _use_live_files(self, builder: EntryBuilder, value: Value) -> None:
        """Sync those that it has, which a write may just have changed, and give it those that it is to have."""
        for buffer in () if self._background else filter(live_files.is_mapped, value.buffers):
            try:
                live_files.sync(buffer)
            except OSError as error:
                raise self.log.fail(error) from error
        builder.use_live_files(value)

    def _append(
        self, builder: EntryBuilder, seconds: float, read: Collection[Buffer], version: int, changes: Changes
    ) -> None:
        """Under the registry's lock, once nothing can refuse the commit."""
        entry, dirty = builder.entry, self._dirty
        with dirty.lock:
            if read:
                dirty.origins.note_reads(read, version)
            freed = dirty.note(changes)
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
