"""Reading a data directory that no server is using: the same steps as a restart, but past any damage."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from tensorhold._calls.verbatim import Contents, Moment, StoredTensor
from tensorhold._common.errors import NotFoundError
from tensorhold._common.protocol.messages import spec_message
from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.system import parallel
from tensorhold.v1.tensor_pb2 import TensorInfo
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.entries import LoggedOperation
from tensorhold_server.persistence.file_index import FileIndex
from tensorhold_server.persistence.lazy_loading import LazyLoader, unreadable
from tensorhold_server.persistence.loading import header_and_checksum
from tensorhold_server.persistence.log_format import LOG_FILE, log_name
from tensorhold_server.persistence.manifest import DATA_FILE, MANIFEST, DamageError, Listing, Manifest
from tensorhold_server.persistence.records import decode_records
from tensorhold_server.persistence.replay import LogContents, Redo, Replay
from tensorhold_server.persistence.restore import load_checkpoint
from tensorhold_server.persistence.scratch import ScratchMemory
from tensorhold_server.store.registry import Changes, Registry, WriteLock
from tensorhold_server.store.value import Value


@contextmanager
def read_directory(path: Path, redo: Redo) -> Iterator["DirectoryContents"]:
    """It changes nothing there, and no server can start on it meanwhile."""
    with closing(Directory(path, reading=True)) as directory, closing(ScratchMemory()) as memory:
        yield DirectoryContents(directory, memory, redo)


class DirectoryContents:
    def __init__(self, directory: Directory, memory: ScratchMemory, redo: Redo) -> None:
        self._registry, self._redo = Registry(memory), redo
        self._damage: list[str] = []  # of which it is not known what tensors it has cost
        manifest, index = self._manifest(directory), FileIndex()
        dirty, log = DirtySet(self._registry, index), _SoundLog(directory, manifest)
        self._loader = loader = LazyLoader(directory, memory, log.freed)
        load_checkpoint(manifest, loader, self._registry, index, dirty)
        self._damage += [
            f"{cause}, so any tensors that it described are lost" for cause in loader.lost_records.values()
        ]
        replay = _ReplayPastLosses if self._damage else Replay
        try:
            replay(self._registry, index, dirty, loader, self._fill_and_redo).run(log)
        except DamageError as error:
            log.damage = error
        self._damage += [f"{log.damage}, so the commits from there on are lost"] if log.damage else []

    def checked(self, prefix: str, progress: Callable[[int, int], None] | None) -> tuple[Moment, list[str]]:
        """The sound tensors under the prefix, and a sentence for each damage that may have cost some others."""
        values, version = self._registry.page(prefix)
        self._check_files([buffer for value in values.values() for buffer in value.buffers], progress)
        contents = cache(lambda buffer: Contents(buffer.nbytes, self._loader.pieces(buffer)))
        tensors, lost = [], {}
        for name, value in values.items():
            if cause := self._damage_of(value.buffers):
                lost[name] = cause
            else:
                tensors.append(StoredTensor(_info(name, value), list(map(contents, value.buffers))))
        return Moment(version, tensors, list(lost)), [*self._damage, *dict.fromkeys(lost.values())]

    def _manifest(self, directory: Directory) -> Manifest:
        try:
            manifest = directory.read_manifest()
        except (DamageError, OSError) as error:
            cause = unreadable(MANIFEST, error)
            self._damage.append(f"{cause}, so contents cannot be checked, and deleted tensors may come back")
            return _rebuilt_manifest(directory, self._damage)
        if directory.manifest is None:
            raise NotFoundError("it has no manifest.json, so it is not a data directory")
        return manifest

    def _check_files(self, buffers: list[Buffer], progress: Callable[[int, int], None] | None) -> None:
        files = [file for file in dict.fromkeys(map(self._loader.source_of, buffers)) if file and not file.checked]
        sizes, done, lock = [each.file.size or 0 for each in files], 0, threading.Lock()

        def advance(total: int, nbytes: int) -> None:
            nonlocal done
            if progress:
                with lock:
                    progress(done := done + nbytes, total)

        report = partial(advance, sum(sizes))
        parallel.run_by_size(lambda position: files[position].check(report), sizes)

    def _damage_of(self, buffers: tuple[Buffer, ...]) -> str | None:
        return next(filter(None, map(self._loader.damage_of, buffers)), None)

    def _fill_and_redo(
        self, references: References, lock: WriteLock, operation: LoggedOperation, find_pool: Callable[[str], Pool]
    ) -> Value:
        """What a request makes from damaged buffers counts as damaged too."""
        old = lock.get(operation.name)
        own, operand = old.buffers if old else (), (operation.operand.buffer,) if operation.operand else ()
        for buffer in own + operand:
            self._loader.fill(buffer)
        value = self._redo(references, lock, operation, find_pool)
        if cause := self._damage_of(own + operand if value.created else operand):
            changed = {*value.buffers} - {*own} | {value.buffer(operation.diff) or value.data}
            self._loader.damaged.update(dict.fromkeys(changed, cause))
        return value


class _SoundLog(LogContents):
    """The commits up to any damage."""

    damage: DamageError | None = None

    def _scan(self, number: int) -> None:
        try:
            super()._scan(number)
        except DamageError as error:
            self.damage = error

    @contextmanager
    def _opened(self, number: int) -> Iterator[BinaryIO]:
        try:
            with super()._opened(number) as file:
                yield file
        except OSError as error:
            raise DamageError(log_name(number), f"cannot be read: {error.strerror}") from error

    def _note_files(self) -> None:
        try:
            super()._note_files()
        except DamageError as error:
            self.damage = error


class _ReplayPastLosses(Replay):
    """For a checkpoint that has lost some names, to which the log may refer."""

    def _operation(
        self, references: References, log: LogContents, version: int, head: dict[str, Any], blob: Bytes
    ) -> None:
        with suppress(NotFoundError):
            super()._operation(references, log, version, head, blob)

    def _commit(
        self, lock: WriteLock, version: int, head: dict[str, Any], changes: Changes, read: Sequence[Buffer]
    ) -> None:
        super()._commit(
            lock, version, head, {name: new for name, new in changes.items() if new or lock.get(name)}, read
        )


def _rebuilt_manifest(directory: Directory, damage: list[str]) -> Manifest:
    """From the data files alone, taking the latest record of each name. Adds to `damage` for those it cannot read."""
    names, listings, versions = sorted(directory.names()), list[Listing](), dict[str, dict[str, int]]()
    for name in filter(DATA_FILE.fullmatch, names):
        try:
            header, header_checksum = header_and_checksum(directory, name)
            versions[name] = {each: record.version for each, record in decode_records(header.metadata).items()}
            listings.append(Listing(name, directory.size(name) or 0, "", header_checksum, ()))
        except (DamageError, OSError, ValueError, LookupError, TypeError, AttributeError):
            damage.append(f"{name} has a damaged header, so any tensors that it described are lost")
    records = sorted((version, file, name) for file, found in versions.items() for name, version in found.items())
    latest = {name: file for _, file, name in records}
    files = [
        listing._replace(superseded=[name for name in versions[listing.name] if latest[name] != listing.name])
        for listing in listings
    ]
    logs = [int(found[1], 16) for found in map(LOG_FILE.fullmatch, names) if found]
    return Manifest(records[-1][0] if records else 0, files, min(logs, default=None))


def _info(name: str, value: Value) -> TensorInfo:
    return TensorInfo(
        name=name,
        spec=spec_message(value.spec),
        device=value.data.device.name,
        version=value.version,
        metadata=value.attributes.metadata,
        live=value.live,
        written_micros=value.written,
    )
