"""Arrays that stay in their files until an upload asks for their bytes."""

import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from tensorhold._arrays.sources import HostSource, Source
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol.wire import CHUNK_BYTES
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.spec import Spec
from tensorhold._drivers.effects import check_cancelled

_SHARE_BYTES = 16 << 20  # how much of an array one thread reads at a time

_IMPOSTORS = {
    (b"version https://git-lfs",): "it is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`",
    (b"/annex/objects/",): "it is a git-annex pointer, and not the file itself. Fetch that with `git annex get`",
    (b"<!doctype html", b"<html"): "it is a web page, as a failed download leaves. Download it again",
}


def open_input(path: Path, stack: ExitStack) -> BinaryIO:
    """It stays open for the whole load, so that a file replaced meanwhile is not read half old and half new."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidArgumentError("it is not a regular file")
    file = stack.enter_context(path.open("rb"))
    if not (start := file.read(32).lower()):
        raise InvalidArgumentError("the file is empty")
    for beginnings, cause in _IMPOSTORS.items():
        if start.startswith(beginnings):
            raise InvalidArgumentError(cause)
    file.seek(0)
    return file


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def truncated(needed: int, found: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"it is truncated: it has {found:,} bytes of the {needed:,} that its header describes")


class FileSource(Source):
    def __init__(self, path: Path, spec: Spec) -> None:
        self.spec = spec
        self.report: Callable[[int], None] = lambda nbytes: None
        self._attempt = attempt("load", str(path))

    def advance(self, nbytes: int) -> None:
        """Report that a part has been read, and stop if the load has been cancelled."""
        check_cancelled()
        self.report(nbytes)

    def pieces(self) -> Iterator[memoryview]:
        with self._attempt:
            for piece in self._read():
                yield piece
                self.advance(len(piece))

    def fill(self, out: Array) -> None:
        memory, start = raw_bytes(out), 0
        for piece in self.pieces():
            memory[start : start + len(piece)] = piece
            start += len(piece)

    @abstractmethod
    def _read(self) -> Iterator[memoryview]: ...


class _InOpenFile(FileSource):
    """Being open keeps a file from being replaced, but not from being written over, as numpy.save does."""

    def __init__(self, path: Path, spec: Spec, file: BinaryIO) -> None:
        super().__init__(path, spec)
        self._file, self._written_at = file, os.fstat(file.fileno()).st_mtime_ns

    def _check(self, *, whole: bool = True) -> None:
        if not whole:
            raise InvalidArgumentError("it was truncated while it was being read")
        if os.fstat(self._file.fileno()).st_mtime_ns != self._written_at:
            raise InvalidArgumentError("it was written to while it was being read")


class Stretch(_InOpenFile):
    """Bytes that lie in the file just as the store keeps them."""

    def __init__(self, path: Path, spec: Spec, file: BinaryIO, offset: int) -> None:
        super().__init__(path, spec, file)
        self._offset = offset

    def fill(self, out: Array) -> None:
        def read(start: int) -> None:
            part = memory[start : start + _SHARE_BYTES]
            self._check(whole=os.preadv(self._file.fileno(), [part], self._offset + start) == len(part))
            self.advance(len(part))

        memory = raw_bytes(out).data
        with self._attempt:
            parallel.run(read, range(0, len(memory), _SHARE_BYTES))

    def _read(self) -> Iterator[memoryview]:
        self._file.seek(self._offset)
        for left in range(self.spec.nbytes, 0, -CHUNK_BYTES):
            piece = self._file.read(wanted := min(left, CHUNK_BYTES))
            self._check(whole=len(piece) == wanted)
            yield memoryview(piece)


class Decoded(_InOpenFile):
    """An array that its library gives whole, in any strides or byte order. It is held only while it is copied."""

    def __init__(self, path: Path, spec: Spec, file: BinaryIO, decode: Callable[[], Any]) -> None:
        super().__init__(path, spec, file)
        self._decode = decode

    def fill(self, out: Array) -> None:
        with self._attempt:
            self._check()
            parallel.copy(out, self._decode())
            self._check()
        self.advance(out.nbytes)

    def _read(self) -> Iterator[memoryview]:
        self._check()
        for piece in HostSource(self._decode()).pieces():
            self._check()
            yield piece
