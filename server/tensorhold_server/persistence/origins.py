"""The file that each large buffer was read from or written to, so that deleting a tensor frees its space at once."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from tensorhold_server.memory import Buffer
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile
from tensorhold_server.store.registry import Changes


class Origins:
    """A restart rebuilds a buffer from its origin, and the logged writes to it since.

    So the file is needed while a name holds the buffer. If a logged operation has read the buffer to compute another,
    the file is needed until a checkpoint has saved that other one.
    """

    def __init__(self) -> None:
        self.blocks: dict[Buffer, Block] = {}
        self._read_at: dict[Buffer, int] = {}  # the version of the last operation to read each

    def note_reads(self, buffers: Iterable[Buffer], version: int) -> None:
        self._read_at.update((buffer, version) for buffer in buffers if buffer.names and buffer.nbytes >= ALONE_BYTES)

    def release(self, lost: Iterable[Buffer], changes: Changes) -> tuple[list[DataFile], int]:
        """Call it just before a commit makes these changes, which take a name from each of the `lost` buffers.

        Returns the files that are no longer needed, and the bytes of those that the next checkpoint will free.
        """
        freed, later = [], 0
        if self.blocks and (losing := [buffer for buffer in lost if buffer in self.blocks]):
            counts = Counter(losing)
            counts.subtract(buffer for value in changes.values() if value for buffer in value.buffers)
            for buffer, count in counts.items():
                if count == buffer.names and (block := self.blocks.pop(buffer, None)):
                    if buffer in self._read_at:
                        later += block.nbytes
                    else:
                        freed.append(block.file)
        return freed, later

    def checkpointed(self, version: int, saved: Mapping[Buffer, Block]) -> int:
        """Note the files that a checkpoint has written.

        Returns the bytes of those whose tensors were deleted meanwhile.
        """
        self._read_at = {buffer: read for buffer, read in self._read_at.items() if read > version}
        # One that a later commit has logged afresh is rebuilt from that commit's file.
        later = {buffer: block for buffer, block in self.blocks.items() if block.file.logged_at > version}
        self.blocks = {buffer: block for buffer, block in (self.blocks | dict(saved) | later).items() if buffer.names}
        return sum(
            block.nbytes for buffer, block in saved.items() if not buffer.names and block.file.freed_at == math.inf
        )
