"""Writing data files."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import BinaryIO

from xxhash import xxh3_64

from tensorhold._shared.dtypes import UINT8
from tensorhold._shared.safetensors_format import code_of, encode_header
from tensorhold._shared.spec import Spec, make_spec
from tensorhold_server.persistence.contents import pieces
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.drafts import Draft
from tensorhold_server.persistence.ledger import Ledger
from tensorhold_server.persistence.pacing import batches, paced
from tensorhold_server.persistence.records import as_metadata, encode_record

_OPEN_FILES = 256
_WRITEBACK_BYTES = 16 << 20


def write_files(directory: Directory, ledger: Ledger, drafts: Sequence[Draft], unpinned: Callable[[], None]) -> None:
    """Write and sync them. Their pins go as soon as the kernel has the bytes, without waiting for the disk."""
    for batch in batches(drafts, _OPEN_FILES):
        with ExitStack() as stack:
            files = []
            for draft in batch:
                with draft.pins:
                    files.append(stack.enter_context(directory.create(draft.file.name)))
                    _write(files[-1], ledger, draft)
            if batch[-1] is drafts[-1]:
                unpinned()
            for draft, file in zip(batch, files, strict=True):
                os.fsync(file.fileno())
                draft.file.size = file.tell()


def _write(out: BinaryIO, ledger: Ledger, draft: Draft) -> None:
    records = as_metadata(
        encode_record(name, value, ledger.places(name)) for name, value in paced(draft.values.items())
    )
    arrays = sorted(draft.arrays, key=lambda array: -_as_array(array.spec).dtype.itemsize)
    header = encode_header({array.block.key: _as_array(array.spec) for array in arrays}, records)
    checksum = xxh3_64(header)
    draft.file.header_checksum = checksum.hexdigest()
    size, sent = out.write(header), 0
    for block, buffer, _, live in paced(arrays):
        digest = xxh3_64() if live else None
        for piece in pieces(buffer, steady=live):
            size += out.write(piece)
            checksum.update(piece)
            if digest is not None:
                digest.update(piece)
            if size - sent >= _WRITEBACK_BYTES:
                sent = _start_writeback(out, sent)
        block.digest = None if digest is None else digest.intdigest()
    _start_writeback(out, sent)
    draft.file.checksum = checksum.hexdigest()


def _as_array(spec: Spec) -> Spec:
    """Where safetensors lacks the dtype, its bytes."""
    return spec if code_of(spec.dtype) else make_spec(UINT8, (spec.nbytes,))


def _start_writeback(out: BinaryIO, start: int) -> int:
    """Keep the disk busy while the rest is copied. Returns how much has been written."""
    out.flush()
    os.posix_fadvise(out.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    return out.tell()
