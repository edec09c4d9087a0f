"""Disk space that is held for freeing disk space.

Only a checkpoint reclaims the log and the files that small tensors share, and it must write before it can delete. A
delete must write to the log. So a file holds the room for both, and a write that would need more first enlarges it.

A file system with no fallocate gives space only to a file that writes it, which would make a row update cost as much
as its table. There the file keeps its base size, and the rest of the room is free space that other writes must leave.
"""

import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from io import FileIO

from tensorhold._common.sizes import format_size
from tensorhold._common.system import libc
from tensorhold_server.persistence.directory import RESERVE, Directory, is_full, no_space, unless_full
from tensorhold_server.persistence.dirty import DirtySet

RESERVE_BYTES = 16 << 20  # beyond what is owed: for a new log file, a manifest, and repacking one shared file


class DiskReserve:
    def __init__(self, directory: Directory, dirty: DirtySet) -> None:
        self.lock = threading.RLock()  # held to take space from the disk, and while the reserve is being spent
        self._directory, self._dirty = directory, dirty
        self._base = min(RESERVE_BYTES, directory.disk_bytes() // 4) or RESERVE_BYTES
        self._slack = self._base // 16  # by which it may be too small or too large, so that it is seldom resized
        self._size = 0  # of the file
        self._covered = -1  # the most that may be owed with no need to look at the disk
        self._has_fallocate = self._try_fallocate()
        self._fit()

    @property
    def room_for_checkpoint(self) -> int:
        """The bytes that a checkpoint may write. It can spend the reserve, apart from the part that deletes need."""
        return self._directory.free_bytes() + self._size - self._dirty.delete_bytes

    @property
    def room_for_repacking(self) -> int:
        return self._directory.free_bytes() // 2 + min(self._size, self._base) * 3 // 4

    @property
    def is_nearly_full(self) -> bool:
        return self._directory.free_bytes() - self._lacking < self._base

    @property
    def _lacking(self) -> int:
        """The room that the file does not hold."""
        return max(self._base + self._dirty.owed - self._size, 0)

    def advice(self) -> str:
        """What would help on a full disk."""
        lacking = self._lacking - self._directory.free_bytes()
        return f"Free {f'over {format_size(lacking)}' if lacking > 0 else 'some space'} there, or delete tensors"

    def claim(self, nbytes: int) -> None:
        """Hold room for a write that adds `nbytes` to the next checkpoint, or raise OSError.

        They count in `DirtySet.claimed` until the write commits or gives them back.
        """
        try:
            self._claim(nbytes)
        except OSError as error:
            if not is_full(error) or nbytes < self._slack:
                raise
            raise OSError(
                errno.ENOSPC,
                f"{error.strerror} for the {format_size(nbytes)} that it would add to the next checkpoint, which "
                "writes each changed tensor whole",
            ) from error

    def give_back(self, nbytes: int) -> None:
        with self._dirty.lock:
            self._dirty.claimed -= nbytes
        self.fit()

    def take(self, nbytes: int, allocate: Callable[[], None]) -> None:
        """Let a write `allocate` up to `nbytes` of the disk. It gets only the space that the reserve does not need."""
        if self._has_fallocate:
            with self.lock:
                if self._dirty.owed > self._covered:
                    self._cover(0)
                return allocate()
        # Here allocating writes to every block, which is too slow to do under the lock. A claim keeps others off.
        self._claim(nbytes)
        try:
            allocate()
        finally:
            with self.lock:
                self._covered = -1  # It counted on free space that has now been used.
                self.give_back(nbytes)

    def take_for_checkpoint(self, nbytes: int, allocate: Callable[[], None]) -> None:
        """Let the checkpoint under way `allocate` a file of `nbytes`, which are then no longer owed."""
        self.spend_if_full(allocate)
        self._dirty.saving = max(self._dirty.saving - nbytes, 0)
        self.fit()

    def spend_if_full(self, work: Callable[[], None]) -> None:
        """Run a step of a checkpoint or a delete. If it finds the disk full, run it again in the reserve's space."""
        with unless_full():
            return work()
        with self.lock:
            try:
                self._resize(0)
                work()
            finally:
                self._fit()  # at once, before another program takes the space

    def fit(self) -> None:
        """Return the space that is no longer owed to the disk, or take what is lacking if the disk has it."""
        if not 0 <= self._covered - self._dirty.owed <= 2 * self._slack:
            with self.lock:
                self._fit()

    def leave_free(self, nbytes: int) -> None:
        """Shrink if the disk has less than `nbytes` free. A later write takes back what is left of them."""
        with self.lock, suppress(OSError):
            if (lacking := nbytes - self._directory.free_bytes()) > 0:
                self._resize(max(self._size - lacking, 0))

    def _fit(self) -> None:
        with suppress(OSError):  # then the next write that needs it is refused, with the cause
            try:
                self._cover(0)
            except OSError:
                self._resize(self._size + min(self._lacking, self._directory.free_bytes()))

    def _claim(self, nbytes: int) -> None:
        dirty = self._dirty
        while True:
            with dirty.lock:
                if dirty.owed + nbytes <= self._covered:
                    dirty.claimed += nbytes
                    return
            with self.lock:
                self._cover(nbytes)

    def _cover(self, more: int) -> None:
        """Grow or shrink to hold what is owed, and `more` bytes."""
        with self._dirty.lock:  # No write may claim room between this count and the shrinking that gives it up.
            owed = self._dirty.owed + more
            self._covered = min(self._covered, owed + self._slack)
        self._resize(self._base + owed)

    def _resize(self, nbytes: int) -> None:
        self._covered = min(self._covered, nbytes - self._base + self._slack)
        held = nbytes if self._has_fallocate else min(nbytes, self._base)
        try:
            if held != self._size:
                self._resize_file(held)
            if held < nbytes and self._directory.free_bytes() < nbytes - held:
                raise no_space()
        except OSError:
            nbytes = self._size
            raise
        finally:
            self._covered = nbytes - self._base + self._slack

    def _resize_file(self, nbytes: int) -> None:
        with self._open() as file:
            status = os.fstat(fd := file.fileno())
            size = status.st_size if status.st_blocks * 512 >= status.st_size else 0  # in a copy it may be a hole
            try:
                if nbytes > size:
                    os.posix_fallocate(fd, size, nbytes - size)
                size = nbytes
            finally:
                self._size = size
                os.ftruncate(fd, size)  # also after a failure, which may have kept all of the disk's free space

    def _try_fallocate(self) -> bool:
        """Whether the file system has the call, even if it has no space to give."""
        try:
            with self._open() as file:
                libc.fallocate(file.fileno(), 0, 1)
        except OSError as error:
            return error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS)
        return True

    def _open(self) -> FileIO:
        return FileIO(self._directory.descriptor(RESERVE, os.O_WRONLY | os.O_CREAT), "w")
