"""Restoring all of a directory, or refusing with the cause and a way on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, OutOfMemoryError, quote
from tensorhold._common.sizes import format_size
from tensorhold_server.memory import References
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.dirty import DirtySet
from tensorhold_server.persistence.file_index import FileIndex
from tensorhold_server.persistence.loading import Loader, Wanted
from tensorhold_server.persistence.manifest import DamageError, Manifest
from tensorhold_server.persistence.replay import LogContents, Redo, Replay
from tensorhold_server.store.registry import Registry

log = logging.getLogger(__name__)


class Restored(NamedTuple):
    manifest: Manifest
    files: FileIndex
    dirty: DirtySet
    log: LogContents
    moved: bool  # whether any tensor is on another device, or in other memory, than the directory says


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    prefix = f"cannot use the data directory {quote(str(path))}"
    try:
        yield
    except DamageError as error:
        raise FailedPreconditionError(
            f"{prefix}: {error}. Nothing was changed. Serve a backup instead; or move the directory aside to start "
            "empty, and load its sound tensors with `tensorhold restore DIR --skip-damaged`"
        ) from None
    except (FailedPreconditionError, OutOfMemoryError) as error:
        raise type(error)(f"{prefix}: {error}") from None
    except OSError as error:
        subject = f" ({quote(str(error.filename))})" if error.filename else ""
        raise FailedPreconditionError(
            f"{prefix}: {error.strerror}{subject}. Mend that, or give another --data-dir or --no-persist"
        ) from None


def restore(directory: Directory, registry: Registry, redo: Redo, fallback: str | None) -> Restored:
    """Load the checkpoint into an empty registry, and replay the log. It only reads the directory."""
    manifest, index = directory.read_manifest(), FileIndex()
    dirty, logged = DirtySet(registry, index), LogContents(directory, manifest)
    loader = Loader(directory, registry.memory, logged.freed, fallback)
    load_checkpoint(manifest, loader, registry, index, dirty)
    commits = Replay(registry, index, dirty, loader, redo).run(logged)
    nbytes = format_size(sum(pool.held for pool in registry.memory.pools.values()))
    where = quote(str(directory.path))
    log.info("restored %d tensors (%s) from %s, replaying %d commits", len(registry), nbytes, where, commits)
    return Restored(manifest, index, dirty, logged, loader.moved)


def load_checkpoint(manifest: Manifest, loader: Loader, registry: Registry, index: FileIndex, dirty: DirtySet) -> None:
    files = {listing.name: loader.open(listing) for listing in manifest.files}
    records = {name: (opened.file, record) for opened in files.values() for name, record in opened.records.items()}
    wanted = {
        place: Wanted(name, record.device, record.spec.nbytes, record.live)
        for name, (_, record) in records.items()
        for place in record.places
    }
    with References(registry.memory) as references:
        loaded, values = loader.load(references, files, wanted), {}
        for name, (file, record) in records.items():
            buffers, blocks = zip(*(loaded[place] for place in record.places), strict=True)
            values[name] = record.value(buffers)
            index.add(name, values[name], file, blocks)
            dirty.track(name, values[name], (), buffers)
        dirty.origins.blocks.update((buffer, block) for buffer, block in loaded.values() if block.file.alone)
        registry.restore(values, manifest.version, manifest.deletions)
