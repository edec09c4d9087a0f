"""The data directory: a checkpoint, and a log of the commits since. docs/persistence.md gives its format."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tensorhold_server.memory import References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.commits import CommitLog, Overwrite
from tensorhold_server.persistence.directory import Directory, unless_full
from tensorhold_server.persistence.entries import EntryBuilder, LoggedOperation
from tensorhold_server.persistence.high_water_mark import HighWaterMark, read_high_water_mark
from tensorhold_server.persistence.live_files import is_mapped
from tensorhold_server.persistence.log import Entry, LogWriter
from tensorhold_server.persistence.replay import Redo
from tensorhold_server.persistence.reserve import DiskReserve
from tensorhold_server.persistence.restore import Restored, refusing, restore
from tensorhold_server.persistence.unsaved_names import UnsavedNames, read_lost_names
from tensorhold_server.store.registry import Registry

__all__ = ["CommitLog", "Entry", "LoggedOperation", "Overwrite", "is_mapped", "persisted"]

_TOKEN_BYTES = 64 << 10  # of the disk, for the token that the server may write next and cannot start without


@contextmanager
def persisted(
    path: Path, registry: Registry, redo: Redo, background: bool = False, fallback: str | None = None
) -> Iterator[CommitLog]:
    """Lock the directory and fill an empty registry from it. On the way out, make the last checkpoint."""
    with refusing(path):
        directory = Directory(path)
    with closing(directory), ExitStack() as stack:
        with refusing(path):
            from_the_clock = registry.version
            restored = restore(directory, registry, redo, fallback)
            dirty, lost = restored.dirty, read_lost_names(directory, restored.manifest.version)
            registry.resume(max(from_the_clock, registry.version + 1, read_high_water_mark(directory) + 1), lost)
            directory.take_over()  # the first change to the directory, now that nothing can refuse the start
            for name in restored.log.sealed:  # a killed server may have left its last seal in memory only
                directory.sync_file(name)
            unsaved = UnsavedNames(directory, lost, registry.version)
            stack.callback(lambda: unsaved.close(forget=_checkpoint_knows_of_every_loss(directory, registry)))
            high_water_mark = HighWaterMark(directory, registry)
            log = LogWriter(directory, reserve := DiskReserve(directory, dirty), restored.log.tail)
            with unless_full():  # Tensors can be read without a log, and the first write tries again.
                reserve.spend_if_full(log.start)
            commits = CommitLog(directory, reserve, registry, restored.files, dirty, log, unsaved, background)
            for name in restored.log.freed:
                directory.remove(name)
            commits.checkpoints.tidy()
            if _map_live_tensors(directory, reserve, log, registry, restored) or restored.moved:
                commits.checkpoints.catch_up(every_record=restored.moved)
            reserve.leave_free(_TOKEN_BYTES)
        del restored  # which lists every frame of the log
        with closing(high_water_mark), closing(log), closing(commits.checkpoints):
            yield commits
            _delete_unsaved(registry)


def _map_live_tensors(
    directory: Directory, reserve: DiskReserve, log: LogWriter, registry: Registry, restored: Restored
) -> bool:
    """Give a file of its own to each live host tensor that was saved without one. Returns whether any was.

    A checkpoint must follow. So a tensor stays in ordinary memory unless its file fits beside the reserve.
    Files that exist are synced, since a killed server may have left their last writes in memory only.
    """
    dirty, found = restored.dirty, False
    for name in sorted(dirty.live):
        value = registry.peek(name)
        assert value is not None
        for buffer in value.buffers:
            if is_mapped(buffer):
                live_files.sync(buffer)
                continue
            if not live_files.can_be_mapped(buffer):
                continue
            reserve.fit()  # It need no longer hold room for the tensors that have just got their files.
            with References(registry.memory) as references, unless_full():
                references.retain(before := value.buffers)
                builder = EntryBuilder(directory, reserve, restored.files, log, references)
                try:
                    builder.map_live(buffer, value.spec, False)
                except OSError:
                    builder.discard()
                    raise
                builder.files[-1].file.logged_at, found = registry.version, True
                builder.use_live_files(value)
                registry.memory.rename(builder.mapped.values(), builder.mapped)
                dirty.origins.blocks.update(builder.origins)
                dirty.track(name, value, before, value.buffers)
    return found


def _unsaved_names(registry: Registry) -> list[str]:
    return [name for name, value in registry.page("").values.items() if not value.attributes.persists]


def _checkpoint_knows_of_every_loss(directory: Directory, registry: Registry) -> bool:
    assert directory.manifest is not None
    return registry.last_deletion <= directory.manifest.version and not _unsaved_names(registry)


def _delete_unsaved(registry: Registry) -> None:
    """Delete the values that are not saved, at a clean stop. Doing so as a commit advances their groups' versions."""
    registry.followed = ()
    lock, _ = registry.write_lock_if_free(_unsaved_names(registry))
    with lock:
        lock.commit({name: None for name, value in lock.group().items() if not value.attributes.persists})
