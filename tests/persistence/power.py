"""What a power cut may leave of a directory.

A file is durable as of its last sync, and a name as of the directory's. Since then, each sector, each length and each
name may have reached the disk in any state that it has been in, whatever became of the others.
"""

import itertools
import os
from contextlib import suppress
from typing import NamedTuple

_SECTOR = 512
_file_numbers = itertools.count(1)


class Pending(NamedTuple):
    """Each history starts with what is durable, and ends with what the kernel holds."""

    names: dict[str, tuple[int | None, ...]]  # the files that each has stood for
    files: dict[int, tuple[bytes, ...]]

    def after_power_cut(self, choose):
        """`choose` picks one item of a history."""
        names = {name: choose(history) for name, history in self.names.items()}
        names = {name: (file,) for name, file in names.items() if file is not None}
        return Pending(names, {file: (_mixture(self.files[file], choose),) for (file,) in names.values()})

    def contents(self):
        return {name: self.files[history[-1]][-1] for name, history in self.names.items() if history[-1] is not None}


def _mixture(history, choose):
    if len(history) == 1:
        return history[0]
    length = len(choose(history))
    sectors = (choose(history)[start : start + _SECTOR].ljust(_SECTOR, b"\0") for start in range(0, length, _SECTOR))
    return b"".join(sectors)[:length]


def lay_out(folder, contents):
    """Make these the folder's only files."""
    folder.mkdir(exist_ok=True)
    for name in set(os.listdir(folder)) - contents.keys():
        (folder / name).unlink()
    for name, content in contents.items():
        (folder / name).write_bytes(content)


class Disk:
    """It learns of writes by reading the files, so it sees those through mappings too."""

    def __init__(self, folder, pending):
        self._folder, self._names, self._files = folder, dict(pending.names), dict(pending.files)
        self._numbers, self._open = {}, []  # each file stays open, so that no other gets its inode
        self._failed = set()
        lay_out(folder, pending.contents())
        for name in pending.contents():
            self._track(name, pending.names[name][-1])

    def close(self):
        for file in self._open:
            file.close()

    def look(self):
        found = {}
        for name, (inode, content) in self._read().items():
            if inode not in self._numbers:
                self._track(name, number := next(_file_numbers))
                self._files[number] = (b"",)
            found[name] = number = self._numbers[inode]
            self._files[number] = _extended(self._files[number], content)
        for name in self._names | found:
            self._names[name] = _extended(self._names.get(name, (None,)), found.get(name))
        needed = set(itertools.chain.from_iterable(self._names.values()))
        self._files = {number: history for number, history in self._files.items() if number in needed}
        return Pending(dict(self._names), dict(self._files))

    def sync(self, name):
        """Of a file, or with "" of the directory, as it was at the last look."""
        if not name:
            self._names = {name: history[-1:] for name, history in self._names.items() if history[-1] is not None}
        elif (number := self._names.get(name, (None,))[-1]) and number not in self._failed:
            self._files[number] = self._files[number][-1:]

    def fail_sync(self, name):
        """Linux may then drop the file's dirty pages, and let later syncs succeed without them."""
        self.look()
        self._failed.add(self._names.get(name, (None,))[-1])

    def _read(self):
        """Each file's inode and content. It starts again if another thread renames or deletes one meanwhile."""
        while True:
            inodes = self._inodes()
            with suppress(FileNotFoundError):
                files = {}
                for name, inode in inodes.items():
                    with open(f"{self._folder}/{name}", "rb", 0) as file:
                        files[name] = inode, file.read()
                if inodes == self._inodes():
                    return files

    def _inodes(self):
        return {entry.name: entry.inode() for entry in os.scandir(self._folder)}

    def _track(self, name, number):
        self._open.append(open(self._folder / name, "rb", 0))  # noqa: SIM115
        self._numbers[os.fstat(self._open[-1].fileno()).st_ino] = number


def _extended(history, latest):
    return history if history[-1] == latest else (*history, latest)
