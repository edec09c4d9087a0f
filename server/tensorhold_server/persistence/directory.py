"""The locked directory, and the order of writes that keeps it whole through any crash."""

import errno
import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, FileIO
from pathlib import Path

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.protocol.wire import Bytes
from tensorhold_server.persistence.log_format import LOG_FILE
from tensorhold_server.persistence.manifest import DATA_FILE, MANIFEST, DamageError, Manifest, decode, encode

HIGH_WATER_MARK = "tensorhold-version"
UNSAVED_NAMES = "tensorhold-unsaved"
RESERVE_BYTES = 8 << 20
_RESERVE = "tensorhold-reserve"
_NEXT_MANIFEST = "tensorhold-manifest.tmp"
_TOKENS = ("token", "tokens.json", "tokens.tmp")
_EXPECTED = {MANIFEST, _NEXT_MANIFEST, HIGH_WATER_MARK, UNSAVED_NAMES, _RESERVE, *_TOKENS, "lost+found"}
_BUFFER_BYTES = 256 << 10


class Directory:
    """Files are reached through its descriptor, so they are always in the directory that was locked."""

    def __init__(self, path: Path, *, reading: bool = False) -> None:
        """Make it if it is missing. Or with `reading`, only keep servers out, and let other readers in."""
        self.path = path
        self.manifest: Manifest | None = None  # the last that is surely on disk
        self.delete_bytes: Callable[[], int] = lambda: 0  # the log that deleting every saved name would take
        self._needed: set[str] = set()  # by any manifest that a crash might leave
        self._reserve_lock = threading.Lock()
        self._reserved: int | None = None  # the size of the reserve, once it has been filled
        self._spenders = 0
        if not reading:
            _make(path.absolute(), 0o700)
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_SH if reading else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise FailedPreconditionError(
                "a server is using it. Stop that one, or take the tensors from it with `tensorhold cp`"
                if reading
                else "another server is using it. Stop that one, or give another --data-dir or --no-persist"
            ) from None

    def close(self) -> None:
        os.close(self._fd)

    def descriptor(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._fd)

    def open(self, name: str) -> BufferedReader:
        return BufferedReader(FileIO(name, "r", opener=self.descriptor), _BUFFER_BYTES)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._fd)

    def size(self, name: str) -> int | None:
        try:
            return os.stat(name, dir_fd=self._fd).st_size
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        return os.listdir(self._fd)

    def free_bytes(self) -> int:
        disk = os.statvfs(self._fd)
        return disk.f_bavail * disk.f_frsize

    def room_for_checkpoint(self) -> int:
        """The bytes that a checkpoint may write. It can spend the reserve, apart from the part that deletes need."""
        return self.free_bytes() + (self.size(_RESERVE) or 0) - self._for_deletes()

    def check_free(self, nbytes: int) -> None:
        if nbytes and nbytes > self.free_bytes():
            raise no_space()

    def read_manifest(self) -> Manifest:
        if self.size(MANIFEST) is None:
            if any(DATA_FILE.fullmatch(name) or LOG_FILE.fullmatch(name) for name in self.names()):
                raise DamageError(MANIFEST, "is missing, though there are data files")
            return Manifest(0, [])
        with self.open(MANIFEST) as file:
            self.manifest = decode(file.read())
        self._needed = {file.name for file in self.manifest.files}
        return self.manifest

    def take_over(self) -> None:
        """Make a restored directory private. A new one gets a manifest before any other file."""
        all_ours = all(
            name in _EXPECTED or DATA_FILE.fullmatch(name) or LOG_FILE.fullmatch(name) for name in self.names()
        )
        if all_ours and os.fstat(self._fd).st_uid == os.geteuid():
            os.fchmod(self._fd, 0o700)
        self.sync()  # a killed server may have left its last rename in memory only
        if self.manifest is None:
            self.publish(Manifest(0, []))

    def publish(self, manifest: Manifest) -> None:
        """Switch to a checkpoint whose files have been synced."""
        listed = {file.name for file in manifest.files}
        fd = self.descriptor(_NEXT_MANIFEST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        try:
            write_all(fd, encode(manifest), 0)
            os.fsync(fd)
        finally:
            os.close(fd)
        self.sync()  # the data files' names, before a manifest that needs them
        self._needed |= listed
        os.replace(_NEXT_MANIFEST, MANIFEST, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        self.sync()
        self.manifest, self._needed = manifest, listed

    def sync(self) -> None:
        os.fsync(self._fd)

    def sync_file(self, name: str) -> None:
        with self.open(name) as file:
            os.fdatasync(file.fileno())

    def tidy(self, logs: range, is_logged: Callable[[str], bool]) -> None:
        """Delete those of our own files that neither a manifest nor the log needs."""
        for name in self.names():
            if log := LOG_FILE.fullmatch(name):
                needed = int(log[1], 16) in logs
            elif DATA_FILE.fullmatch(name):
                needed = name in self._needed or is_logged(name)
            else:
                needed = name != _NEXT_MANIFEST
            if not needed:
                self.remove(name)

    def erase(self) -> None:
        """Delete the checkpoint and the log."""
        self.remove(MANIFEST)
        self._needed = set()
        self.tidy(range(0), lambda name: False)

    @contextmanager
    def taking_space(self, nbytes: int, *, urgent: bool = False) -> Iterator[None]:
        """Work that adds about `nbytes` to files. Only if it is urgent may it use the reserve: freeing takes space."""
        with self._reserve_lock:
            if urgent:
                self.remove(_RESERVE)
                self._reserved = None
            elif self._spenders:
                self.check_free(nbytes + self._reserve_bytes())
            elif self._reserved != (wanted := self._reserve_bytes()):
                self._resize_reserve(wanted)
            self._spenders += urgent
        try:
            yield
        finally:
            if urgent:
                with self._reserve_lock, suppress(OSError):
                    self._spenders -= 1
                    if not self._spenders:  # Take back what is left of it, before another program does.
                        self._resize_reserve(min(self._reserve_bytes(), self.free_bytes()))

    def _for_deletes(self) -> int:
        """It moves in steps, so that the reserve is seldom resized. The reserve's fixed part covers the remainder."""
        step = RESERVE_BYTES // 8
        return self.delete_bytes() // step * step

    def _reserve_bytes(self) -> int:
        disk = os.statvfs(self._fd)
        return (min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 4) or RESERVE_BYTES) + self._for_deletes()

    def _resize_reserve(self, nbytes: int) -> None:
        fd = self.descriptor(_RESERVE, os.O_WRONLY | os.O_CREAT)
        try:
            os.posix_fallocate(fd, 0, nbytes)
            if os.fstat(fd).st_size > nbytes:
                os.ftruncate(fd, nbytes)
        finally:
            os.close(fd)
        self._reserved = nbytes


def write_all(fd: int, data: Bytes, offset: int) -> None:
    while (count := os.pwrite(fd, data, offset)) < len(data):
        data, offset = memoryview(data)[count:], offset + count


def no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def _make(path: Path, mode: int) -> None:
    """As `mkdir -p`, durably."""
    if not path.exists():
        _make(path.parent, 0o777)
        path.mkdir(mode, exist_ok=True)
        sync_parent(path)


def sync_parent(path: Path) -> None:
    """Make a new name durable."""
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)
