"""A number on disk that stays above every version given out, so that none repeats if the clock is set back."""

import os
import threading
from collections.abc import Mapping

from tensorhold_server.persistence.directory import HIGH_WATER_MARK, Directory, unless_full
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.store.registry import Changes, Registry
from tensorhold_server.store.value import Value

# Versions count microseconds, so a restart takes about this long, and they do not run ahead of the clock.
_HEADROOM = 500_000
_DIGITS = 18


def read_high_water_mark(directory: Directory) -> int:
    """0 if there is none, as in a backup that left it out. It holds no tensor, so that is no reason to refuse."""
    try:
        with directory.open(HIGH_WATER_MARK) as file:
            return int(file.read(_DIGITS))
    except (FileNotFoundError, ValueError):
        return 0


class HighWaterMark:
    """Keeps the number ahead of the store's version. Its file is overwritten in place, which needs no free space."""

    def __init__(self, directory: Directory, registry: Registry) -> None:
        self._registry = registry
        self._lock = threading.Lock()
        self._due = 0  # the version at which to raise it, so that until it has been written every commit tries
        self._file = open(directory.descriptor(HIGH_WATER_MARK, os.O_WRONLY | os.O_CREAT), "wb", 0)  # noqa: SIM115
        self._raise()
        directory.sync()
        self._alarm = Alarm("version high-water mark", self._raise)
        registry.observers.append(self._committed)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _committed(self, version: int, changes: Changes, replaced: Mapping[str, Value]) -> None:
        if version >= self._due:
            self._alarm.by(0)

    def _raise(self) -> None:
        with self._lock, unless_full():  # A new file needs a block, and the lack of one must not refuse the start.
            version = self._registry.version
            if not self._file.closed:
                os.pwrite(self._file.fileno(), b"%0*d\n" % (_DIGITS, version + _HEADROOM), 0)
                os.fdatasync(self._file.fileno())
            self._due = version + _HEADROOM // 4
