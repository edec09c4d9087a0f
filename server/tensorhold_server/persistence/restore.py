"""Restoring all of a directory, or refusing with the cause and a way on."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from tensorhold._shared import parallel
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError, quote
from tensorhold._shared.safetensors_format import Header, read_header
from tensorhold._shared.sizes import format_size
from tensorhold_server.memory import Buffer, Pins
from tensorhold_server.persistence import contents
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.ledger import Block, DataFile, Ledger
from tensorhold_server.persistence.manifest import DamageError, Listing
from tensorhold_server.persistence.records import Place, Record, decode_records
from tensorhold_server.registry import Registry
from tensorhold_server.value import Value

log = logging.getLogger(__name__)

_ALTERED = "does not match its checksum"


class _Source(NamedTuple):
    listing: Listing
    header: Header
    records: dict[str, Record]  # those that still count


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    prefix = f"cannot use the data directory {quote(str(path))}"
    try:
        yield
    except DamageError as error:
        raise FailedPreconditionError(
            f"{prefix}: {error}. Nothing was changed. Put the file back from a backup; or move the directory aside "
            "to start empty, and rescue its sound tensors as docs/persistence.md shows"
        ) from None
    except (FailedPreconditionError, OutOfMemoryError) as error:
        raise type(error)(f"{prefix}: {error}") from None
    except OSError as error:
        subject = f" ({quote(str(error.filename))})" if error.filename else ""
        raise FailedPreconditionError(
            f"{prefix}: {error.strerror}{subject}. Mend that, or give another --data-dir or --no-persist"
        ) from None


def restore(directory: Directory, registry: Registry, ceiling: int) -> Ledger:
    """It only reads the directory."""
    manifest, sizes = directory.read_manifest(), directory.sizes()
    sources = {file.name: _read_source(directory, file, sizes.get(file.name)) for file in manifest.files}
    records = {name: record for source in sources.values() for name, record in source.records.items()}
    with Pins(registry.memory) as pins:
        buffers = _allocate(pins, records, sources)
        files = list(sources.values())
        largest = [max((spec.nbytes for spec in file.header.arrays.values()), default=0) for file in files]
        parallel.run_by_size(lambda position: _read_arrays(directory, files[position], buffers), largest)
        values = {name: record.value([buffers[place] for place in record.places]) for name, record in records.items()}
        registry.restore(values, max(manifest.version, ceiling))
    nbytes = format_size(sum(buffer.nbytes for buffer in buffers.values()))
    log.info("restored %d tensors (%s) from %s", len(values), nbytes, quote(str(directory.path)))
    return _ledger(sources, buffers, values)


def _read_source(directory: Directory, listing: Listing, size: int | None) -> _Source:
    if size != listing.size:
        raise DamageError(listing.name, "is missing" if size is None else f"has {size} bytes, and had {listing.size}")
    with directory.open(listing.name) as file:
        try:
            header = read_header(file)
        except InvalidArgumentError:
            raise DamageError(listing.name, "has a damaged header") from None
        file.seek(0)
        if xxh3_64_hexdigest(file.read(header.nbytes)) != listing.header_checksum:
            raise DamageError(listing.name, _ALTERED)
    records = decode_records(header.metadata)
    for name in listing.superseded:
        del records[name]
    return _Source(listing, header, records)


def _allocate(pins: Pins, records: Mapping[str, Record], sources: Mapping[str, _Source]) -> dict[Place, Buffer]:
    wanted: dict[str, dict[Place, int]] = {}
    for name, record in records.items():
        if record.device not in pins.memory.pools:
            raise FailedPreconditionError(
                f"{quote(name)} was saved on {record.device}, which this server lacks. Nothing was changed. Start "
                f"with --device {record.device}, or move the tensors to another store as docs/persistence.md shows"
            )
        for place in record.places:
            array = sources[place.file].header.arrays.get(place.key) if place.file in sources else None
            if array is None or array.nbytes != record.spec.nbytes:
                raise DamageError(quote(place.file), f"lacks the array of {quote(name)}")
            wanted.setdefault(record.device, {})[place] = array.nbytes
    buffers: dict[Place, Buffer] = {}
    for device, sizes in wanted.items():
        pool, total = pins.memory.pools[device], sum(sizes.values())
        try:
            buffers.update(zip(sizes, pins.allocate_many(pool, list(sizes.values())), strict=True))
        except OutOfMemoryError:
            if total > pool.limit:
                cause = f"the limit is {format_size(pool.limit)}"
                remedy = f"Start with --memory {-(-total >> 20)}MiB or more"
            else:
                cause, remedy = "the device cannot give that much now", "Free some of its memory, and start again"
            raise OutOfMemoryError(
                f"its tensors need {format_size(total)} on {device}, and {cause}. Nothing was changed. {remedy}"
            ) from None
    return buffers


def _read_arrays(directory: Directory, source: _Source, buffers: Mapping[Place, Buffer]) -> None:
    name, checksum = source.listing.name, xxh3_64()
    with directory.open(name) as file:

        def read_into(piece: memoryview) -> None:
            checksum.update(piece[: file.readinto(piece)])

        checksum.update(file.read(source.header.nbytes))
        for key, spec in source.header.arrays.items():
            if (buffer := buffers.get(Place(name, key))) is None:
                checksum.update(file.read(spec.nbytes))  # a small one: a large one goes with its file
            else:
                contents.fill(buffer, read_into)
    if checksum.hexdigest() != source.listing.checksum:
        raise DamageError(name, _ALTERED)


def _ledger(sources: Mapping[str, _Source], buffers: Mapping[Place, Buffer], values: Mapping[str, Value]) -> Ledger:
    ledger = Ledger()
    for source in sources.values():
        name, size, checksum, header_checksum, superseded = source.listing
        worn = bool(superseded) or not all(Place(name, key) in buffers for key in source.header.arrays)
        ledger.files[name] = DataFile(name, size, checksum, header_checksum, list(superseded), worn=worn)
    blocks: dict[Place, Block] = {
        place: ledger.add_block(ledger.files[place.file], place.key, buffer.nbytes, buffer.stamp)
        for place, buffer in buffers.items()
    }
    for file, source in zip(ledger.files.values(), sources.values(), strict=True):
        for name, record in source.records.items():
            ledger.add(name, values[name], file, [blocks[place] for place in record.places])
            for place in record.places if record.live else ():
                blocks[place].digest = contents.digest(buffers[place])
    return ledger
