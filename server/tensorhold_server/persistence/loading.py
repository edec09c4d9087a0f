"""Reading data files into buffers, checking every byte."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError, quote
from tensorhold._common.sizes import format_size
from tensorhold._common.system import parallel
from tensorhold._common.tensor.safetensors_format import Header, read_header
from tensorhold_server.engine.transfers import write_chunks
from tensorhold_server.memory import Allocator, Buffer, Pool, References
from tensorhold_server.persistence import checksums, live_files
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile
from tensorhold_server.persistence.manifest import DamageError, Listing
from tensorhold_server.persistence.records import ArrayPlace, TensorRecord, decode_records

_ALTERED = "does not match its checksum"


class Opened(NamedTuple):
    file: DataFile
    header: Header | None  # None if the log says that its contents no longer matter
    records: dict[str, TensorRecord]  # those that still count

    def has(self, key: str, nbytes: int) -> bool:
        array = self.header and self.header.arrays.get(key)
        return array is not None and array.nbytes == nbytes


class Wanted(NamedTuple):
    name: str  # of a tensor that it is for
    device: str
    nbytes: int
    live: bool = False  # so that later checkpoints must be able to tell whether a view has changed it


class Loader:
    def __init__(self, directory: Directory, memory: Allocator, freed: Mapping[str, int], fallback: str | None) -> None:
        """`fallback` is the device for tensors whose own is missing."""
        self.moved = False  # whether any has gone there, or from a live file to ordinary memory
        self._directory, self._memory, self._freed = directory, memory, freed
        self._fallback = memory.pool(fallback) if fallback else None

    def pool(self, device: str, name: str) -> Pool:
        if pool := self._memory.pools.get(device):
            return pool
        if self._fallback is None:
            raise FailedPreconditionError(
                f"{quote(name)} was saved on {device}, which this server lacks. Nothing was changed. Start "
                f"with --device {device}, or with --restore-to cpu to load such tensors there"
            )
        self.moved = True
        return self._fallback

    def open(self, listing: Listing) -> Opened:
        name, size, checksum, header_checksum, superseded, live = listing
        file = DataFile(name, size, checksum, header_checksum, list(superseded), live, worn=bool(superseded))
        if name in self._freed:
            file.freed_at = self._freed[name]
            return Opened(file, None, {})
        if (found := self._directory.size(name)) != size:
            raise DamageError(name, "is missing" if found is None else f"has {found} bytes, and had {size}")
        header, found_checksum = header_and_checksum(self._directory, name)
        if found_checksum != header_checksum:
            raise DamageError(name, _ALTERED)
        records = decode_records(header.metadata)
        file.alone = live or (not records and len(header.arrays) == 1 and size - header.nbytes >= ALONE_BYTES)
        for each in superseded:
            del records[each]
        return Opened(file, header, records)

    def load(
        self,
        references: References,
        files: Mapping[str, Opened],
        wanted: Mapping[ArrayPlace, Wanted],
        *,
        temporary: bool = False,
    ) -> dict[ArrayPlace, tuple[Buffer, Block]]:
        """Read the wanted arrays into new buffers, checking each file's checksum.

        An array in a freed file gets a buffer with any contents, since the log goes on to delete all that holds it.
        """
        for place, each in wanted.items():
            opened = files.get(place.file)
            if opened is None or (opened.header and not opened.has(place.key, each.nbytes)):
                raise lacking(place, each)
        blocks = {place: Block(files[place.file].file, place.key, each.nbytes, 0) for place, each in wanted.items()}
        live = [place for place in wanted if files[place.file].file.live and files[place.file].header]
        mapped = set(live[: live_files.spare_files()])
        self.moved |= len(mapped) < len(live)
        buffers = self._allocate(references, wanted, blocks, mapped, temporary)
        in_place = {place.file for place in mapped}
        unread = [opened for name, opened in files.items() if opened.header and name not in in_place]
        largest = [opened.file.size or 0 if opened.file.alone else 0 for opened in unread]
        parallel.run_by_size(lambda position: self._read(unread[position], buffers), largest)
        for place, block in blocks.items():
            block.stamp = buffers[place].stamp
            if wanted[place].live and not block.file.live:
                block.digest = checksums.of_buffer(buffers[place])
        return {place: (buffers[place], block) for place, block in blocks.items()}

    def lost(self, references: References, wanted: Wanted, cause: str) -> Buffer:
        """Called for a buffer that the log refers to and that is not there. A restart cannot go on without it."""
        raise ValueError(cause)

    def _allocate(
        self,
        references: References,
        wanted: Mapping[ArrayPlace, Wanted],
        blocks: Mapping[ArrayPlace, Block],
        mapped: Collection[ArrayPlace],
        temporary: bool,
    ) -> dict[ArrayPlace, Buffer]:
        by_pool: dict[Pool, dict[ArrayPlace, int]] = {}
        for place, (name, device, nbytes, _) in wanted.items():
            by_pool.setdefault(self.pool(device, name), {})[place] = nbytes
        buffers: dict[ArrayPlace, Buffer] = {}
        for pool, sizes in by_pool.items():
            plain, needed = [place for place in sizes if place not in mapped], pool.used + sum(sizes.values())
            try:
                allocated = references.allocate_many(pool, [sizes[place] for place in plain], temporary=temporary)
                buffers.update(zip(plain, allocated, strict=True))
                for place in sizes.keys() & mapped:
                    buffers[place] = live_files.map_file(references, self._directory, blocks[place])
            except OutOfMemoryError:
                raise shortage(pool, needed) from None
        return buffers

    def _read(self, opened: Opened, buffers: Mapping[ArrayPlace, Buffer]) -> None:
        assert opened.header is not None
        name, checksum = opened.file.name, xxh3_64()
        with self._directory.open(name) as stream:
            checksum.update(stream.read(opened.header.nbytes))
            for key, spec in opened.header.arrays.items():
                if (buffer := buffers.get(ArrayPlace(name, key))) is None:
                    opened.file.worn = True
                    checksum.update(stream.read(spec.nbytes))  # a small one: a large one goes with its file
                else:
                    for chunk in write_chunks(buffer):
                        checksum.update(chunk[: stream.readinto(chunk)])
        if not opened.file.live and checksum.hexdigest() != opened.file.checksum:
            raise DamageError(name, _ALTERED)


def header_and_checksum(directory: Directory, name: str) -> tuple[Header, str]:
    with directory.open(name) as stream:
        try:
            header = read_header(stream)
        except InvalidArgumentError:
            raise DamageError(name, "has a damaged header") from None
        stream.seek(0)
        return header, xxh3_64_hexdigest(stream.read(header.nbytes))


def lacking(place: ArrayPlace, wanted: Wanted) -> DamageError:
    return DamageError(quote(place.file), f"lacks the array of {quote(wanted.name)}")


def shortage(pool: Pool, needed: int) -> OutOfMemoryError:
    if needed > pool.limit:
        cause, remedy = f"the limit is {format_size(pool.limit)}", f"Start with --memory {-(-needed >> 20)}MiB or more"
    else:
        cause, remedy = "the device cannot give that much now", "Free some of its memory, and start again"
    return OutOfMemoryError(
        f"its tensors need {format_size(needed)} on {pool.device.name}, and {cause}. Nothing was changed. {remedy}"
    )
