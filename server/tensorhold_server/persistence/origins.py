"""The file that each large buffer was read from or written to, so that deleting a tensor frees its space at once."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from tensorhold_server.memory import Buffer
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile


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

    def release(self, lost: Collection[Buffer], gained: Iterable[Buffer]) -> tuple[list[DataFile], int]:
        """Call it just before a commit changes these buffers' names.

        Returns the files that are no longer needed, and the bytes of those that the next checkpoint will free.
        """
        freed, later = [], 0
        if not self.blocks.keys().isdisjoint(lost):
            losing = Counter(filter(self.blocks.__contains__, lost))
            losing.subtract(gained)
            for buffer, count in losing.items():
                if count == buffer.names and (block := self.blocks.pop(buffer, None)):
                    if buffer in self._read_at:
                        later += block.nbytes
                    else:
                        freed.append(block.file)
        return freed, later

    def checkpointed(self, version: int, saved: Mapping[Buffer, Block]) -> int:
        """Returns the bytes of those that lost their names while they were being saved."""
        self._read_at = {buffer: read for buffer, read in self._read_at.items() if read > version}
        # One that a later commit has logged afresh is rebuilt from that commit's file.
        later = {buffer: block for buffer, block in self.blocks.items() if block.file.logged_at > version}
        self.blocks = {buffer: block for buffer, block in (self.blocks | dict(saved) | later).items() if buffer.names}
        return sum(
            block.nbytes for buffer, block in saved.items() if not buffer.names and block.file.freed_at == math.inf
        )
