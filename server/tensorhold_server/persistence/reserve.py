"""Disk space that is held for freeing disk space.

Only a checkpoint reclaims the log and the files that small tensors share, and it must write before it can delete. A
delete must write to the log. So a file holds the room for both, and a write that would need more first enlarges it.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tensorhold._common.sizes import format_size
from tensorhold_server.persistence.directory import RESERVE, Directory, is_full
from tensorhold_server.persistence.dirty import DirtySet

RESERVE_BYTES = 16 << 20  # beyond what is owed: for a new log file, a manifest, and repacking one shared file


class DiskReserve:
    def __init__(self, directory: Directory, dirty: DirtySet) -> None:
        self.lock = threading.RLock()  # held to take space from the disk, and while the reserve is being spent
        self._directory, self._dirty = directory, dirty
        self._base = min(RESERVE_BYTES, directory.disk_bytes() // 4) or RESERVE_BYTES
        self._slack = self._base // 16  # by which it may be too small or too large, so that it is seldom resized
        self._size = 0
        self._covered = -1  # the most that may be owed with no need to enlarge it
        self._fit()

    @property
    def room_for_checkpoint(self) -> int:
        """The bytes that a checkpoint may write. It can spend the reserve, apart from the part that deletes need."""
        return self._directory.free_bytes() + self._size - self._dirty.delete_bytes

    @property
    def room_for_repacking(self) -> int:
        return self._directory.free_bytes() // 2 + min(self._size, self._base) * 3 // 4

    def advice(self) -> str:
        """What would help on a full disk."""
        lacking = self._base + self._dirty.owed - self._size - self._directory.free_bytes()
        return f"Free {f'over {format_size(lacking)}' if lacking > 0 else 'some space'} there, or delete tensors"

    def claim(self, nbytes: int) -> None:
        """Hold room for a write that adds `nbytes` to the next checkpoint, or raise OSError.

        They count in `DirtySet.claimed` until the write commits or gives them back.
        """
        dirty = self._dirty
        while True:
            with dirty.lock:
                if dirty.owed + nbytes <= self._covered:
                    dirty.claimed += nbytes
                    return
            with self.lock:
                self._enlarge(nbytes)

    def give_back(self, nbytes: int) -> None:
        with self._dirty.lock:
            self._dirty.claimed -= nbytes

    @contextmanager
    def taking_space(self) -> Iterator[None]:
        """For a write that makes a file longer. It gets only the space that the reserve does not need."""
        with self.lock:
            self._enlarge(0)
            yield

    def spend_if_full(self, work: Callable[[], None]) -> None:
        """Run a step of a checkpoint or a delete. If it finds the disk full, run it again in the reserve's space."""
        try:
            return work()
        except OSError as error:
            if not is_full(error):
                raise
        with self.lock:
            try:
                self._resize(0)
                work()
            finally:
                self._fit()  # at once, before another program takes the space

    def fit(self) -> None:
        """Return the space that is no longer owed to the disk, or take what is lacking if the disk has it."""
        if abs(self._base + self._dirty.owed - self._size) > self._slack:
            with self.lock:
                self._fit()

    def _fit(self) -> None:
        with suppress(OSError):  # then the next write that needs it is refused, with the cause
            try:
                self._resize(wanted := self._wanted())
            except OSError:
                self._resize(min(wanted, self._size + self._directory.free_bytes()))

    def _wanted(self) -> int:
        with self._dirty.lock:
            self._covered = min(self._covered, owed := self._dirty.owed + self._slack)  # since it may now shrink
        return self._base + owed - self._slack

    def _enlarge(self, nbytes: int) -> None:
        try:
            self._resize(max(self._size, self._wanted() + nbytes))
        except OSError as error:
            if not is_full(error) or nbytes < self._slack:
                raise
            raise OSError(
                errno.ENOSPC,
                f"{error.strerror} for the {format_size(nbytes)} that it would add to the next checkpoint, which "
                "writes each changed tensor whole",
            ) from error

    def _resize(self, nbytes: int) -> None:
        self._covered = min(self._covered, nbytes - self._base + self._slack)
        with open(self._directory.descriptor(RESERVE, os.O_WRONLY | os.O_CREAT), "wb", 0) as file:
            status = os.fstat(fd := file.fileno())
            size = status.st_size if status.st_blocks * 512 >= status.st_size else 0  # in a copy it may be a hole
            try:
                if nbytes > size:
                    os.posix_fallocate(fd, size, nbytes - size)
                size = nbytes
            finally:
                self._size, self._covered = size, size - self._base + self._slack
                os.ftruncate(fd, size)  # also after a failure, which may have kept all of the disk's free space
