"""When to save, and the steps of one save."""

import errno
import itertools
import logging
import threading
from collections.abc import Set
from contextlib import closing

from tensorhold._shared.errors import FailedPreconditionError, quote
from tensorhold_server import stopping
from tensorhold_server.alarm import Alarm
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.drafts import Drafts
from tensorhold_server.persistence.journal import Journal
from tensorhold_server.persistence.ledger import DataFile, Ledger
from tensorhold_server.persistence.manifest import MANIFEST
from tensorhold_server.persistence.pacing import paced
from tensorhold_server.persistence.writing import write_files
from tensorhold_server.registry import Registry

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 30.0


class Saver:
    def __init__(self, directory: Directory, registry: Registry, ledger: Ledger) -> None:
        self.failures = 0  # saves that have failed
        self._directory, self._memory, self._ledger = directory, registry.memory, ledger
        self._journal = Journal(registry)
        self._saving = threading.Lock()
        self._stopped = False
        # A save takes none of a device's memory and no claim, so a writer may wait for it while holding either.
        self._unpinned = threading.Event()
        self._unpinned.set()
        self._memory.wait_for_room = self._wait_for_room
        self._alarm = Alarm("saver", self._save_in_background)
        self._alarm.within(INTERVAL_SECONDS)

    @property
    def lag_seconds(self) -> float:
        """The age of the oldest commit that is not on disk yet; 0 if there is none."""
        return self._journal.lag_seconds

    def flush(self) -> int:
        """Return once every earlier commit is on disk, with the version saved."""
        with self._saving:
            version = self._save(set())
            try:
                if files := self._ledger.worth_repacking(self._directory.free_bytes() // 2):
                    version = self._save(files)
            except FailedPreconditionError as error:  # what was asked for is on disk already
                log.warning("repacking failed: %s", error)
            return version

    def abandon(self) -> None:
        """Leave the directory at its last complete save from now on: a device's contents cannot be trusted."""
        self._stopped = True

    def close(self) -> None:
        """Make the last save, unless it is abandoned. Nothing writes to the directory after this."""
        with self._saving:
            try:
                if not self._stopped:
                    self._save(set())
            finally:
                self._stopped = True

    def _wait_for_room(self) -> None:
        self._unpinned.wait()

    def _save_in_background(self) -> None:
        if not self._stopped:
            self._alarm.within(INTERVAL_SECONDS)
            try:
                self.flush()
            except FailedPreconditionError as error:
                log.error("%s", error)

    def _save(self, repack: Set[DataFile]) -> int:
        if self._stopped:
            raise self._failure("the server is stopping")
        try:
            try:
                version = self._write(repack)
                if self._stopped or stopping.failure:
                    raise FailedPreconditionError("a device was lost")
                if self._ledger.unpublished:
                    self._directory.publish(self._ledger.manifest(version))
                    self._ledger.unpublished = False
                self._journal.saved()
                return version
            finally:
                self._directory.sweep()
        except Exception as error:
            self.failures += 1
            if isinstance(error, DeviceLostError):
                self.abandon()
                stopping.fail(str(error))
            raise self._failure(_explain(error)) from error

    def _write(self, repack: Set[DataFile]) -> int:
        """Write the files that this moment needs. Returns its version."""
        ledger, sizes = self._ledger, self._directory.sizes()
        leaving = ledger.lost(sizes) | repack
        ledger.unpublished |= MANIFEST not in sizes
        self._unpinned.clear()
        try:
            with closing(Drafts(ledger, self._memory, leaving)) as drafts:
                with self._journal.cut(itertools.chain(ledger.live, *(file.users for file in leaving))) as cut:
                    try:
                        for name, value in paced(cut.values.items()):
                            drafts.take(name, value)
                    finally:
                        ledger.release(paced(drafts.dropped))
                write_files(self._directory, ledger, drafts.all, self._unpinned.set)
        finally:
            self._unpinned.set()
        return cut.version

    def _failure(self, cause: str) -> FailedPreconditionError:
        return FailedPreconditionError(f"cannot save to {quote(str(self._directory.path))}: {cause}")


def _explain(error: Exception) -> str:
    cause = error.strerror if isinstance(error, OSError) else str(error) or repr(error)
    text = f"{cause}. The last complete save is untouched"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{text}. To save more, free some space there, or delete the tensors that do not fit"
    return text
