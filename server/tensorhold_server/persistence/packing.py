"""Which new file each array and record goes to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorhold._common.tensor.spec import Spec
from tensorhold_server.persistence.file_index import ALONE_BYTES, LEAST_LOAD, PACK_BYTES, Block, DataFile


class NewArray(NamedTuple):
    block: Block
    spec: Spec
    pieces: Iterable[memoryview]
    live: bool


@dataclass(eq=False, slots=True)
class NewFile:
    file: DataFile
    arrays: list[NewArray] = field(default_factory=list)
    records: list[tuple[str, str]] = field(default_factory=list)  # each tensor's name, and its record as JSON
    header: bytes = b""  # from when the file is created until it is written


class Packer:
    """A large array has a file to itself, which can then be deleted with it. The rest share files."""

    def __init__(self) -> None:
        self.files: list[NewFile] = []
        self._pack: NewFile | None = None
        self._load = 0

    def add_array(self, key: str, spec: Spec, stamp: int, pieces: Iterable[memoryview], live: bool) -> Block:
        if spec.nbytes >= ALONE_BYTES:
            self.files.append(new := NewFile(DataFile(alone=True)))
        else:
            new = self._pack_for(spec.nbytes)
        new.arrays.append(NewArray(Block(new.file, key, spec.nbytes, stamp), spec, pieces, live))
        return new.arrays[-1].block

    def add_record(self, name: str, record: str, weight: int) -> DataFile:
        (new := self._pack_for(weight)).records.append((name, record))
        return new.file

    def take_finished(self) -> list[NewFile]:
        """Remove the files to which nothing more will be added."""
        finished = [new for new in self.files if new is not self._pack]
        self.files = [self._pack] if self._pack else []
        return finished

    def _pack_for(self, nbytes: int) -> NewFile:
        if self._pack is None or self._load >= PACK_BYTES:
            self._pack, self._load = NewFile(DataFile()), 0
            self.files.append(self._pack)
        self._load += max(nbytes, LEAST_LOAD)
        return self._pack
