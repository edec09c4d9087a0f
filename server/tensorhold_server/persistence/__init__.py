"""The data directory: a checkpoint, and a log of the commits since. docs/persistence.md gives its format."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tensorhold_server.memory import References
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.commits import CommitLog, Overwrite
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.entries import EntryBuilder, LoggedOperation
from tensorhold_server.persistence.high_water_mark import HighWaterMark, read_high_water_mark
from tensorhold_server.persistence.live_files import is_mapped
from tensorhold_server.persistence.log import Entry, LogWriter, Tail, create_log
from tensorhold_server.persistence.replay import Redo
from tensorhold_server.persistence.reserve import RESERVE_BYTES, DiskReserve
from tensorhold_server.persistence.restore import Restored, refusing, restore
from tensorhold_server.persistence.unsaved_names import UnsavedNames, read_lost_names
from tensorhold_server.store.registry import Registry

__all__ = ["CommitLog", "Entry", "LoggedOperation", "Overwrite", "is_mapped", "persisted"]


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
            tail = restored.log.tail or _start_log(directory, restored)
            unsaved = UnsavedNames(directory, lost, registry.version)
            stack.callback(lambda: unsaved.close(forget=_checkpoint_knows_of_every_loss(directory, registry)))
            high_water_mark = HighWaterMark(directory, registry)
            log = LogWriter(directory, reserve := DiskReserve(directory, dirty), tail)
            commits = CommitLog(directory, reserve, registry, restored.files, dirty, log, unsaved, background)
            for name in restored.log.freed:
                directory.remove(name)
            commits.checkpoints.tidy()
            if _map_live_tensors(directory, reserve, log, registry, restored) or restored.moved:
                commits.checkpoints.make(every_record=restored.moved)
        del restored  # which lists every frame of the log
        with closing(high_water_mark), closing(log), closing(commits.checkpoints):
            yield commits
            _delete_unsaved(registry)


def _start_log(directory: Directory, restored: Restored) -> Tail:
    """For a new directory, or one of format 1. The number is random, so that no stored array looks like a frame."""
    number = 1 << 62 | secrets.randbits(60)
    create_log(directory, number)
    directory.publish(restored.manifest._replace(log=number))
    return Tail(number, 0, 0)


def _map_live_tensors(
    directory: Directory, reserve: DiskReserve, log: LogWriter, registry: Registry, restored: Restored
) -> bool:
    """Give a file of its own to each live host tensor that was saved without one. Returns whether any was.

    A checkpoint must follow. So a tensor stays in ordinary memory unless the disk has room for its file and for that.
    """
    dirty, found = restored.dirty, False
    for name in sorted(dirty.live):
        value = registry.peek(name)
        assert value is not None
        with References(registry.memory) as references:
            references.retain(value.buffers)
            builder = EntryBuilder(directory, reserve, restored.files, log, references)
            for buffer in value.buffers:
                needed = buffer.nbytes + dirty.owed + RESERVE_BYTES
                if not is_mapped(buffer) and live_files.can_be_mapped(buffer) and needed < reserve.room_for_checkpoint:
                    builder.map_live(buffer, value.spec, False)
                    builder.files[-1].file.logged_at, found = registry.version, True
            before = value.buffers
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
