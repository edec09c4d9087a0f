"""The bytes of the commit log: numbered files of frames, each frame the records that one sync made durable.

Only the last frame can have been torn by a crash, since no frame is begun before the one ahead of it is synced.
So a bad frame with another after it is damage. Files are filled with zeros ahead of their frames.
"""

import enum
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from tensorhold._common.protocol.wire import Bytes

LOG_FILE = re.compile(r"tensorhold-([0-9a-f]{16})\.log")

FRAME = struct.Struct("<QQQQ")  # the file's number, the frame's offset, its body's length and its checksum
RECORD = struct.Struct("<BQII")  # kind, version, and the lengths of its head and its blob
_NUMBER = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
_READ_BYTES = 1 << 20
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
    bodies: list[range]  # where each lies in the file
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


def scan(file: BinaryIO, number: int) -> Scan:
    """The whole frames of one file. A torn last frame is left out.

    The file is read, and not mapped, since a bad sector in a mapping would kill the process.
    """
    size = file.seek(0, os.SEEK_END)
    bodies: list[range] = []
    last = offset = file.seek(0)
    try:
        while True:
            start = offset + FRAME.size
            if start > size:
                return Scan(bodies, last, offset, False, f"is cut short at byte {size}")
            *place, length, checksum = FRAME.unpack(file.read(FRAME.size))
            if place != [number, offset]:
                break
            if start + length > size:
                return Scan(bodies, last, offset, False, f"is cut short, or damaged at byte {offset}")
            digest = xxh3_64(seed=number ^ offset)
            for done in range(0, length, _READ_BYTES):
                digest.update(file.read(min(length - done, _READ_BYTES)))
            if digest.intdigest() != checksum:
                break
            if not length:
                return Scan(bodies, offset, start, True)
            bodies.append(range(start, start + length))
            last, offset = offset, start + length
        if has_frame(file, number, offset + 1):
            return Scan(bodies, last, offset, False, f"is damaged at byte {offset}, ahead of later commits")
    except OSError as error:
        return Scan(bodies, last, offset, False, f"cannot be read beyond byte {offset}: {error.strerror}")
    return Scan(bodies, last, offset, False)


def has_frame(file: BinaryIO, number: int, offset: int = 0) -> bool:
    """Whether any frame was begun from that offset on. Only a real one stands at the offset that it states."""
    for start in range(offset, file.seek(0, os.SEEK_END), _READ_BYTES):
        file.seek(start)
        piece, at = file.read(_READ_BYTES + _PLACE.size), -1  # Pieces overlap, so that a frame's start is whole in one.
        while (at := piece.find(_NUMBER.pack(number), at + 1)) >= 0:
            if piece.startswith(_PLACE.pack(number, start + at), at):
                return True
    return False


def read_body(file: BinaryIO, body: range) -> memoryview:
    file.seek(body.start)
    return memoryview(file.read(len(body)))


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
