"""The locked directory, and the order of writes that keeps it whole through any crash."""

import errno
import fcntl
import os
import sys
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
RESERVE = "tensorhold-reserve"
_NEXT_MANIFEST = "tensorhold-manifest.tmp"
_TOKENS = ("token", "tokens.json", "tokens.tmp")
_EXPECTED = {MANIFEST, _NEXT_MANIFEST, HIGH_WATER_MARK, UNSAVED_NAMES, RESERVE, *_TOKENS, "lost+found"}
_BUFFER_BYTES = 256 << 10


class Directory:
    """Files are reached through its descriptor, so they are always in the directory that was locked."""

    def __init__(self, path: Path, *, reading: bool = False) -> None:
        """Make it if it is missing. Or with `reading`, only keep servers out, and let other readers in."""
        self.path = path
        self.manifest: Manifest | None = None  # the last that is surely on disk
        self._needed: set[str] = set()  # by any manifest that a crash might leave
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

    def create(self, name: str, contents: bytes) -> None:
        """Write a file, and sync it and the directory."""
        self.remove(name)  # If a sync of it has failed, later ones cannot be trusted.
        with open(self.descriptor(name, os.O_WRONLY | os.O_CREAT), "wb", 0) as file:
            try:
                write_all(file.fileno(), contents, 0)
            except OSError:
                self.remove(name)  # or what did fit would keep the last of a full disk's space
                raise
            os.fsync(file.fileno())
        self.sync()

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
        """A file system that states no size, such as ramfs, counts as endless."""
        disk = os.statvfs(self._fd)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize

    def disk_bytes(self) -> int:
        disk = os.statvfs(self._fd)
        return disk.f_blocks * disk.f_frsize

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
        self.create(_NEXT_MANIFEST, encode(manifest))  # which also syncs the names of the files that it lists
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


def write_all(fd: int, data: Bytes, offset: int) -> None:
    while (count := os.pwrite(fd, data, offset)) < len(data):
        data, offset = memoryview(data)[count:], offset + count


def no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def unless_full() -> Iterator[None]:
    """For a step that is left out if the disk has no room for it."""
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise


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
