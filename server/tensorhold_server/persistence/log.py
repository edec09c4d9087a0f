"""Appending to the commit log. Whoever waits first syncs for everyone who has appended."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tensorhold._common.errors import UnavailableError, quote
from tensorhold_server.persistence.directory import Directory, write_all
from tensorhold_server.persistence.log_format import FRAME, LogRecord, encode_frame, log_name
from tensorhold_server.persistence.reserve import DiskReserve
from tensorhold_server.process import stopping

_DELETE_BYTES = 256 << 10  # of room in the log that only deletes may take, so that they work on a full disk
_GROWTH_BYTES = 1 << 20
_SMALL_BYTES = 64 << 10
_SEAL_BYTES = 2 * FRAME.size  # always left, for the seal or for the zeros that end the last frame
_NO_FILE = -1


class Tail(NamedTuple):
    """The position at which the log continues after a restart."""

    number: int
    last: int  # where the last whole frame starts
    end: int


@dataclass(eq=False, slots=True)
class Entry:
    """All that one commit adds to the log."""

    records: list[LogRecord] = field(default_factory=list)
    # What must reach the disk before the records do. Each step is told the last version of their frame.
    deferred: list[Callable[[int], Sequence[LogRecord]]] = field(default_factory=list)
    reserved: int = 0  # bytes
    deletes: bool = False  # whether the commit only deletes, and so may take the room that is kept for that
    version: int = 0
    time: float = 0.0


class LogWriter:
    """Room is reserved before a commit, so a full disk refuses the write while it has changed nothing.

    If writing or syncing fails all the same, memory holds commits that the disk may lack, and the kernel may have
    dropped the pages that it could not write. No later sync could be trusted, so the server stops.
    """

    def __init__(self, directory: Directory, reserve: DiskReserve, tail: Tail | None) -> None:
        """With no `tail`, the directory has no log yet: it is new, a backup, or of format 1."""
        # A first number is random, so that no stored array looks like a frame.
        self.number, _, self._end = tail or Tail(1 << 62 | secrets.randbits(60), 0, 0)
        self.appended = self.synced = 0  # the versions of the latest entries
        self.backlog = 0  # about the bytes that are appended and not yet written
        self._directory, self._reserve = directory, reserve
        self._fd = directory.descriptor(log_name(self.number), os.O_RDWR) if tail else _NO_FILE
        self._size = self._synced_size = os.fstat(self._fd).st_size if tail else 0
        self._room = self._size - self._end - _SEAL_BYTES  # that nobody has reserved
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._growing = threading.Lock()  # taken before the turn to write
        self._queue: list[Entry] = []
        self._writing = False  # whether a thread has the turn to write
        self._awaited = False  # whether other threads are waiting for that turn to end
        self._writing_since: float | None = None  # when the oldest entry being written was appended
        self._failure: str | None = None
        if tail:
            self._mend(tail)

    @property
    def is_empty(self) -> bool:
        """Whether the current file has no entries."""
        return not (self._end or self._queue or self._writing)

    @property
    def next_file_bytes(self) -> int:
        """The size at which `rotate` would start a file. All that is reserved in this one must fit there."""
        return max(self._size - self._end, _DELETE_BYTES)

    @property
    def lag_seconds(self) -> float:
        with self._lock:
            oldest = self._writing_since or (self._queue[0].time if self._queue else None)
        return 0.0 if oldest is None else time.monotonic() - oldest

    def start(self) -> None:
        """Give the directory a log if it has none. Until the disk has room for that, there is none for any entry."""
        with self._growing:
            manifest, nbytes = self._directory.manifest, _DELETE_BYTES + _SEAL_BYTES
            assert manifest is not None
            if manifest.log is not None:
                return
            if self._fd == _NO_FILE:  # Otherwise the manifest of an attempt that failed may refer to the file.
                self._directory.create(log_name(self.number), bytes(nbytes))
                self._fd = self._directory.descriptor(log_name(self.number), os.O_RDWR)
            self._directory.publish(manifest._replace(log=self.number))
            self._size = self._synced_size = nbytes
            with self._lock:
                self._room += nbytes

    def reserve(self, entry: Entry, nbytes: int) -> None:
        """Make sure of room for that many bytes of records, or raise OSError."""
        nbytes += FRAME.size
        needed = nbytes if entry.deletes else nbytes + _DELETE_BYTES
        while True:
            with self._lock:
                if self._failure:
                    raise self._refusal()
                if self._room >= needed:
                    self._room -= nbytes
                    entry.reserved += nbytes
                    return
            if entry.deletes:  # What it adds may come from the reserve, so it is too little for other entries to use.
                self._reserve.spend_if_full(partial(self._grow, needed, _DELETE_BYTES, zeros=nbytes < _SMALL_BYTES))
            else:
                grow = partial(self._grow, needed, _GROWTH_BYTES, zeros=nbytes < _SMALL_BYTES)
                self._reserve.take(needed + _GROWTH_BYTES, grow)

    def cancel(self, entry: Entry) -> None:
        """Give back the room of an entry that will not be appended."""
        with self._lock:
            self._room += entry.reserved

    def append(self, entry: Entry, version: int) -> None:
        """Queue an entry, with no I/O. Entries must come in the order of their versions."""
        entry.version, entry.time = version, time.monotonic()
        with self._lock:
            self._queue.append(entry)
            self.appended = version
            self.backlog += entry.reserved

    def sync(self, version: int) -> None:
        """Return once the entries up to that version are on disk."""
        if (entries := self._take_turn(version)) is not None:
            self._write(entries)

    def rotate(self) -> None:
        """Seal the current file and continue in a new one, so that a checkpoint can delete the old ones."""
        with self._growing:
            self._directory.create(log_name(self.number + 1), bytes(nbytes := self.next_file_bytes))
            fd = self._directory.descriptor(log_name(self.number + 1), os.O_RDWR)
            self._take_turn(None)
            try:
                self._write_frame(encode_frame(self.number, self._end, ()))
                with self._lock:
                    self._room += nbytes - (self._size - self._end + FRAME.size)
                with suppress(OSError):
                    os.ftruncate(self._fd, self._end)
                fd, self._fd, self._end, self.number = self._fd, fd, 0, self.number + 1
                self._size = self._synced_size = nbytes
            finally:
                os.close(fd)
                self._end_turn()

    def close(self) -> None:
        """No entry may be appended from now on, and any that is will never be said to be on disk."""
        with suppress(UnavailableError):
            self.sync(self.appended)
        with self._growing, self._lock:
            while self._writing:
                self._wait_for_writer()
            self._failure = self._failure or "it was asked to"
            if self._fd != _NO_FILE:
                os.close(self._fd)

    def fail(self, error: Exception) -> UnavailableError:
        cause = error.strerror if isinstance(error, OSError) else error
        self._failure = self._failure or f"it cannot write to {quote(str(self._directory.path))}: {cause}"
        stopping.fail(self._failure)
        return self._refusal()

    def _refusal(self) -> UnavailableError:
        return UnavailableError(f"the server is stopping, since {self._failure}")

    def _take_turn(self, version: int | None) -> list[Entry] | None:
        """Become the one writer, and take the queue. None if another thread syncs that version first."""
        with self._lock:
            while version is None or self.synced < version:
                if self._failure:
                    raise self._refusal()
                if not self._writing:
                    self._writing = True
                    if version is None:
                        return []
                    entries, self._queue, self._writing_since = self._queue, [], self._queue[0].time
                    return entries
                self._wait_for_writer()
        return None

    def _wait_for_writer(self) -> None:
        self._awaited = True
        self._idle.wait()

    def _end_turn(self, synced: int = 0, reserved: int = 0, written: int = 0) -> None:
        """Let the next thread write. Entries up to `synced` had `reserved` bytes of room, and took `written`."""
        with self._lock:
            self.synced = synced or self.synced
            self._room += reserved - written
            self.backlog -= reserved
            self._writing, self._writing_since = False, None
            if self._awaited:
                self._awaited = False
                self._idle.notify_all()

    def _write(self, entries: list[Entry]) -> None:
        """Write the entries as one frame, sync it, and end the turn."""
        last, reserved = entries[-1].version, 0
        records: list[tuple[int, LogRecord]] = []
        try:
            for entry in entries:
                for step in entry.deferred:
                    entry.records += step(last)
                for record in entry.records:
                    records.append((entry.version, record))
                reserved += entry.reserved
            written = self._write_frame(encode_frame(self.number, self._end, records))
        except Exception as error:
            failure = self.fail(error)
            self._end_turn()
            raise failure from error
        self._end_turn(last, reserved, written)

    def _write_frame(self, frame: bytes) -> int:
        """Write and sync a frame at the end of the log, and return its size."""
        nbytes = len(frame)
        try:
            if self._end + nbytes + FRAME.size > self._synced_size:
                # The file's length goes first, so one that ends within a frame is known to have been cut short.
                self._synced_size = self._size
                os.fdatasync(self._fd)
            write_all(self._fd, frame, self._end)
            os.fdatasync(self._fd)
        except OSError as error:
            with suppress(OSError):  # so that a restart does not find the writes that are about to be refused
                write_all(self._fd, bytes(FRAME.size), self._end)
                os.fdatasync(self._fd)
            raise self.fail(error) from error
        self._end += nbytes
        return nbytes

    def _grow(self, needed: int, spare: int, *, zeros: bool) -> None:
        """Extend the file until it has the `needed` room, and by `spare` more if the disk has them.

        With `zeros` it is written now, so later syncs of small records need not record new blocks.
        """
        self.start()
        with self._growing:
            if (least := needed - self._room) <= 0:
                return
            try:
                self._extend(nbytes := least + spare, zeros)
            except OSError:
                self._extend(nbytes := least, zeros)
            self._size += nbytes
            with self._lock:
                self._room += nbytes

    def _extend(self, nbytes: int, zeros: bool) -> None:
        if zeros:
            write_all(self._fd, bytes(nbytes), self._size)
        else:
            os.posix_fallocate(self._fd, self._size, nbytes)

    def _mend(self, tail: Tail) -> None:
        """Erase a torn frame. Write the last whole one again, since its sync may have failed or never come."""
        whole = os.pread(self._fd, tail.end - tail.last, tail.last)
        torn = os.pread(self._fd, self._size - tail.end, tail.end).rstrip(b"\0")
        if whole or torn:
            write_all(self._fd, whole + bytes(len(torn)), tail.last)
        os.fdatasync(self._fd)
