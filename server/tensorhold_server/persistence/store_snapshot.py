"""The store as it was at one version, kept for a checkpoint while commits go on."""

from collections.abc import Collection
from typing import NamedTuple

from tensorhold_server.memory import Buffer
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.buffer_snapshots import BufferSnapshot, BufferSnapshots
from tensorhold_server.persistence.file_index import Block
from tensorhold_server.persistence.origins import Origins
from tensorhold_server.store.deletions import SavedDeletions
from tensorhold_server.store.value import Value


class Kept(NamedTuple):
    value: Value
    contents: tuple[BufferSnapshot | Block, ...]  # of each buffer; a live file holds its own


class StoreSnapshot:
    """Taking one costs nothing, however many names it has. Each name's value is kept when the checkpoint reaches it, or
    just before a write changes it, whichever comes first.

    A name that was being written in place at that moment is *late*, and is kept as that write leaves it. No commit
    in between may refer to the name in the log, and a restart skips the write by its version.
    """

    def __init__(
        self,
        version: int,
        deletions: SavedDeletions,
        names: Collection[str],
        late: set[str],
        origins: Origins,
        snapshots: BufferSnapshots,
    ) -> None:
        self.version, self.deletions, self.names, self.late = version, deletions, names, late
        self.kept: dict[str, Kept | None] = {}
        self._taken: dict[int, BufferSnapshot] = {}  # by stamp
        self._origins, self._snapshots = origins, snapshots

    def keep(self, name: str, value: Value | None) -> None:
        """Keep `value`, which the name holds now, unless the name has been kept already."""
        if name in self.names and name not in self.kept and name not in self.late:
            self.kept[name] = None
            if value and value.attributes.persists:
                self.kept[name] = Kept(value, tuple(map(self._contents, value.buffers)))

    def close(self, but: Collection[BufferSnapshot] = ()) -> None:
        for snapshot in self._taken.values():
            if snapshot not in but:
                snapshot.close()

    def _contents(self, buffer: Buffer) -> BufferSnapshot | Block:
        if live_files.is_mapped(buffer):
            return self._origins.blocks[buffer]
        if buffer.stamp not in self._taken:
            self._taken[buffer.stamp] = self._snapshots.take(buffer)
        return self._taken[buffer.stamp]
