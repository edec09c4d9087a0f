"""The file that each large buffer was read from or written to, so that deleting a tensor frees its space at once."""

import math
from collections.abc import Iterable, Mapping

from tensorhold_server.memory import Buffer
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block, DataFile
from tensorhold_server.persistence.saved_names import SavedNames


class Origins:
    """A restart rebuilds a buffer from its origin, and the logged writes to it since.

    So the file is needed while a saved name holds the buffer. If a logged operation has read the buffer to compute
    another, the file is needed until a checkpoint has saved that other one.
    """

    def __init__(self, names: SavedNames) -> None:
        self._saved = names.first
        self.blocks: dict[Buffer, Block] = {}
        self._read_at: dict[Buffer, int] = {}  # the version of the last operation to read each

    def note_reads(self, buffers: Iterable[Buffer], version: int) -> None:
        self._read_at.update((each, version) for each in buffers if each in self._saved and each.nbytes >= ALONE_BYTES)

    def release(self, buffers: Iterable[Buffer]) -> tuple[list[DataFile], int]:
        """Forget buffers that have lost their last saved name.

        Returns the files that are no longer needed, and the bytes of those that the next checkpoint will free.
        """
        freed, later = [], 0
        for buffer in buffers:
            if block := self.blocks.pop(buffer, None):
                if buffer in self._read_at:
                    later += block.nbytes
                else:
                    freed.append(block.file)
        return freed, later

    def checkpointed(self, version: int, written: Mapping[Buffer, Block]) -> int:
        """Note the files that a checkpoint has written.

        Returns the bytes of those whose tensors were deleted meanwhile.
        """
        self._read_at = {buffer: read for buffer, read in self._read_at.items() if read > version}
        # One that a later commit has logged afresh is rebuilt from that commit's file.
        later = {buffer: block for buffer, block in self.blocks.items() if block.file.logged_at > version}
        known = self.blocks | dict(written) | later
        self.blocks = {buffer: block for buffer, block in known.items() if buffer in self._saved}
        return sum(
            block.nbytes
            for buffer, block in written.items()
            if self.blocks.get(buffer) is not block and block.file.freed_at == math.inf
        )
