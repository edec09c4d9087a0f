"""When to make a checkpoint, and its steps. One lets the log start afresh, and frees the files that are out of date."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from functools import partial

from tensorhold._common.errors import DiskFullError, FailedPreconditionError, quote
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.memory import References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.checkpoint_plan import CheckpointPlan, is_altered, is_lost
from tensorhold_server.persistence.directory import Directory, is_full, no_space
from tensorhold_server.persistence.dirty import BusyError, DirtySet
from tensorhold_server.persistence.file_index import DataFile, FileIndex, as_many_as_fit
from tensorhold_server.persistence.log import LogWriter
from tensorhold_server.persistence.manifest import MANIFEST, Manifest
from tensorhold_server.persistence.reserve import DiskReserve
from tensorhold_server.persistence.writing import create_file, write_file
from tensorhold_server.process import stopping
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.store.registry import Registry

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 30.0
LEAST_GAIN = 256 << 20  # bytes, for a checkpoint that does not wait for the interval
_SMALL_COST = 16 << 20  # bytes that are written at each interval, however little that gains


class Checkpoints:
    """Makes a checkpoint when it would gain more than it costs, so that the disk's work follows what has changed."""

    def __init__(
        self,
        directory: Directory,
        reserve: DiskReserve,
        registry: Registry,
        index: FileIndex,
        dirty: DirtySet,
        log: LogWriter,
    ) -> None:
        self.failures = 0
        self.overdue = False  # whether the log may take only deletes until a checkpoint has been made
        self._misstated: set[DataFile] = set()  # files whose records that checkpoint must write again
        self._directory, self._registry, self._index, self._dirty, self._log = directory, registry, index, dirty, log
        self._reserve = reserve
        self._cannot = f"cannot make a checkpoint in {quote(str(directory.path))}"
        self._running = threading.RLock()
        self._stopped = False
        self._not_before = 0.0  # for a checkpoint in the background, after one that failed or did not fit
        self._paused_until = 0.0  # for one that is to make room, after any that was begun and failed
        self._alarm = Alarm("checkpoints", self._in_background)
        self._alarm.within(INTERVAL_SECONDS)

    def catch_up(self, *, every_record: bool) -> None:
        """Save where a start has put tensors, when that is not where the directory says they are.

        A restart would replay later writes on the wrong memory, so a full disk refuses those until this has been done.
        """
        with self._running:
            self.overdue = True
            if every_record:
                self._misstated = {saved.file for saved in self._index.saved.values()}
            try:
                self.make()
            except DiskFullError as error:
                log.error("%s", error)

    def consider(self) -> None:
        """Called after each commit. It starts a checkpoint early if that would gain much more than usual."""
        if (gain := self._dirty.gain) > LEAST_GAIN and gain > self._dirty.cost + self._dirty.live_bytes:
            self._alarm.by(self._not_before)

    def reclaim(self) -> None:
        """Make a checkpoint now, if that would free anything or writes are waiting for one."""
        with self._running:
            if self._dirty.gain or self.overdue:
                self._try(self.make)

    def make_room(self, enough: Callable[[], bool]) -> None:
        """Free space on a full disk until there is `enough`: by a checkpoint, and then by repacking, a part at a time.

        Other writes take no space meanwhile, so `enough` may try the write that was refused.
        """
        with self._running, self._reserve.lock:
            self._reserve.fit()
            if enough():  # as after waiting for another checkpoint
                return
            self.reclaim()
            left = self._index.wasteful()
            while not enough() and (files := as_many_as_fit(left, self._reserve.room_for_repacking)):
                if not self._try(partial(self._make, files)):
                    return
                left = [file for file in left if file.users and file not in files]

    def save_live_tensors(self) -> None:
        """Save what has been written through views."""
        if self._sync_live_files() or self.overdue:
            self.make()

    def make(self) -> None:
        with self._running:
            self._make(set())
            try:
                if files := self._index.worth_repacking(self._reserve.room_for_repacking):
                    self._make(files)
            except FailedPreconditionError as error:  # what was asked for is on disk already
                log.warning("repacking failed: %s", error)

    def close(self) -> None:
        """Make the last checkpoint, unless memory cannot be trusted. Nothing writes one after this."""
        with self._running:
            try:
                if not stopping.failure:
                    self._sync_live_files(checksums=True)
                    self._make(set())
            finally:
                self._stopped = True

    def _in_background(self) -> None:
        if self._stopped:
            return
        self._alarm.within(INTERVAL_SECONDS)
        self._reserve.fit()
        worth_it = self._dirty.cost <= max(self._dirty.gain, _SMALL_COST)
        try:
            if worth_it or self.overdue or self._lost_files() or self._sync_live_files():
                self.make()
        except FailedPreconditionError as error:
            self._not_before = time.monotonic() + INTERVAL_SECONDS
            if not self._stopped:
                log.error("%s", error)

    def _sync_live_files(self, *, checksums: bool = False) -> bool:
        """Sync the live tensors that are files. Returns whether views have changed any other live tensor."""
        with References(self._registry.memory, label="checkpoint") as references:
            values = self._registry.snapshot(references, list(self._dirty.live)).values()
            buffers = [
                buffer for value in values if value.live and value.attributes.persists for buffer in value.buffers
            ]
            for buffer in filter(live_files.is_mapped, buffers):
                try:
                    live_files.sync(buffer)
                except OSError as error:
                    raise self._log.fail(error) from error
                if checksums and (block := self._dirty.origins.blocks.get(buffer)):
                    checksum = live_files.checksum(buffer)
                    self._index.unpublished |= checksum != block.file.checksum
                    block.file.checksum = checksum
            return any(is_altered(self._index, each) for each in buffers if not live_files.is_mapped(each))

    def _lost_files(self) -> set[DataFile]:
        """The files that are missing or cut short, and must be written again.

        A live one cannot be, since views map it.
        """
        files = list(self._index.files.values())
        return {file for file in files if not file.live and is_lost(self._directory, file)}

    def _shortfall(self) -> int:
        """The room that a checkpoint lacks, as when another program took the reserve's space while it was spent."""
        return max(self._dirty.cost + self._log.next_file_bytes - self._reserve.room_for_checkpoint, 0)

    def _try(self, make: Callable[[], None]) -> bool:
        """Make a checkpoint that is to free space, unless it seems bound to fail. Returns whether it was made."""
        with suppress(FailedPreconditionError):
            if time.monotonic() >= self._paused_until and not self._shortfall():
                make()
                return True
        return False

    def _make(self, repack: Set[DataFile]) -> None:
        if self._stopped:
            raise FailedPreconditionError(f"{self._cannot}: the server is stopping")
        index, leaving = self._index, self._lost_files() | self._misstated | repack
        index.unpublished |= self._directory.size(MANIFEST) is None or self._deletions_changed()
        if not (self._dirty or self._dirty.live or leaving or index.unpublished or self.overdue):
            return
        if self._shortfall():
            self.failures += 1
            raise self._failure(no_space())
        try:
            self._retry_while_busy(leaving)
            self._paused_until, self._misstated, self.overdue = 0.0, set(), False
        except Exception as error:
            self.failures += 1
            self._paused_until = time.monotonic() + INTERVAL_SECONDS
            if isinstance(error, DeviceLostError):
                stopping.fail(str(error))
            raise self._failure(error) from error

    def _deletions_changed(self) -> bool:
        """Whether the record of deletions is newer than the manifest.

        Deleting an unsaved value changes it, unlogged.
        """
        assert self._directory.manifest is not None
        return self._registry.last_deletion > self._directory.manifest.version

    def _retry_while_busy(self, leaving: Set[DataFile]) -> None:
        while True:
            try:
                return self._write_and_publish(leaving)
            except BusyError as error:
                log.debug("starting the checkpoint again, since %s", error)
            finally:
                # After a failure the log may end with a seal, and then needs the file after it.
                if not stopping.failure:
                    self.tidy()
                    self._reserve.fit()

    def tidy(self) -> None:
        manifest = self._directory.manifest
        assert manifest is not None
        logs = range(self._log.number if manifest.log is None else manifest.log, self._log.number + 1)
        self._directory.tidy(logs, self._index.logged.__contains__)

    def _write_and_publish(self, leaving: Set[DataFile]) -> None:
        directory, index, dirty = self._directory, self._index, self._dirty
        self._reserve.spend_if_full(self._log.start)
        if not self._log.is_empty:
            index.unpublished = True
            # First, so that the new file has every commit after the store snapshot.
            self._reserve.spend_if_full(self._log.rotate)
        with dirty.snapshot_store(itertools.chain.from_iterable(file.users for file in leaving)) as state:
            self._log.sync(self._log.appended)  # late writes, and the files of commits that were not waited for
            plan = CheckpointPlan(directory, index, state, leaving)
            state.close(but=plan.snapshots)
            for new in plan.packer.files:
                create_file(directory, new, self._reserve.take_for_checkpoint)
                write_file(directory, new)
            if stopping.failure:
                raise FailedPreconditionError(stopping.failure)
            if index.unpublished:
                listings = [file.listing for file in index.files.values()]
                manifest = Manifest(state.version, listings, self._log.number, state.deletions)
                self._reserve.spend_if_full(partial(directory.publish, manifest))
                index.unpublished = False
        with self._registry.between_commits, dirty.lock:
            dirty.gain += dirty.origins.checkpointed(state.version, plan.origins)
        for name, blocks in list(index.logged.items()):
            if blocks[0].file.logged_at <= state.version:
                index.unlog(name)

    def _failure(self, error: Exception) -> FailedPreconditionError:
        cause = error.strerror if isinstance(error, OSError) else str(error) or repr(error)
        text = f"{self._cannot}: {cause}. Every write that has returned is still in the log"
        return DiskFullError(f"{text}. {self._reserve.advice()}") if is_full(error) else FailedPreconditionError(text)
