"""What a commit puts in the log: its names' records, and where a restart finds each buffer's bytes."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple, Self

from tensorhold._common.tensor.spec import Spec
from tensorhold_server.engine.transfers import copied_chunks, read_chunks
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.buffer_snapshots import BufferSnapshot, BufferSnapshots
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile, FileIndex
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.log_format import Kind, LogRecord, make_record
from tensorhold_server.persistence.packing import NewArray, NewFile, Packer
from tensorhold_server.persistence.records import PARTS, record_fields, to_json
from tensorhold_server.persistence.writing import create_file, header_of, write_file
from tensorhold_server.store.value import Value

_FILE_RECORD_BYTES = 256  # at most


class _New(NamedTuple):
    """A buffer whose bytes must be written."""

    buffer: Buffer
    key: str
    value: Value
    source: list[object]


class EntryBuilder:
    """A buffer's source is its device and size, then one of: "same", a name and a part, as they were just before the
    commit; "zeros"; "inline" and an offset in the record's blob; or "file", its name and a key.
    """

    def __init__(
        self,
        directory: Directory,
        index: FileIndex,
        log: LogWriter,
        references: References,
        background: BufferSnapshots | None = None,
    ) -> None:
        """With `background`, files are written later, from snapshots."""
        self.entry = Entry()
        self.files: list[NewFile] = []
        self.origins: dict[Buffer, Block] = {}
        self.mapped: dict[Buffer, Buffer] = {}  # live files, by the buffers that they are to replace
        self._directory, self._index, self._log, self._pins, self._background = (
            directory,
            index,
            log,
            references,
            background,
        )
        self._sources: dict[Buffer, tuple[int, list[object]]] = {}
        self._holders: Iterable[tuple[Buffer, tuple[str, str]]] = ()
        self._new: list[_New] = []
        self._snapshots: list[BufferSnapshot] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.entry.version:
            self.discard()

    def share(self, holders: Iterable[tuple[Buffer, tuple[str, str]]]) -> None:
        """Offer buffers that are saved already, each with its name and part. Most commits never look at them."""
        self._holders = holders

    def fields(self, name: str, value: Value, zeros: Collection[Buffer] = ()) -> dict[str, object]:
        """A value's record."""
        places = []
        for part, buffer in zip(PARTS, value.buffers, strict=False):
            if buffer not in self._sources:
                source: list[object] = [buffer.pool.device.name, buffer.nbytes]
                self._sources[buffer] = len(self._sources), source
                if buffer.names and (holder := self._saved_as.get(buffer)):
                    source += "same", *holder
                elif value.live and not buffer.names and live_files.can_be_mapped(buffer, len(self.mapped)):
                    source += "file", *self.map_live(buffer, value.spec, buffer in zeros)
                elif buffer in zeros:
                    source.append("zeros")
                else:
                    self._new.append(_New(buffer, f"{part}:{name}", value, source))
            places.append(self._sources[buffer][0])
        return record_fields(value, places)

    def finish(self, kind: Kind, head: dict[str, object], blob: bytes = b"") -> None:
        """Write the new buffers: a few bytes in the record, after `blob`, and more in files."""
        if any(new.buffer.names for new in self._new):
            self._pins.retain([new.buffer for new in self._new])
        if sum([new.buffer.nbytes for new in self._new]) < ALONE_BYTES:
            parts: list[bytes | memoryview] = [blob]
            offset = len(blob)
            for new in self._new:
                new.source.extend(("inline", offset))
                parts += read_chunks(new.buffer)
                offset += new.buffer.nbytes
            blob = b"".join(parts)
        else:
            self._write_files()
        if self.entry.records:
            self._directory.sync()
        head["buffers"] = [source for _, source in self._sources.values()]
        self.entry.records.append(make_record(kind, to_json(head), blob))

    def reserve(self, more: int) -> None:
        """Room in the log for its records, and for that many more bytes."""
        nbytes = sum([record.nbytes for record in self.entry.records]) + _FILE_RECORD_BYTES * len(self.files)
        self._log.reserve(self.entry, nbytes + more)

    def use_live_files(self, value: Value) -> None:
        """Put them in the place of the buffers that they were made from, in a value that nobody can see yet."""
        value.data = self.mapped.get(value.data, value.data)
        value.diff = value.diff and self.mapped.get(value.diff, value.diff)

    def discard(self) -> None:
        """Undo it all, for a commit that will not happen."""
        self._log.cancel(self.entry)
        for snapshot in self._snapshots:
            snapshot.close()
        for new in self.files:
            with suppress(OSError):  # then a checkpoint deletes it
                self._directory.remove(new.file.name)
            self._index.unlog(new.file.name)

    @cached_property
    def _saved_as(self) -> dict[Buffer, tuple[str, str]]:
        return dict(self._holders)

    def _write_files(self) -> None:
        packer, deferred = Packer(), []
        for buffer, key, value, source in self._new:
            block = packer.add_array(key, value.spec, buffer.stamp, self._pieces(buffer, value.live), value.live)
            source += "file", *block.place
            if block.file.alone:
                self.origins[buffer] = block
        for new, header in [(new, self._create(new)) for new in packer.files]:
            if self._background:
                deferred.append((new, header))
            else:
                self._write(new, header)
        if deferred:
            self.entry.deferred.append(partial(_write_later, self._directory, deferred, self._snapshots))

    def _pieces(self, buffer: Buffer, live: bool) -> Iterable[memoryview]:
        if self._background is None:
            # A view may write a live buffer at any time, and the checksum must be of the bytes that reach the file.
            return copied_chunks(buffer.device, buffer) if live else read_chunks(buffer)
        self._snapshots.append(self._background.take(buffer))
        return self._snapshots[-1].pieces()

    def map_live(self, buffer: Buffer, spec: Spec, is_zeros: bool) -> tuple[str, str]:
        """Copy a live buffer to a file that is to take its place. Returns where its array is."""
        block = Block(DataFile(live=True, alone=True), "data", buffer.nbytes, buffer.stamp)
        new = NewFile(block.file, [NewArray(block, spec, () if is_zeros else read_chunks(buffer), False)])
        self._write(new, self._create(new))
        self.mapped[buffer] = mapped = live_files.map_file(self._pins, self._directory, block, buffer)
        self.origins[mapped] = block
        return block.place

    def _create(self, new: NewFile) -> bytes:
        self.files.append(new)
        self._index.log([array.block for array in new.arrays])
        with self._directory.taking_space():
            create_file(self._directory, new, header := header_of(new))
        return header

    def _write(self, new: NewFile, header: bytes) -> None:
        write_file(self._directory, new, header)
        self.entry.records.append(_file_record(new.file))


def _write_later(
    directory: Directory, files: Sequence[tuple[NewFile, bytes]], snapshots: Sequence[BufferSnapshot], last: int
) -> list[LogRecord]:
    """A file that is freed within the same frame is passed over, so a stream of overwrites cannot outrun the disk."""
    try:
        needed = [(new, header) for new, header in files if new.file.freed_at > last]
        for new, header in needed:
            write_file(directory, new, header)
    finally:
        for snapshot in snapshots:
            snapshot.close()
    if needed:
        directory.sync()
    return [_file_record(new.file) for new, _ in needed]


def _file_record(file: DataFile) -> LogRecord:
    return make_record(Kind.FILE, to_json(file.listing._asdict()))
