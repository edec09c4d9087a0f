"""Reading the commit log, and making its commits again."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tensorhold._common.errors import FailedPreconditionError, OutOfMemoryError, TensorholdError
from tensorhold._common.protocol.wire import Bytes
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.persistence import log_format
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.entries import LoggedOperation
from tensorhold_server.persistence.file_index import Block, FileIndex
from tensorhold_server.persistence.loading import Loader, Wanted
from tensorhold_server.persistence.log import Tail
from tensorhold_server.persistence.log_format import Kind, LogRecord, log_name
from tensorhold_server.persistence.manifest import DATA_FILE, DamageError, Listing, Manifest
from tensorhold_server.persistence.records import ArrayPlace, parse_record
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Value

Redo: TypeAlias = Callable[[References, WriteLock, LoggedOperation, Callable[[str], Pool]], Value]
"""Runs a logged operation, and gives the value to commit. Its last argument finds a device by its name."""


class LogContents:
    """The commits after a checkpoint."""

    def __init__(self, directory: Directory, manifest: Manifest) -> None:
        self.tail: Tail | None = None
        self.sealed: list[str] = []  # the log's files before the last
        self.files: dict[str, Listing] = {}
        self.freed: dict[str, int] = {}  # files, and the versions that freed them
        self.nbytes = 0
        self._directory, self._after = directory, manifest.version
        self._bodies: dict[int, list[range]] = {}  # by the number of their file
        if manifest.log is not None:
            self._scan(manifest.log)
        self._note_files()

    def records(self) -> Iterator[tuple[int, int, LogRecord]]:
        """Each with the number of its file and its version."""
        for number, bodies in self._bodies.items():
            with self._opened(number) as file:
                for body in bodies:
                    with _understood(number, None):
                        found = list(log_format.records(log_format.read_body(file, body)))
                    yield from ((number, version, record) for version, record in found if version > self._after)

    @contextmanager
    def _opened(self, number: int) -> Iterator[BinaryIO]:
        try:
            with self._directory.open(log_name(number)) as file:
                yield file
        except FileNotFoundError:
            raise DamageError(log_name(number), "is missing") from None

    def _note_files(self) -> None:
        for number, version, record in self.records():
            with _understood(number, version):
                if record.kind == Kind.FILE:
                    listing = Listing(**_head(record))
                    self.files[_data_file(listing.name)] = listing
                elif record.kind == Kind.FREED:
                    self.freed.update(dict.fromkeys(map(_data_file, _head(record)), version))

    def _scan(self, number: int) -> None:
        while True:
            with self._opened(number) as file:
                scan = log_format.scan(file, number)
            self._bodies[number] = scan.bodies
            self.nbytes += scan.end
            if scan.damage:
                raise DamageError(log_name(number), scan.damage)
            if not scan.sealed:
                break
            self.sealed.append(log_name(number))
            number += 1
        if log_name(number + 1) in self._directory.names():
            with self._opened(number + 1) as file:
                if log_format.has_frame(file, number + 1):
                    raise DamageError(log_name(number), f"is damaged at byte {scan.end}, ahead of later commits")
        self.tail = Tail(number, scan.last, scan.end)


class Replay:
    def __init__(self, registry: Registry, index: FileIndex, dirty: DirtySet, loader: Loader, redo: Redo) -> None:
        self._registry, self._index, self._dirty, self._loader, self._redo = registry, index, dirty, loader, redo

    def run(self, log: LogContents) -> int:
        """Make each logged commit again, and return how many there were."""
        count = 0
        for number, version, record in log.records():
            if record.kind in (Kind.VALUES, Kind.REQUEST):
                with _understood(number, version), References(self._registry.memory) as references:
                    step = self._values if record.kind == Kind.VALUES else self._operation
                    step(references, log, version, _head(record), record.blob)
                count += 1
        self._dirty.gain += log.nbytes
        return count

    def _values(
        self, references: References, log: LogContents, version: int, head: dict[str, Any], blob: Bytes
    ) -> None:
        buffers, origins = self._buffers(references, log, version, min(head["tensors"]), head["buffers"], blob)
        changes = {name: None if each is None else _value(each, buffers) for name, each in head["tensors"].items()}
        with self._registry.write_lock(changes) as lock:
            self._commit(lock, version, head, changes, ())
        self._dirty.origins.blocks.update(origins)

    def _operation(
        self, references: References, log: LogContents, version: int, head: dict[str, Any], blob: Bytes
    ) -> None:
        name = head["name"]
        old = self._registry.peek(name)
        if old and old.version >= version:  # it was under way when the checkpoint began, which then waited for it
            self._registry.version = max(self._registry.version, version)
            return
        buffers, _ = self._buffers(references, log, version, name, head["buffers"], blob, temporary=True)
        source = None if head["operand"] is None else _value(head["operand"], buffers)
        operand = Operand(source.spec, source.data) if source else None
        operation = LoggedOperation(head["method"], bytes(blob[: head["request"]]), name, head["diff"], operand)
        with self._registry.write_lock((name,)) as lock:
            value = self._redo(references, lock, operation, partial(self._loader.pool, name=name))
            read = {*(old.buffers if old else ())} - {value.buffer(operation.diff)}
            self._commit(lock, version, head, {name: value}, [*read, *buffers])

    def _commit(
        self, lock: WriteLock, version: int, head: dict[str, Any], changes: Changes, read: Sequence[Buffer]
    ) -> None:
        def note(version: int, changes: Changes, replaced: Mapping[str, Value]) -> None:
            self._dirty.origins.note_reads(read, version)
            self._dirty.gain += sum(file.size or 0 for file in self._dirty.note(changes, replaced))

        if version <= self._registry.version:
            raise ValueError("its version is out of order")
        self._registry.version = version - 1
        lock.commit(changes, note, int(head.get("written", 0)))

    def _buffers(
        self,
        references: References,
        log: LogContents,
        version: int,
        name: str,
        sources: list[list[Any]],
        blob: Bytes,
        *,
        temporary: bool = False,
    ) -> tuple[list[Buffer], dict[Buffer, Block]]:
        """The buffers of one commit, and the files that the large ones came from."""
        wanted = {ArrayPlace(*at): Wanted(name, device, size) for device, size, kind, *at in sources if kind == "file"}
        files = {file: self._loader.open(_listing(log, file)) for file in {place.file for place in wanted}}
        loaded = self._loader.load(references, files, wanted, temporary=temporary) if wanted else {}
        by_file: dict[str, list[Block]] = {}
        for place, (_, block) in loaded.items():
            if place.file not in log.freed:
                by_file.setdefault(place.file, []).append(block)
        for blocks in by_file.values():
            self._index.log(blocks)
            blocks[0].file.logged_at = version
        buffers = []
        for device, nbytes, kind, *at in sources:
            if kind == "file":
                buffers.append(loaded[ArrayPlace(*at)][0])
            elif kind == "same":
                buffers.append(self._same(references, Wanted(name, device, nbytes), *at))
            elif kind == "zeros":
                buffers.append(moves.zeros(references, self._loader.pool(device, name), nbytes, temporary=temporary))
            else:
                buffers.append(
                    buffer := references.allocate(self._loader.pool(device, name), nbytes, temporary=temporary)
                )
                buffer.device.write(buffer, 0, np.frombuffer(blob, np.uint8, nbytes, *at))
        return buffers, {buffer: block for buffer, block in loaded.values() if block.file.alone}

    def _same(self, references: References, wanted: Wanted, name: str, part: str) -> Buffer:
        value = self._registry.peek(name)
        if not value or not (buffer := value.buffer(part == "diff")):
            return self._loader.lost(references, wanted, f"the log refers to {name!r}, whose {part} is not there")
        references.retain((buffer,))
        return buffer


def _listing(log: LogContents, name: str) -> Listing:
    """A file that was freed before it was synced was never written."""
    return Listing(name, 0, "", "", ()) if name in log.freed else log.files[name]


def _value(fields: dict[str, Any], buffers: Sequence[Buffer]) -> Value:
    record = parse_record(fields)
    value = record.value([buffers[place] for place in record.places])
    if any((buffer.nbytes, buffer.pool) != (value.spec.nbytes, value.data.pool) for buffer in value.buffers):
        raise ValueError("a buffer does not fit its tensor")  # kernels would go past its end
    return value


def _data_file(name: str) -> str:
    if not DATA_FILE.fullmatch(name):
        raise ValueError(f"{name!r} is not a data file")
    return name


def _head(record: LogRecord) -> Any:
    return json.loads(str(record.head, "utf-8"))


@contextmanager
def _understood(number: int, version: int | None) -> Iterator[None]:
    """The checksum matched, so a record that makes no sense was written by some other program."""
    try:
        yield
    except (FailedPreconditionError, OutOfMemoryError):
        raise
    except (TensorholdError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        subject = "a frame" if version is None else f"a commit, of version {version},"
        raise DamageError(log_name(number), f"has {subject} that cannot be replayed: {error!r}") from error
