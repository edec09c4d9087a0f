"""From a store snapshot to the files that its checkpoint must write."""

import math
from collections.abc import Set

from tensorhold_server.memory import Buffer
from tensorhold_server.persistence import checksums
from tensorhold_server.persistence.buffer_snapshots import BufferSnapshot
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.file_index import Block, DataFile, FileIndex
from tensorhold_server.persistence.pacing import paced
from tensorhold_server.persistence.packing import Packer
from tensorhold_server.persistence.records import PARTS, record_json, record_weight
from tensorhold_server.persistence.store_snapshot import Kept, StoreSnapshot


class CheckpointPlan:
    """Brings the index up to a store snapshot, and lists the files that this needs."""

    def __init__(self, directory: Directory, index: FileIndex, state: StoreSnapshot, leaving: Set[DataFile]) -> None:
        self.packer = Packer()
        self.snapshots: dict[BufferSnapshot, Block] = {}  # that are to be written
        self.origins: dict[Buffer, Block] = {}
        self._directory, self._index, self._version = directory, index, state.version
        self._usable = dict.fromkeys(leaving, False)
        dropped: list[Block] = []
        try:
            for name, kept in paced(state.kept.items()):
                found = tuple(self._find(each, kept.value.live) for each in kept.contents) if kept else ()
                old = index.saved.get(name)
                if (
                    old
                    and kept
                    and (old.version, old.blocks) == (kept.value.version, found)
                    and old.file not in leaving
                ):
                    continue
                index.unpublished |= bool(old or kept)
                dropped += index.remove(name)
                if kept:
                    self._add(name, kept, found)
        finally:
            index.release(paced(dropped))

    def _find(self, held: BufferSnapshot | Block, live: bool) -> Block | None:
        """Where those bytes are on disk already, if anywhere."""
        if isinstance(held, Block):
            return held
        block = self._index.blocks.get(held.stamp)
        if block is None or held in self.snapshots:
            return self.snapshots.get(held)
        if (file := block.file) not in self._usable:
            # Do not reuse a file that was logged after this version: its commit deletes it if it is refused.
            # A file that was freed since may be gone already. The log says so, and a restart does without it.
            self._usable[file] = file.logged_at <= self._version < file.freed_at and not is_lost(self._directory, file)
        return block if self._usable[file] and not (live and is_altered(self._index, held.buffer)) else None

    def _add(self, name: str, kept: Kept, found: tuple[Block | None, ...]) -> None:
        value, blocks = kept.value, []
        for part, buffer, each, block in zip(PARTS, value.buffers, kept.contents, found, strict=False):
            if block is None:
                assert isinstance(each, BufferSnapshot)
                if each not in self.snapshots:
                    key = f"{part}:{name}"
                    self.snapshots[each] = self.packer.add_array(key, value.spec, each.stamp, each.pieces(), value.live)
                block = self.snapshots[each]
            if block.file.alone:
                self.origins[buffer] = block
            blocks.append(block)
        record = record_json(value, [f"[{block.place.json_items()}]" for block in blocks])
        self._index.add(name, value, self.packer.add_record(name, record, record_weight(name, value)), blocks)


def is_lost(directory: Directory, file: DataFile) -> bool:
    """Whether it is not on disk at its full size, and should be."""
    return file.size is None or (directory.size(file.name) != file.size and file.freed_at == math.inf)


def is_altered(index: FileIndex, buffer: Buffer) -> bool:
    """Whether a live buffer differs from what a file holds of it."""
    block = index.blocks.get(buffer.stamp)
    return block is None or block.digest != checksums.of_buffer(buffer)
