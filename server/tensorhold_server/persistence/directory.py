"""The locked directory, and the order of writes that keeps it whole through any crash."""

import fcntl
import os
from contextlib import suppress
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path

from tensorhold._shared.errors import FailedPreconditionError
from tensorhold_server.persistence.manifest import DATA_FILE, MANIFEST, DamageError, Manifest, decode, encode

CEILING = "tensorhold-version"
_NEXT_MANIFEST = "tensorhold-manifest.tmp"
_EXPECTED = {MANIFEST, _NEXT_MANIFEST, CEILING, "token", "lost+found"}
_BUFFER_BYTES = 256 << 10


class Directory:
    """Files are reached through its descriptor, so they are always in the directory that was locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._needed: set[str] = set()  # by any manifest that a crash might leave
        _make(path.absolute(), 0o700)
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise FailedPreconditionError(
                "another server is using it. Stop that one, or give another --data-dir or --no-persist"
            ) from None

    def close(self) -> None:
        os.close(self._fd)

    def descriptor(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._fd)

    def open(self, name: str) -> BufferedReader:
        return BufferedReader(FileIO(name, "r", opener=self.descriptor), _BUFFER_BYTES)

    def create(self, name: str) -> BufferedWriter:
        return BufferedWriter(FileIO(name, "x", opener=self.descriptor), _BUFFER_BYTES)

    def sizes(self) -> dict[str, int]:
        """Of the manifest and the data files."""
        names = [name for name in os.listdir(self._fd) if name == MANIFEST or DATA_FILE.fullmatch(name)]
        return {name: os.stat(name, dir_fd=self._fd).st_size for name in names}

    def free_bytes(self) -> int:
        disk = os.statvfs(self._fd)
        return disk.f_bavail * disk.f_frsize

    def read_manifest(self) -> Manifest:
        if not (found := self.sizes()):
            return Manifest(0, [])
        if MANIFEST not in found:
            raise DamageError(MANIFEST, "is missing, though there are data files")
        with self.open(MANIFEST) as file:
            manifest = decode(file.read())
        self._needed = {file.name for file in manifest.files}
        return manifest

    def take_over(self, version: int) -> None:
        """Make a restored directory private and tidy. A new one gets a manifest before any data file."""
        names = os.listdir(self._fd)
        all_ours = all(name in _EXPECTED or DATA_FILE.fullmatch(name) for name in names)
        if all_ours and os.fstat(self._fd).st_uid == os.geteuid():
            os.fchmod(self._fd, 0o700)
        self.sync()  # a killed server may have left its last rename in memory only
        self.sweep()
        if MANIFEST not in names:
            self.publish(Manifest(version, []))

    def publish(self, manifest: Manifest) -> None:
        """Switch to a moment whose data files have been synced."""
        listed = {file.name for file in manifest.files}
        with self.create(_NEXT_MANIFEST) as file:
            file.write(encode(manifest))
            file.flush()
            os.fsync(file.fileno())
        self.sync()  # the data files' names, before a manifest that needs them
        self._needed |= listed
        os.replace(_NEXT_MANIFEST, MANIFEST, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        self.sync()
        self._needed = listed

    def sync(self) -> None:
        os.fsync(self._fd)

    def sweep(self) -> None:
        """Delete those of our own files that no manifest needs."""
        for name in os.listdir(self._fd):
            if name == _NEXT_MANIFEST or (DATA_FILE.fullmatch(name) and name not in self._needed):
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=self._fd)


def _make(path: Path, mode: int) -> None:
    """As `mkdir -p`, durably."""
    if not path.exists():
        _make(path.parent, 0o777)
        path.mkdir(mode, exist_ok=True)
        parent = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)
