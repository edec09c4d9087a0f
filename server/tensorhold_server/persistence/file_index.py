"""What each data file holds, and how much of that still counts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorhold_server.persistence.manifest import Listing, new_file_name
from tensorhold_server.persistence.records import ArrayPlace, record_weight
from tensorhold_server.store.value import Value

PACK_BYTES = 8 << 20  # of a file that small arrays and records share
ALONE_BYTES = 1 << 20  # an array this large has a file to itself
LEAST_LOAD = 8 << 10  # of an array or a record, which bounds a header
_TOLERATED_WASTE = 1 << 20
_MOST_SCRAPS = 16


@dataclass(eq=False, slots=True)
class DataFile:
    """It never changes once it is written, unless it is live. It goes when no name needs it."""

    name: str = field(default_factory=new_file_name)
    size: int | None = None  # until it is written and synced
    checksum: str = ""
    header_checksum: str = ""
    superseded: list[str] = field(default_factory=list)
    live: bool = False
    alone: bool = False  # it holds one array, and no records
    logged_at: float = 0  # the version of the commit that wrote it, if one did
    freed_at: float = math.inf  # the version of the commit after which its contents no longer matter
    users: set[str] = field(default_factory=set)  # the names with a record or an array in it, as of the checkpoint
    useful: int = 0  # roughly, in bytes
    load: int = 0  # towards PACK_BYTES
    worn: bool = False  # whether any of its contents may be out of date

    @property
    def waste(self) -> int:
        return (self.size or 0) - self.useful if self.worn else 0

    @property
    def listing(self) -> Listing:
        return Listing(self.name, self.size or 0, self.checksum, self.header_checksum, self.superseded, self.live)

    def count(self, weight: int) -> None:
        self.useful += weight
        self.load += max(weight, LEAST_LOAD)

    def discount(self, weight: int) -> None:
        self.useful -= weight
        self.load -= max(weight, LEAST_LOAD)
        self.worn = True


@dataclass(eq=False, slots=True)
class Block:
    """A buffer's contents, as an array in a file."""

    file: DataFile
    key: str
    nbytes: int
    stamp: int
    digest: int | None = None  # of a live buffer, which changes under the same stamp
    uses: int = 0

    @property
    def place(self) -> ArrayPlace:
        return ArrayPlace(self.file.name, self.key)

    @property
    def weight(self) -> int:
        return self.nbytes + len(self.key) + 64


class SavedTensor(NamedTuple):
    file: DataFile  # of its record
    weight: int
    version: int
    blocks: tuple[Block, ...]


class FileIndex:
    """The contents of the data files. A checkpoint updates it before writing, and files that fail are written again.

    Only the checkpoint under way changes it, apart from `log` and `unlog`.
    """

    def __init__(self) -> None:
        self.files: dict[str, DataFile] = {}  # of the checkpoint
        self.saved: dict[str, SavedTensor] = {}
        self.blocks: dict[int, Block] = {}  # by stamp, in those files and in the log's
        self.logged: dict[str, Sequence[Block]] = {}  # by file: those that commits have written, or are writing
        self.unpublished = False  # whether it differs from the manifest on disk

    def log(self, blocks: Sequence[Block]) -> None:
        """Note one file's arrays, before the file is made."""
        file = blocks[0].file
        file.logged_at, file.worn, self.logged[file.name] = math.inf, True, blocks
        for block in blocks:
            # An unsaved name may have kept these contents in memory after their earlier file was freed.
            if self.blocks.setdefault(block.stamp, block).file.freed_at < math.inf:
                self.blocks[block.stamp] = block

    def unlog(self, name: str) -> None:
        for block in self.logged.pop(name, ()):
            if not block.uses:
                self._forget(block)

    def add(self, name: str, value: Value, file: DataFile, blocks: Sequence[Block]) -> None:
        saved = self.saved[name] = SavedTensor(file, record_weight(name, value), value.version, tuple(blocks))
        file.count(saved.weight)
        for block in blocks:
            if not block.uses:
                block.file.count(block.weight)
                self.blocks[block.stamp] = block
            block.uses += 1
        for each in (file, *(block.file for block in blocks)):
            each.users.add(name)
            self.files[each.name] = each

    def remove(self, name: str) -> Sequence[Block]:
        """Drop a name, and return its blocks. `release` them only after other names have had a chance to reuse them."""
        if (saved := self.saved.pop(name, None)) is None:
            return ()
        saved.file.discount(saved.weight)
        saved.file.superseded.append(name)
        for file in (saved.file, *(block.file for block in saved.blocks)):
            file.users.discard(name)
        return saved.blocks

    def release(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.uses -= 1
            if not block.uses:
                block.file.discount(block.weight)
                self._forget(block)
        self.files = {name: file for name, file in self.files.items() if file.users}

    def worth_repacking(self, room: int) -> set[DataFile]:
        """Files that are mostly waste, and the smallest when there are many: as many as fit in `room` bytes."""
        files = sorted((file for file in self.files.values() if not file.alone), key=lambda file: file.load)
        sparse = [file for file in files if file.waste > file.useful]
        scraps = [file for file in files if file.load < ALONE_BYTES]
        chosen = sparse if sum(file.waste for file in sparse) > _TOLERATED_WASTE else []
        if len(scraps) > _MOST_SCRAPS:
            chosen += scraps[: -_MOST_SCRAPS // 4]
        return as_many_as_fit(dict.fromkeys(chosen), room)

    def wasteful(self) -> list[DataFile]:
        """The shared files that have any waste, starting with those that free the most for what they cost."""
        files = [file for file in self.files.values() if not file.alone and file.waste > 0]
        return sorted(files, key=lambda file: file.useful / file.waste)

    def _forget(self, block: Block) -> None:
        if self.blocks.get(block.stamp) is block:
            self.blocks.pop(block.stamp, None)


def as_many_as_fit(files: Iterable[DataFile], room: int) -> set[DataFile]:
    """The first of the files, whose useful contents can be written again in `room` bytes."""
    return {file for file in files if (room := room - file.useful) > 0}
