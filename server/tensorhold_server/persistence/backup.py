"""Writing a new data directory from tensors that arrive one after another."""

import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tensorhold._calls.verbatim import Contents, Moment
from tensorhold._common.errors import AlreadyExistsError
from tensorhold._common.protocol.messages import parse_spec
from tensorhold_server.engine.transfers import CHUNK_BYTES, page_aligned
from tensorhold_server.persistence.directory import Directory, sync_parent
from tensorhold_server.persistence.file_index import ALONE_BYTES, Block
from tensorhold_server.persistence.manifest import Listing, Manifest
from tensorhold_server.persistence.packing import NewFile, Packer
from tensorhold_server.persistence.records import PARTS, TensorRecord
from tensorhold_server.persistence.writing import create_file, write_file
from tensorhold_server.store.deletions import SavedDeletions


@contextmanager
def new_directory(path: Path) -> Iterator[Directory]:
    """An empty directory, which is at `path` once the block has ended well. Otherwise nothing that it made is left.

    One that is there already may be a mount point, so it is filled where it is. Its manifest comes last.
    """
    if (existing := os.path.lexists(path)) and not (path.is_dir() and _is_empty(path)):
        raise AlreadyExistsError("it exists, and is not an empty directory. Give each backup a directory of its own")
    filled = path if existing else path.with_name(f".tensorhold-{secrets.token_hex(8)}.partial")
    made = list(itertools.takewhile(lambda each: not os.path.lexists(each), [filled, *path.parents]))
    try:
        with closing(Directory(filled)) as directory:
            try:
                yield directory
                if not existing:
                    made[0] = filled.rename(path)
                    sync_parent(path)
            except BaseException:
                directory.erase()
                raise
    except BaseException as error:
        for folder in made:
            with suppress(OSError):  # It was never made, or another program has put something in it.
                folder.rmdir()
        if isinstance(error, OSError) and error.strerror:
            error.filename = str(path)  # the user knows nothing of the files in it
        raise


def _is_empty(path: Path) -> bool:
    return all(each.name == "lost+found" for each in path.iterdir())


def write_checkpoint(directory: Directory, moment: Moment) -> None:
    """Only the small arrays of one shared file are in memory at a time."""
    packer, blocks, listings = Packer(), dict[Contents, Block](), list[Listing]()
    for info, parts in moment.tensors:
        spec = parse_spec(info.spec)
        for part, contents in zip(PARTS, parts, strict=False):
            if contents not in blocks:
                pieces = _in_pages(contents) if spec.nbytes >= ALONE_BYTES else list(contents.pieces())
                blocks[contents] = packer.add_array(f"{part}:{info.name}", spec, 0, pieces, False)
                listings += _write(directory, packer.take_finished())
        places = [f"[{blocks[contents].place.json_items()}]" for contents in parts]
        fields = spec, info.device, info.version, info.written_micros, info.live, info.metadata
        record = TensorRecord(*fields, places).json()
        packer.add_record(info.name, record, len(info.name) + len(record))
        listings += _write(directory, packer.take_finished())
    listings += _write(directory, packer.files)
    # Which names had been deleted is not known here, so every group counts as changed at this version.
    deletions = SavedDeletions(marks={}, latest={}, forgotten=moment.version, lost={"": moment.version})
    directory.publish(Manifest(moment.version, listings, None, deletions))


def _write(directory: Directory, files: Iterable[NewFile]) -> Iterator[Listing]:
    for new in files:
        create_file(directory, new)
        write_file(directory, new)
        yield new.file.listing


def _in_pages(contents: Contents) -> Iterator[memoryview]:
    """Its bytes in aligned memory, from which they go past the page cache. Each piece is overwritten by the next."""
    chunk, filled = page_aligned(min(contents.spec.nbytes, CHUNK_BYTES)).data, 0
    for piece in contents.pieces():
        while piece:
            count = min(len(piece), len(chunk) - filled)
            chunk[filled : filled + count], piece = piece[:count], piece[count:]
            if not (filled := (filled + count) % len(chunk)):
                yield chunk
    yield chunk[:filled]
