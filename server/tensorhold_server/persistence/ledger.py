"""What each data file holds, and how much of that still counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorhold_server.persistence.manifest import Listing, Manifest
from tensorhold_server.persistence.records import Place, record_weight
from tensorhold_server.value import Value

PACK_BYTES = 8 << 20  # of a file that small arrays and records share
ALONE_BYTES = 1 << 20  # an array this large has a file to itself
_LEAST_LOAD = 8 << 10  # of an array or a record, which bounds a header
_TOLERATED_WASTE = 1 << 20
_MOST_SCRAPS = 16


@dataclass(eq=False, slots=True)
class DataFile:
    """It never changes once it is written. It goes when no name needs it."""

    name: str
    size: int | None = None  # until it is written and synced
    checksum: str = ""
    header_checksum: str = ""
    superseded: list[str] = field(default_factory=list)
    users: set[str] = field(default_factory=set)  # the names with a record or an array in it
    useful: int = 0  # roughly, in bytes
    load: int = 0  # towards PACK_BYTES
    worn: bool = False  # whether anything in it has stopped counting

    @property
    def waste(self) -> int:
        return (self.size or 0) - self.useful if self.worn else 0

    def count(self, weight: int) -> None:
        self.useful += weight
        self.load += max(weight, _LEAST_LOAD)

    def discount(self, weight: int) -> None:
        self.useful -= weight
        self.load -= max(weight, _LEAST_LOAD)
        self.worn = True


@dataclass(eq=False, slots=True)
class Block:
    """A buffer's contents, as an array in a file."""

    file: DataFile
    key: str
    weight: int
    stamp: int
    digest: int | None = None  # of a live buffer, which changes under the same stamp
    uses: int = 0


class Entry(NamedTuple):
    file: DataFile  # of its record
    weight: int
    version: int
    blocks: tuple[Block, ...]


class Ledger:
    """It takes in a save before the disk does. Files that then fail to appear are `lost`, and are written again."""

    def __init__(self) -> None:
        self.files: dict[str, DataFile] = {}
        self.entries: dict[str, Entry] = {}
        self.blocks: dict[int, Block] = {}  # by stamp
        self.live: set[str] = set()
        self.unpublished = False  # whether it differs from the manifest on disk

    def add_block(self, file: DataFile, key: str, nbytes: int, stamp: int) -> Block:
        block = self.blocks[stamp] = Block(file, key, nbytes + len(key) + 64, stamp)
        file.count(block.weight)
        return block

    def add(self, name: str, value: Value, file: DataFile, blocks: Sequence[Block]) -> None:
        entry = self.entries[name] = Entry(file, record_weight(name, value), value.version, tuple(blocks))
        file.count(entry.weight)
        file.users.add(name)
        for block in blocks:
            block.uses += 1
            block.file.users.add(name)
        if value.live:
            self.live.add(name)

    def places(self, name: str) -> list[Place]:
        return [Place(block.file.name, block.key) for block in self.entries[name].blocks]

    def remove(self, name: str) -> Sequence[Block]:
        """Returns its blocks. `release` them once other names have had their chance to take them up."""
        if (entry := self.entries.pop(name, None)) is None:
            return ()
        self.live.discard(name)
        entry.file.discount(entry.weight)
        entry.file.superseded.append(name)
        for file in (entry.file, *(block.file for block in entry.blocks)):
            file.users.discard(name)
        return entry.blocks

    def release(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.uses -= 1
            if not block.uses:
                block.file.discount(block.weight)
                if self.blocks.get(block.stamp) is block:
                    del self.blocks[block.stamp]
        self.files = {name: file for name, file in self.files.items() if file.users}

    def manifest(self, version: int) -> Manifest:
        listings = [
            Listing(file.name, file.size or 0, file.checksum, file.header_checksum, file.superseded)
            for file in self.files.values()
        ]
        return Manifest(version, listings)

    def lost(self, sizes: Mapping[str, int]) -> set[DataFile]:
        """The files that are not on disk at their full size."""
        return {file for file in self.files.values() if sizes.get(file.name, -1) != file.size}

    def worth_repacking(self, room: int) -> set[DataFile]:
        """Files that are mostly waste, and the smallest when there are many: as many as fit in `room` bytes."""
        files = sorted(self.files.values(), key=lambda file: file.load)
        sparse = [file for file in files if file.waste > file.useful]
        scraps = [file for file in files if file.load < ALONE_BYTES]
        chosen = sparse if sum(file.waste for file in sparse) > _TOLERATED_WASTE else []
        if len(scraps) > _MOST_SCRAPS:
            chosen += scraps[: -_MOST_SCRAPS // 4]
        return {file for file in dict.fromkeys(chosen) if (room := room - file.useful) > 0}
