"""Tensors just as they are stored, on their way out of a server or into one. It blocks, and holds a few MiB of them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorhold._arrays.sources import Source
from tensorhold._calls import downloads, requests
from tensorhold._calls.pieces import Progress, counter, split
from tensorhold._calls.uploads import Upload
from tensorhold._common import limits
from tensorhold._common.errors import TensorholdError, UnavailableError, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.tensor.dtypes import UINT8, Array
from tensorhold._common.tensor.spec import make_spec
from tensorhold._drivers.blocking import run
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo, TensorRef
from tensorhold.v1.verbatim_pb2 import (
    OpenSnapshotRequest,
    OpenSnapshotResponse,
    ReadSnapshotRequest,
    Stored,
    VerbatimUpload,
)

_OPEN, _READ = wire.METHODS["OpenSnapshot"], wire.METHODS["ReadSnapshot"]
_READ_BYTES = 8 << 20


class Contents(Source):
    """The bytes of one buffer. Tensors that share memory have the same one of these. It can be read only once."""

    __slots__ = ("_pieces", "failure", "report", "spec")

    def __init__(self, nbytes: int, pieces: Iterable[memoryview]) -> None:
        self.spec = make_spec(UINT8, (nbytes,))
        self.failure: TensorholdError | None = None  # of its source, if that could not be read
        self.report: Callable[[int], None] = lambda nbytes: None
        self._pieces: Iterable[memoryview] | None = pieces

    def pieces(self) -> Iterator[memoryview]:
        pieces, self._pieces = self._pieces, None
        if pieces is None:
            raise UnavailableError("the connection was lost during the transfer")
        try:
            for piece in pieces:
                yield piece
                self.report(len(piece))
        except TensorholdError as error:
            self.failure = error
            raise

    def fill(self, out: Array) -> None:
        start = 0
        for piece in self.pieces():
            out[start : (start := start + len(piece))] = piece


class StoredTensor(NamedTuple):
    info: TensorInfo
    parts: Sequence[Contents]  # its data, and its diff if it has one


class Moment(NamedTuple):
    """Tensors as they all were at one version. Read their contents in the order in which each first appears."""

    version: int
    tensors: Sequence[StoredTensor]
    left_out: Sequence[str]

    def contents(self) -> list[Contents]:
        return list(dict.fromkeys(part for tensor in self.tensors for part in tensor.parts))

    def report_to(self, progress: Progress | None) -> None:
        contents = self.contents()
        advance = counter(progress, sum(each.spec.nbytes for each in contents))
        for each in contents:
            each.report = advance


@contextmanager
def download(connection: Connection, prefix: str, *, transient: bool) -> Iterator[Moment]:
    """The server keeps that moment for as long as the block lasts. Owned tensors are always left out."""
    request = requests.builder(OpenSnapshotRequest)(prefix=prefix, transient=transient).SerializeToString()

    async def begin(transport: Transport, deadline: float) -> tuple[Exchange, OpenSnapshotResponse]:
        exchange, opened = await transport.open(_OPEN, request, deadline, waits=math.inf), OpenSnapshotResponse()
        try:
            while not opened.snapshot:
                if (page := await exchange.receive()) is None:
                    raise UnavailableError("the server ended the call early")
                opened.MergeFrom(wire.decode(OpenSnapshotResponse, page))
        except BaseException:
            exchange.__exit__()
            raise
        return exchange, opened

    exchange, opened = run(connection.run(begin, repeatable=True))
    with exchange:
        sizes = {at: parse_spec(info.spec).nbytes for info in opened.tensors for at in info.arrays}
        chunks = _chunks(connection, opened.snapshot, sum(sizes.values()))
        contents = list(map(Contents, sizes.values(), split(chunks, sizes.values())))
        tensors = [StoredTensor(info, [contents[at] for at in info.arrays]) for info in opened.tensors if info.arrays]
        yield Moment(opened.version, tensors, [info.name for info in opened.tensors if not info.arrays])


def _chunks(connection: Connection, snapshot: bytes, nbytes: int) -> Iterator[memoryview]:
    async def fetch(transport: Transport, deadline: float) -> memoryview:
        with await transport.open(_READ, request.SerializeToString(), deadline) as exchange:
            head = await downloads.read_head(exchange, _READ)
            return memoryview((await downloads.copied(exchange, _READ, head)).arrays[0])

    for offset in range(0, nbytes, _READ_BYTES):
        request = ReadSnapshotRequest(snapshot=snapshot, offset=offset, nbytes=min(nbytes - offset, _READ_BYTES))
        try:
            yield run(connection.attempt(fetch, repeatable=True, until=0))
        except TensorholdError as error:
            raise type(error)(f"cannot read from {connection.endpoint.address}: {error}") from None


def upload(connection: Connection, tensors: Sequence[StoredTensor], device: str | None = None) -> int:
    """Store the tensors, in one commit unless they are too many for one. Returns the version of the last.

    Each goes to `device` if one is given, else to its own if the server has that, and else to the server's default.
    """
    devices = _devices(connection, {tensor.info.device for tensor in tensors}, device)
    homes: dict[Contents, TensorRef] = {}  # of what earlier commits have stored
    version = done = 0
    for batch in _batches(tensors):
        request, places = Upload(pb.CopyFromHostRequest(verbatim=VerbatimUpload()), ""), dict[Contents, int]()
        arrays = [(info, bool(diff), part) for info, parts in batch for diff, part in enumerate(parts)]
        for position, (info, diff, part) in enumerate(arrays):
            source = homes.get(part) or (part if (first := places.setdefault(part, position)) == position else first)
            if diff:
                request.declare(info.name, source, diff=True)
            else:
                request.declare(info.name, source, stored=_stored(info, devices[info.device]), metadata=info.metadata)
        try:
            version = run(request.send(connection, in_order=True)).version
        except TensorholdError as error:
            # An upload whose source failed never reached its commit, so its outcome is not in doubt.
            cause = next((part.failure for part in places if part.failure), error)
            if done:
                cause.args = (f"{cause}. The {done:,} tensors before {quote(batch[0].info.name)} were stored",)
            raise cause from None
        if (done := done + len(batch)) < len(tensors):
            for info, diff, part in arrays:
                if part not in homes or not info.HasField("ttl_seconds"):  # one with a ttl may be gone too soon
                    homes[part] = TensorRef(name=info.name, diff=diff, if_version=version)
    return version


def _devices(connection: Connection, own: set[str], chosen: str | None) -> dict[str, str]:
    if chosen is not None:
        return dict.fromkeys(own, requests.device_name(chosen) or "")
    served = [device.name for device in run(connection.call("Info", pb.InfoRequest())).devices]
    for lacking in sorted(own.difference(served)):
        warnings.warn(f"the server has no {lacking}, so the tensors from there go to {served[0]}", stacklevel=2)
    return {name: name if name in served else served[0] for name in own}


def _batches(tensors: Iterable[StoredTensor]) -> Iterator[list[StoredTensor]]:
    batch: list[StoredTensor] = []
    room = limits.BATCH_TENSORS
    for tensor in tensors:
        if len(tensor.parts) > room:
            yield batch
            batch, room = [], limits.BATCH_TENSORS
        batch.append(tensor)
        room -= len(tensor.parts)
    if batch:
        yield batch


def _stored(info: TensorInfo, device: str) -> Stored:
    stored = Stored(
        spec=info.spec, device=device, live=info.live, transient=info.transient, written_micros=info.written_micros
    )
    if info.HasField("ttl_seconds"):
        stored.ttl_seconds = max(info.ttl_seconds, 1e-3)  # one that was just about to expire had none left
    return stored
