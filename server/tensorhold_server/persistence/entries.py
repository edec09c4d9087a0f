"""What a commit puts in the log: its names' records, and where a restart finds each buffer's bytes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

from google.protobuf.message import Message

from tensorhold._common.protocol.wire import Bytes
from tensorhold._common.tensor.spec import Spec
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.transfers import copied_chunks, read_chunks
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.buffer_snapshots import BufferSnapshot, BufferSnapshots
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile, FileIndex
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.log_format import Kind, LogRecord, make_record
from tensorhold_server.persistence.packing import NewArray, NewFile, Packer
from tensorhold_server.persistence.records import PARTS, ArrayPlace, json_string, record_json, to_json
from tensorhold_server.persistence.reserve import DiskReserve
from tensorhold_server.persistence.writing import create_file, write_file
from tensorhold_server.store.registry import Changes
from tensorhold_server.store.value import Value, now

_FILE_RECORD_BYTES = 256  # the most that the record of one new file takes
_FREED_BYTES = 128  # the most that one replaced value adds to the record of freed files
_RECORD_COST = 512  # the most that a record adds to what a checkpoint is owed, apart from its text
_NO_RECORD = LogRecord(0, b"")

SavedAs: TypeAlias = Mapping[Buffer, tuple[str, str]]
"""Buffers that are saved already, each with a name that holds it and its part there, "data" or "diff"."""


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


class EntryBuilder:
    """Builds the log entry of one commit, and writes the data files that the entry refers to.

    The entry's head lists the commit's buffers. Each has its device, its size and its *source*, which is one of:

        "same", name, part    the buffer that this name held just before the commit
        "zeros"
        "inline", offset      bytes in the record's own blob
        "file", file, key     an array in a data file

    There are three steps. `add_values` or `add_operation`, and then `reserve`, take all the disk space that the entry
    needs. Only `fill` reads the bytes that are to be logged.
    """

    def __init__(
        self,
        directory: Directory,
        reserve: DiskReserve,
        index: FileIndex,
        log: LogWriter,
        references: References,
        background: BufferSnapshots | None = None,
    ) -> None:
        """With `background`, files are written later, from snapshots."""
        self.entry, self.written = Entry(), now()
        self.files: list[NewFile] = []
        self.origins: dict[Buffer, Block] = {}  # the buffers that now have a file to themselves
        self.mapped: dict[Buffer, Buffer] = {}  # live files, by the buffers that they are to replace
        self.places: dict[Buffer, int] = {}  # each buffer's position in the head's list
        self.zeroed_bytes = 0  # that a restart would have to clear
        self.claimed = 0  # of the reserve
        self._cost = 0  # the most that the commit adds to the next checkpoint
        self._directory, self._reserve, self._index, self._log = directory, reserve, index, log
        self._references, self._background = references, background
        self._sources: dict[Buffer, str] = {}  # as JSON
        self._new: list[tuple[Buffer, str, Value]] = []  # buffers to write, each with a name and value that hold it
        self._new_bytes = 0
        self._unwritten: list[NewFile] = []  # the files made for those buffers
        self._buffer_of: dict[Block, Buffer] = {}
        self._last = _NO_RECORD  # the entry's last record, without the bytes that `fill` adds
        self._snapshots: list[BufferSnapshot] = []

    def add_values(self, values: Changes, saved_as: SavedAs, zeros: Collection[Buffer]) -> None:
        """Log new values and deletes."""
        members, deletes = [], True
        for name, value in values.items():
            members.append(f"{json_string(name)}:{self._record(name, value, saved_as, zeros) if value else 'null'}")
            deletes = deletes and not value
        self.entry.deletes = deletes
        self._lay_out(Kind.VALUES, head := f'"tensors":{{{",".join(members)}}}', b"")
        self._cost += _RECORD_COST * len(members) + 5 * len(head) + (0 if self._unwritten else self._new_bytes)

    def add_operation(self, operation: LoggedOperation, saved_as: SavedAs, cost: Callable[[], int]) -> None:
        """`cost` gives the most that its result adds to the next checkpoint."""
        self._cost = cost()
        method, request, name, diff, operand = operation
        record = self._record(name, Value(*operand), saved_as, ()) if operand else "null"
        head = f'"name":{json_string(name)},"diff":{"true" if diff else "false"},"method":"{method}"'
        self._lay_out(Kind.REQUEST, f'{head},"request":{len(request)},"operand":{record}', request)
        self.origins.clear()  # No name will hold the operand, so no later commit can free its file.

    def reserve(self, replaced: Iterable[Value]) -> None:
        """Reserve room for the next checkpoint, and in the log for all records, with one that may free `replaced`."""
        if not self.entry.deletes:
            self._reserve.claim(self._cost)
            self.claimed = self._cost
        nbytes = _FILE_RECORD_BYTES * len(self.files) + self._last.nbytes + (0 if self._unwritten else self._new_bytes)
        for value in replaced:
            if value.live or value.spec.nbytes >= ALONE_BYTES:
                nbytes += _FREED_BYTES
        self._log.reserve(self.entry, nbytes)

    def fill(self) -> None:
        """Write the new buffers to the entry's files, or else copy them into its record."""
        kind, head, blob = self._last
        if self._unwritten:
            self._write_files()
        else:
            parts: list[Bytes] = [blob]
            for buffer, _, _ in self._new:
                parts += read_chunks(buffer)
            blob = b"".join(parts)
        if self.entry.records:  # They list new files, whose names must be on disk before the records are.
            self._directory.sync()
        self.entry.records.append(LogRecord(kind, head, blob))

    def use_live_files(self, value: Value) -> None:
        """Replace the value's buffers by the live files made from them. Nobody may be able to see the value yet."""
        value.data = self.mapped.get(value.data, value.data)
        value.diff = value.diff and self.mapped.get(value.diff, value.diff)

    def discard(self) -> None:
        """Give back the entry's room and delete the new files, for a commit that will not happen."""
        self._log.cancel(self.entry)
        for snapshot in self._snapshots:
            snapshot.close()
        for new in self.files:
            with suppress(OSError):  # then a checkpoint deletes it
                self._directory.remove(new.file.name)
            self._index.unlog(new.file.name)
        self._reserve.give_back(self.claimed)

    def _record(self, name: str, value: Value, saved_as: SavedAs, zeros: Collection[Buffer]) -> str:
        """The value's record. Buffers that the entry does not list yet are added to it."""
        places = []
        for buffer in value.buffers:
            if buffer not in self.places:
                self.places[buffer] = len(self.places)
                if buffer in saved_as:
                    self._sources[buffer] = f'"same",{json_string(saved_as[buffer][0])},"{saved_as[buffer][1]}"'
                elif value.live and not buffer.names and live_files.can_be_mapped(buffer):
                    self._sources[buffer] = f'"file",{self.map_live(buffer, value.spec, buffer in zeros).json_items()}'
                elif buffer in zeros:
                    self._sources[buffer] = '"zeros"'
                    self.zeroed_bytes += buffer.nbytes
                    self._cost += buffer.nbytes * (2 if value.live else 1)  # for its first copy, and for the next
                else:
                    if buffer.names:  # Compaction could move it while its bytes are being written.
                        self._references.retain((buffer,))
                    self._new.append((buffer, name, value))
                    self._new_bytes += buffer.nbytes
                    if value.live and not buffer.names:  # From now on, views may change it at any time.
                        self._cost += buffer.nbytes
            places.append(self.places[buffer])
        return record_json(value, places)

    def _lay_out(self, kind: Kind, members: str, blob: bytes) -> None:
        """Place the new buffers, and make the record whose head has these JSON `members` and the list of buffers.

        A few bytes go into the record itself, after `blob`. More go into data files.
        """
        if self._new_bytes < ALONE_BYTES:
            offset = len(blob)
            for buffer, _, _ in self._new:
                self._sources[buffer] = f'"inline",{offset}'
                offset += buffer.nbytes
        else:
            self._create_files()
        buffers = [f'["{each.pool.device.name}",{each.nbytes},{self._sources[each]}]' for each in self.places]
        self._last = make_record(kind, f'{{{members},"written":{self.written},"buffers":[{",".join(buffers)}]}}', blob)

    def _create_files(self) -> None:
        packer = Packer()
        for buffer, name, value in self._new:
            part = PARTS[buffer is not value.data]
            block = packer.add_array(f"{part}:{name}", value.spec, buffer.stamp, (), value.live)
            self._sources[buffer], self._buffer_of[block] = f'"file",{block.place.json_items()}', buffer
            if block.file.alone:
                self.origins[buffer] = block
        self._unwritten = [self._create(new) for new in packer.files]

    def _write_files(self) -> None:
        for new in self._unwritten:
            new.arrays = [
                each._replace(pieces=self._pieces(self._buffer_of[each.block], each.live)) for each in new.arrays
            ]
            if not self._background:
                self._write(new)
        if self._background:
            self.entry.deferred.append(partial(_write_later, self._directory, self._unwritten, self._snapshots))

    def _pieces(self, buffer: Buffer, live: bool) -> Iterable[memoryview]:
        if self._background is None:
            # A view may write a live buffer at any time, and the checksum must be of the bytes that reach the file.
            return copied_chunks(buffer.device, buffer) if live else read_chunks(buffer)
        self._snapshots.append(self._background.take(buffer))
        return self._snapshots[-1].pieces()

    def map_live(self, buffer: Buffer, spec: Spec, is_zeros: bool) -> ArrayPlace:
        """Copy a live buffer to a file that is to take its place. Returns where its array is."""
        block = Block(DataFile(live=True, alone=True), "data", buffer.nbytes, buffer.stamp)
        new = NewFile(block.file, [NewArray(block, spec, () if is_zeros else read_chunks(buffer), False)])
        self._write(self._create(new))
        self.mapped[buffer] = mapped = live_files.map_file(self._references, self._directory, block, buffer)
        self.origins[mapped] = block
        return block.place

    def _create(self, new: NewFile) -> NewFile:
        self.files.append(new)
        self._index.log([array.block for array in new.arrays])
        create_file(self._directory, new, self._reserve.take)
        return new

    def _write(self, new: NewFile) -> None:
        write_file(self._directory, new)
        self.entry.records.append(_file_record(new.file))


def _write_later(
    directory: Directory, files: Sequence[NewFile], snapshots: Sequence[BufferSnapshot], last: int
) -> list[LogRecord]:
    """A file that is freed within the same frame is passed over, so a stream of overwrites cannot outrun the disk."""
    try:
        needed = [new for new in files if new.file.freed_at > last]
        for new in needed:
            write_file(directory, new)
    finally:
        for snapshot in snapshots:
            snapshot.close()
    if needed:
        directory.sync()
    return [_file_record(new.file) for new in needed]


def _file_record(file: DataFile) -> LogRecord:
    return make_record(Kind.FILE, to_json(file.listing._asdict()))
