"""From the values that changed to the files to write."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorhold._shared.spec import Spec
from tensorhold_server.memory import Buffer, Memory, Pins
from tensorhold_server.persistence.contents import digest
from tensorhold_server.persistence.ledger import ALONE_BYTES, PACK_BYTES, Block, DataFile, Ledger
from tensorhold_server.persistence.manifest import new_file_name
from tensorhold_server.persistence.records import PARTS
from tensorhold_server.value import Value


class Pending(NamedTuple):
    block: Block
    buffer: Buffer
    spec: Spec
    live: bool


@dataclass(slots=True)
class Draft:
    file: DataFile
    pins: Pins
    arrays: list[Pending] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)  # those whose records it holds


class Drafts:
    """One save's new files. Each pins the buffers that it needs, and no others."""

    def __init__(self, ledger: Ledger, memory: Memory, leaving: Container[DataFile]) -> None:
        self.all: list[Draft] = []
        self.dropped: list[Block] = []
        self._ledger, self._memory, self._leaving = ledger, memory, leaving
        self._pack: Draft | None = None

    def close(self) -> None:
        for draft in self.all:
            draft.pins.__exit__()

    def take(self, name: str, value: Value | None) -> None:
        """Bring the ledger up to a name's pinned value."""
        ledger = self._ledger
        old = ledger.entries.get(name)
        found = tuple(self._saved(buffer, value.live) for buffer in value.buffers) if value else ()
        if old is None and value is None:
            return
        if old and value and (old.version, old.blocks) == (value.version, found) and old.file not in self._leaving:
            return
        ledger.unpublished = True
        self.dropped += ledger.remove(name)
        if value is not None:
            self._add(name, value, found)

    def _add(self, name: str, value: Value, found: Sequence[Block | None]) -> None:
        home: Draft | None = None  # a record goes beside its data where it can
        blocks: list[Block] = []
        for part, buffer, block in zip(PARTS, value.buffers, found, strict=False):
            if blocks and buffer is value.data:
                block = blocks[0]
            elif block is None:
                draft = self._new_draft() if buffer.nbytes >= ALONE_BYTES else self._open_pack()
                block = self._ledger.add_block(draft.file, f"{part}:{name}", buffer.nbytes, buffer.stamp)
                draft.pins.add((buffer,))
                draft.arrays.append(Pending(block, buffer, value.spec, value.live))
                home = home or draft
            blocks.append(block)
        home = home or self._open_pack()
        home.values[name] = value
        self._ledger.add(name, value, home.file, blocks)

    def _saved(self, buffer: Buffer, live: bool) -> Block | None:
        block = self._ledger.blocks.get(buffer.stamp)
        if block is None or block.file in self._leaving or (live and block.digest != digest(buffer)):
            return None
        return block

    def _open_pack(self) -> Draft:
        if self._pack is None or self._pack.file.load >= PACK_BYTES:
            self._pack = self._new_draft()
        return self._pack

    def _new_draft(self) -> Draft:
        file = DataFile(new_file_name())
        self._ledger.files[file.name] = file
        self.all.append(Draft(file, Pins(self._memory)))
        return self.all[-1]
