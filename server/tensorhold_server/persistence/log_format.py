"""The bytes of the commit log: numbered files of frames, each frame the records that one sync made durable.

Only the last frame can have been torn by a crash, since no frame is begun before the one ahead of it is synced.
So a bad frame with another after it is damage. Files are filled with zeros ahead of their frames.
"""

import enum
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from tensorhold._common.protocol.wire import Bytes

LOG_FILE = re.compile(r"tensorhold-([0-9a-f]{16})\.log")

FRAME = struct.Struct("<QQQQ")  # the file's number, the frame's offset, its body's length and its checksum
RECORD = struct.Struct("<BQII")  # kind, version, and the lengths of its head and its blob
_NUMBER = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
_DEFLATED = 0x80
_DEFLATE_FROM = 64 << 10  # bytes of head, so that even a vast delete fits in the room kept for deletes


class Kind(enum.IntEnum):
    VALUES = 1  # names take new values, or are deleted
    REQUEST = 2  # a name takes the result of an operation, which is run again
    FILE = 3  # a data file that the same commit refers to
    FREED = 4  # data files whose contents no longer matter after this commit


class LogRecord(NamedTuple):
    kind: int
    head: Bytes  # JSON
    blob: Bytes = b""

    @property
    def nbytes(self) -> int:
        return RECORD.size + len(self.head) + len(self.blob)


class Scan(NamedTuple):
    bodies: list[memoryview]
    last: int  # where the last whole frame starts
    end: int  # and where it ends
    sealed: bool  # whether the log goes on in the next file
    damage: str = ""  # what is wrong with the file after those frames


def log_name(number: int) -> str:
    return f"tensorhold-{number:016x}.log"


def make_record(kind: Kind, head: str, blob: bytes = b"") -> LogRecord:
    text = head.encode()
    return (
        LogRecord(kind, text, blob)
        if len(text) < _DEFLATE_FROM
        else LogRecord(kind | _DEFLATED, zlib.compress(text), blob)
    )


def encode_frame(number: int, offset: int, records: Iterable[tuple[int, LogRecord]]) -> bytes:
    """Each record comes with its commit's version. A frame with none seals its file."""
    parts: list[Bytes] = []
    for version, record in records:
        head, blob = record.head, record.blob
        parts += RECORD.pack(record.kind, version, len(head), len(blob)), head, blob
    body = b"".join(parts)
    return FRAME.pack(number, offset, len(body), xxh3_64_intdigest(body, number ^ offset)) + body


def scan(content: bytes | mmap, number: int) -> Scan:
    """The whole frames of one file. A torn last frame is left out."""
    view = memoryview(content)
    bodies: list[memoryview] = []
    last = offset = 0
    while True:
        start = offset + FRAME.size
        if start > len(view):
            return Scan(bodies, last, offset, False, f"is cut short at byte {len(view)}")
        *place, length, checksum = FRAME.unpack_from(view, offset)
        if place != [number, offset]:
            break
        if start + length > len(view):
            return Scan(bodies, last, offset, False, f"is cut short, or damaged at byte {offset}")
        body = view[start : start + length]
        if xxh3_64_intdigest(body, number ^ offset) != checksum:
            break
        if not length:
            return Scan(bodies, offset, start, True)
        bodies.append(body)
        last, offset = offset, start + length
    if has_frame(content, number, offset + 1):
        return Scan(bodies, last, offset, False, f"is damaged at byte {offset}, ahead of later commits")
    return Scan(bodies, last, offset, False)


def has_frame(content: bytes | mmap, number: int, offset: int = 0) -> bool:
    """Whether any frame was begun from that offset on. Only a real one stands at the offset that it states."""
    while (offset := content.find(_NUMBER.pack(number), offset)) >= 0:
        if content[offset : offset + _PLACE.size] == _PLACE.pack(number, offset):
            return True
        offset += 1
    return False


def records(body: memoryview) -> Iterator[tuple[int, LogRecord]]:
    """Those of one frame, with their versions. Raises ValueError if it is not as `encode_frame` made it."""
    offset = 0
    while offset < len(body):
        try:
            kind, version, head_bytes, blob_bytes = RECORD.unpack_from(body, offset)
            head, offset = offset + RECORD.size, offset + RECORD.size + head_bytes + blob_bytes
            if offset > len(body):
                raise ValueError("a record is longer than its frame")
            text = body[head : head + head_bytes]
            found = zlib.decompress(text) if kind & _DEFLATED else text
        except (struct.error, zlib.error) as error:
            raise ValueError(error) from None
        yield version, LogRecord(Kind(kind & ~_DEFLATED), found, body[head + head_bytes : offset])
