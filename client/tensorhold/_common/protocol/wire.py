"""The RPCs, and their messages as bytes. Bulk data is cut and joined here without passing through protobuf."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message

from tensorhold._common.errors import DiskFullError, InvalidArgumentError, NotWrittenError
from tensorhold.v1 import store_pb2

Item = TypeVar("Item")
Kind = TypeVar("Kind", bound=Message)
Bytes: TypeAlias = bytes | memoryview
Stream: TypeAlias = Generator[bytes, None, bytes]
"""Yields a call's messages and returns the last, so that the sender can mark it without waiting."""

CHUNK_BYTES = 1 << 20
LEND_ABOVE = 256 << 10  # bytes: on the local socket, less is sooner sent than mapped
RAW_ABOVE = 32 << 10  # bytes: on the data port, less is sooner copied into a message than sent after one
_PAGE_BYTES = 256 << 10  # of descriptions or names, which an event loop can parse without a noticeable stall
_WORTH_NOT_COPYING = 8 << 10
_DATA_FIELD = 15  # in each message that has one
_DATA_TAG = _DATA_FIELD << 3 | 2

NOT_RUN_TRAILER = "tensorhold-not-run"  # on a gRPC call that the server refused before it did anything
# The trailers of the errors that share their status with another.
ERROR_TRAILERS = {DiskFullError: "tensorhold-disk-full", NotWrittenError: "tensorhold-not-written"}

SERVICE = store_pb2.DESCRIPTOR.services_by_name["TensorStoreService"]


class Method(NamedTuple):
    name: str
    number: int  # its place in the service, which names it on the local socket
    request: type[Any]
    response: type[Any]
    uploads: bool
    streams: bool
    repeatable: bool


METHODS = {
    method.name: Method(
        method.name,
        method.index,
        message_factory.GetMessageClass(method.input_type),
        message_factory.GetMessageClass(method.output_type),
        method.client_streaming,
        method.server_streaming,
        method.GetOptions().idempotency_level != descriptor_pb2.MethodOptions.IDEMPOTENCY_UNKNOWN,
    )
    for method in SERVICE.methods
}


def decode(kind: type[Kind], raw: Bytes) -> Kind:
    try:
        return kind.FromString(raw)  # type: ignore[arg-type]  # it takes any buffer
    except DecodeError as error:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.name}: {error}") from None


def decode_with_data(kind: type[Kind], raw: Bytes) -> tuple[Kind, Bytes]:
    """A message and its `data`, which is not copied if it is large and comes first, as `stream` puts it."""
    message: Any
    if len(raw) > _WORTH_NOT_COPYING and raw[0] == _DATA_TAG:
        length = 0
        for place, byte in enumerate(raw[1:5]):
            length |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                end = place + 2 + length
                if end <= len(raw):
                    view = memoryview(raw)
                    message = decode(kind, view[end:])
                    if message.ByteSize() == len(raw) - end:  # or an empty `data` follows, and the last one counts
                        return message, message.data or view[place + 2 : end]
                break
    message = decode(kind, raw)
    return message, message.data


@lru_cache(maxsize=1024)
def field_header(number: int, nbytes: int) -> bytes:
    """What comes before a field of that many bytes."""
    header = bytearray((number << 3 | 2,))
    while nbytes > 0x7F:
        header.append(nbytes & 0x7F | 0x80)
        nbytes >>= 7
    return bytes((*header, nbytes))


def nested(number: int, message: bytes) -> bytes:
    """A serialized message as field `number`, up to 15, of another. Serialized messages merge when joined."""
    return field_header(number, len(message)) + message


def with_data(pieces: Iterable[Bytes], nbytes: int, rest: bytes) -> bytes:
    """One message: `nbytes` of data from `pieces`, and the serialized fields in `rest`."""
    return b"".join((field_header(_DATA_FIELD, nbytes), *pieces, rest)) if nbytes else rest


def stream(heads: Sequence[bytes], pieces: Iterable[Bytes], nbytes: int, tail: bytes = b"") -> Stream:
    """The messages `heads`, then `nbytes` of data from `pieces`, in as few messages as will do.

    The last head shares a message with the first chunk, and `tail` with the last.
    """
    yield from heads[:-1]
    head = heads[-1]
    chunk: list[Bytes] = []
    room = CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room and nbytes > CHUNK_BYTES:
            piece = memoryview(piece)
            yield with_data([*chunk, piece[:room]], CHUNK_BYTES, head)
            piece, head, chunk, room, nbytes = piece[room:], b"", [], CHUNK_BYTES, nbytes - CHUNK_BYTES
        chunk.append(piece)
        room -= len(piece)
    return with_data(chunk, nbytes, head + tail)


def each(messages: Stream) -> Iterator[bytes]:
    """All of a stream's messages, for a sender that does not mark the last."""
    yield (yield from messages)


def pages(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Cut a list that would overflow one message. There is always a page, perhaps an empty one."""
    page: list[Item] = []
    room = _PAGE_BYTES
    for item in items:
        if room < 0:
            yield page
            page, room = [], _PAGE_BYTES
        page.append(item)
        room -= size_of(item)
    yield page


def joined_pages(fields: list[bytes]) -> list[bytes]:
    """Serialized fields, in as few messages as will hold them."""
    whole = b"".join(fields)
    return [whole] if len(whole) <= _PAGE_BYTES else list(map(b"".join, pages(fields, len)))


def batches(pieces: Iterable[Bytes]) -> Iterator[list[Bytes]]:
    """Groups of about a chunk, so that small pieces share a system call, and few that are made on demand are held."""
    batch: list[Bytes] = []
    room = CHUNK_BYTES
    for piece in pieces:
        batch.append(piece)
        if (room := room - len(piece)) <= 0:
            yield batch
            batch, room = [], CHUNK_BYTES
    yield batch


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Target = TypeVar("Target", bound=Sized)
_NBYTES = attrgetter("nbytes")


def total_bytes(items: Iterable[Sized]) -> int:
    return sum(map(_NBYTES, items))


class ScatterWriter(Generic[Target]):
    """Deals a stream's data out to its targets, through `write(target, start, piece)`."""

    __slots__ = ("_missing", "_room", "_target", "_targets", "_total", "_write")
    _target: Target

    def __init__(self, targets: Sequence[Target], write: Callable[[Target, int, memoryview], None]) -> None:
        self._total = self._missing = total_bytes(targets)
        self._targets, self._write, self._room = iter(targets), write, 0

    def feed(self, data: Bytes) -> None:
        self._missing -= len(data)
        if self._missing < 0:
            raise InvalidArgumentError(f"more data came than the {self._total} bytes that were declared")
        rest, room = memoryview(data), self._room
        while rest:
            while not room:
                self._target = next(self._targets)
                room = self._target.nbytes
            piece, rest = rest[:room], rest[room:]
            self._write(self._target, self._target.nbytes - room, piece)
            room -= len(piece)
        self._room = room

    def finish(self) -> None:
        if self._missing:
            raise InvalidArgumentError(f"only {self._total - self._missing} of the {self._total} bytes declared came")
