"""Loading a directory while leaving its arrays in their files, and noting damage in place of refusing it."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from xxhash import xxh3_64

from tensorhold._common.protocol.wire import CHUNK_BYTES
from tensorhold._common.tensor.devices import canonical_name
from tensorhold_server.engine.transfers import write_bytes
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.persistence import scratch
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile
from tensorhold_server.persistence.loading import Loader, Opened, Wanted, lacking
from tensorhold_server.persistence.manifest import DamageError, Listing
from tensorhold_server.persistence.records import ArrayPlace
from tensorhold_server.persistence.scratch import ScratchMemory


class SourceFile:
    """A data file whose header is sound."""

    def __init__(self, directory: Directory, opened: Opened) -> None:
        assert opened.header is not None
        self.file, self._directory, self._header = opened.file, directory, opened.header
        self.checked = False
        self.damage: str | None = None

    def check(self, report: Callable[[int], None] = lambda nbytes: None) -> None:
        """Read it all, even if it has no checksum: a live file's is out of date, and a rebuilt manifest has none."""
        if self.checked:
            return
        checksum = xxh3_64()
        try:
            for piece in self._read(0, self.file.size or 0):
                checksum.update(piece)
                report(len(piece))
            if not self.file.live and self.file.checksum not in ("", checksum.hexdigest()):
                self.damage = f"{self.file.name} does not match its checksum"
        except OSError as error:
            self.damage = unreadable(self.file.name, error)
        self.checked = True

    def array(self, key: str) -> Iterator[memoryview]:
        yield from self._read(self._offsets[key], self._header.arrays[key].nbytes)

    @cached_property
    def _offsets(self) -> dict[str, int]:
        sizes = (spec.nbytes for spec in self._header.arrays.values())
        return dict(zip(self._header.arrays, itertools.accumulate(sizes, initial=self._header.nbytes), strict=False))

    def _read(self, offset: int, nbytes: int) -> Iterator[memoryview]:
        fd = self._directory.descriptor(self.file.name, os.O_RDONLY)
        try:
            yield from _pieces(fd, offset, nbytes)
        finally:
            os.close(fd)


class LazyLoader(Loader):
    """Its buffers are placeholders. One is filled only if a logged request is to read or change it."""

    def __init__(self, directory: Directory, memory: ScratchMemory, freed: Mapping[str, int]) -> None:
        super().__init__(directory, memory, freed, None)
        self.damaged: dict[Buffer, str] = {}  # buffers whose contents are lost, each with the cause
        self.lost_records: dict[str, str] = {}  # files that cannot be read and may describe tensors, likewise
        self._scratch = memory
        self._unreadable: dict[str, str] = {}
        self._sources: dict[str, SourceFile] = {}
        self._unread: dict[Buffer, ArrayPlace] = {}

    def pool(self, device: str, name: str) -> Pool:
        return self._scratch.pool(canonical_name(device))

    def open(self, listing: Listing) -> Opened:
        try:
            opened = super().open(listing)
        except (DamageError, OSError) as error:
            self._unreadable[listing.name] = cause = unreadable(listing.name, error)
            if not listing.live:
                self.lost_records[listing.name] = cause
            return Opened(DataFile(listing.name), None, {})
        if opened.header:
            self._sources[listing.name] = SourceFile(self._directory, opened)
        return opened

    def load(
        self,
        references: References,
        files: Mapping[str, Opened],
        wanted: Mapping[ArrayPlace, Wanted],
        *,
        temporary: bool = False,
    ) -> dict[ArrayPlace, tuple[Buffer, Block]]:
        loaded = {}
        for place, each in wanted.items():
            opened = files.get(place.file) or Opened(DataFile(place.file), None, {})
            if opened.has(place.key, each.nbytes):
                self._unread[buffer := self._placeholder(references, each)] = place
            else:
                buffer = self.lost(references, each, self._unreadable.get(place.file) or str(lacking(place, each)))
                if each.nbytes >= ALONE_BYTES:  # so its file had nothing else
                    self.lost_records.pop(place.file, None)
            loaded[place] = buffer, Block(opened.file, place.key, each.nbytes, buffer.stamp)
        return loaded

    def lost(self, references: References, wanted: Wanted, cause: str) -> Buffer:
        self.damaged[buffer := self._placeholder(references, wanted)] = cause
        return buffer

    def source_of(self, buffer: Buffer) -> SourceFile | None:
        """The file in which the buffer's contents still lie, if they do."""
        return self._sources[self._unread[buffer].file] if buffer in self._unread else None

    def damage_of(self, buffer: Buffer) -> str | None:
        if source := self.source_of(buffer):
            source.check()
        return source.damage if source else self.damaged.get(buffer)

    def pieces(self, buffer: Buffer) -> Iterator[memoryview]:
        if source := self.source_of(buffer):
            return source.array(self._unread[buffer].key)
        return _pieces(*scratch.place_of(buffer), buffer.nbytes)

    def fill(self, buffer: Buffer) -> None:
        """Make the buffer fit to be read and written. One that is damaged has any contents."""
        if buffer in self._unread or buffer in self.damaged:
            scratch.take_space(buffer)
        if cause := self.damage_of(buffer):
            self.damaged[buffer] = cause
        elif buffer in self._unread:
            start = 0
            for piece in self.pieces(buffer):
                write_bytes(buffer, start, piece)
                start += len(piece)
        self._unread.pop(buffer, None)

    def _placeholder(self, references: References, wanted: Wanted) -> Buffer:
        return self._scratch.placeholder(references, self.pool(wanted.device, wanted.name), wanted.nbytes)


def _pieces(fd: int, offset: int, nbytes: int) -> Iterator[memoryview]:
    for start in range(offset, end := offset + nbytes, CHUNK_BYTES):
        if len(piece := os.pread(fd, count := min(CHUNK_BYTES, end - start), start)) < count:
            raise OSError(0, "a data file was cut short while it was being read")
        yield memoryview(piece)


def unreadable(name: str, error: Exception) -> str:
    return f"{name} cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
