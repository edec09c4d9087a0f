"""NumPy's .npz: a zip archive of .npy files. A member's comment keeps its layout and metadata."""

import json
import re
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np

from tensorhold._arrays.sources import HostSource
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol.wire import CHUNK_BYTES
from tensorhold._files import npy
from tensorhold._files.entries import Incoming, Outgoing, note, parse_json, parse_note
from tensorhold._files.sources import FileSource, open_input, truncated
from tensorhold._files.temporary import replacing

_NOTE = b"tensorhold:"
_COMMENT_BYTES = 0xFFFF
# zipfile raises OSError for a wild offset, and RuntimeError for encryption.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError)


@contextmanager
def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    try:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InvalidArgumentError("it is compressed in a way that NumPy never writes. Zip it again, with deflate")
        with archive.open(member) as file:
            yield file
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"member {quote(member.filename)}: {error}") from None
    except _DAMAGE as error:
        raise InvalidArgumentError(f"member {quote(member.filename)} is unreadable: {error}") from None


class _Member(FileSource):
    def __init__(self, path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        with _opened(archive, member) as file:
            self._header = npy.read_header(file, member.file_size)
        self._archive, self._member = archive, member
        super().__init__(path, self._header.spec)

    def _read(self) -> Iterator[memoryview]:
        spec, dtype, order, offset = self._header
        # Fortran order has no whole row until its last column is in.
        step = max(spec.size if order == "F" else CHUNK_BYTES // dtype.itemsize, 1)
        with _opened(self._archive, self._member) as file:
            file.read(offset)
            for left in range(spec.size, 0, -step):
                raw = file.read(wanted := min(left, step) * dtype.itemsize)
                if len(raw) < wanted:
                    raise truncated(offset + spec.nbytes, file.tell())
                array = np.frombuffer(raw, dtype)
                yield from HostSource(array.reshape(spec.shape, order="F") if order == "F" else array).pieces()


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    file = open_input(path, stack)
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
    except _DAMAGE as error:
        raise InvalidArgumentError(f"it is truncated, or not a zip archive: {error}") from None
    tensors = []
    for member in archive.infolist():
        if member.is_dir() or re.match(r"__MACOSX/(.*/)?\._", member.filename):
            continue
        noted = member.comment.startswith(_NOTE) and parse_json(member.comment[len(_NOTE) :], "a member's note")
        key = member.filename.removesuffix(".npy")
        tensors.append(Incoming(key, _Member(path, archive, member), *parse_note(noted or {})))
    return tensors


def _member(tensor: Outgoing) -> zipfile.ZipInfo:
    npy.check_dtype(tensor)
    member = zipfile.ZipInfo(f"{tensor.key}.npy", time.localtime()[:6])
    unpacked = PureWindowsPath(member.filename)  # which splits at either slash
    if unpacked.anchor or ".." in unpacked.parts or member.filename != member.orig_filename:
        raise InvalidArgumentError(
            f"{quote(tensor.key)} would not be a safe path for whoever unzips the archive. "
            "Rename it, end the prefix with '/', or save as .safetensors"
        )
    if noted := note(tensor):
        member.comment = _NOTE + json.dumps(noted, ensure_ascii=False).encode()
    if len(member.comment) > _COMMENT_BYTES:
        raise InvalidArgumentError(f"the metadata of {quote(tensor.key)} overflows a zip comment. Use .safetensors")
    return member


def write(path: Path, tensors: Sequence[Outgoing]) -> None:
    members = list(map(_member, tensors))
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for member, tensor in zip(members, tensors, strict=True):
            with archive.open(member, "w", force_zip64=True) as array:
                npy.write_array(array, tensor)
