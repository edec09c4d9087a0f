"""Long transfers, whose arrays pass a piece at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from tensorhold._common.errors import UnavailableError
from tensorhold._common.protocol.wire import Bytes

Progress: TypeAlias = Callable[[int, int], None]
"""Told the bytes done and the bytes in all, from any thread."""


def split(chunks: Iterator[Bytes], sizes: Iterable[int]) -> list[Iterator[memoryview]]:
    """The pieces of arrays of those sizes, which come one after another in chunks. Read them in order."""
    data = memoryview(b"")

    def pieces(nbytes: int) -> Iterator[memoryview]:
        nonlocal data
        while nbytes:
            while not data:
                if (chunk := next(chunks, None)) is None:
                    raise UnavailableError("the download ended early")
                data = memoryview(chunk)
            piece, data = data[:nbytes], data[nbytes:]
            nbytes -= len(piece)
            yield piece

    return list(map(pieces, sizes))


def counter(progress: Progress | None, total: int) -> Callable[[int], None]:
    """Call the result with the size of each piece that is done."""
    done, lock = 0, threading.Lock()

    def advance(nbytes: int) -> None:
        nonlocal done
        if progress:
            with lock:
                done = min(done + nbytes, total)  # an upload that never reached the server starts again
                progress(done, total)

    return advance
