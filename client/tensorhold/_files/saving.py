"""One snapshot of the store into files.

It is a single download, which the server keeps at one moment for as long as it lasts, written as it arrives.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tensorhold._arrays import mappings
from tensorhold._calls import downloads, requests
from tensorhold._calls.downloads import COPY_TO_HOST, Head
from tensorhold._calls.pieces import Progress, counter, split
from tensorhold._calls.results import group_version
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, attempt, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.sizes import parse_size
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.spec import make_spec
from tensorhold._drivers.effects import Offload, check_cancelled
from tensorhold._files import formats
from tensorhold._files.entries import Outgoing, Transfer
from tensorhold._files.paths import as_path
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb

_PIECE_BYTES = 16 << 20


async def save(
    connection: Connection,
    path: str | os.PathLike[str],
    *,
    prefix: str = "",
    name: str | None = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    if_version: int | None = None,
    progress: Progress | None = None,
) -> Transfer:
    async def transfer(transport: Transport, deadline: float) -> Transfer:
        with await downloads.ask(transport, request, deadline, in_order=True) as exchange:
            head = await downloads.read_head(exchange, COPY_TO_HOST)
            if not head.tensors:
                raise _nothing_under(prefix)
            await Offload(partial(write_out, exchange, head), exchange.interrupt)
        names = list(dict.fromkeys(info.name for info in head.tensors))
        return Transfer(names, wire.total_bytes(head.specs), group_version(head.tensors, head.version))

    def write_out(exchange: Exchange, head: Head) -> None:
        sizes, tensors = [spec.nbytes for spec in head.specs], []
        with ExitStack() as stack:
            if head.loan is None:
                arrays = split(stack.enter_context(closing(downloads.chunks(exchange, COPY_TO_HOST, head))), sizes)
            else:
                arrays = _lent(stack.enter_context(mappings.borrowed(head.loan, exchange.fds)), sizes)
            report = counter(progress, sum(sizes))
            for info, sent, array in zip(head.tensors, head.specs, arrays, strict=True):
                layout = request.layout or parse_spec(info.spec).logical().layout
                spec = make_spec(sent.dtype, sent.shape, layout)
                tensors.append(Outgoing(info.name[len(prefix) :], spec, dict(info.metadata), _reported(array, report)))
            write(file, tensors)

    file = as_path(path)
    with attempt("save", str(file)):
        write = await Offload(partial(_writer, file, max_shard_size))
        request = await _request(connection, file, requests.text(prefix, "a prefix"), name, dtype, if_version)
        return await connection.run(transfer, repeatable=True)


def _writer(path: Path, max_shard_size: int | str | None) -> Callable[[Path, Sequence[Outgoing]], None]:
    write: Callable[..., None] = formats.writer(path).write
    if max_shard_size is None:
        return write
    if formats.index_name(path) is None:
        raise InvalidArgumentError(f"shards need an index: give a path that ends in {formats.INDEX_SUFFIX}")
    return partial(write, shard_bytes=parse_size(str(max_shard_size)))


async def _request(
    connection: Connection, path: Path, prefix: str, name: str | None, dtype: Any, if_version: int | None
) -> pb.CopyToHostRequest:
    one = None if name is None else requests.ref(prefix + requests.text(name))
    if not formats.has_suffix(path, (".npy", ".binaryproto")):
        return requests.download(prefix if one is None else one, dtype, if_version=if_version)
    listing = pb.ListRequest(tensor=one) if one else requests.listing(prefix)
    if not (found := (await connection.call("List", listing)).tensors):
        raise _nothing_under(prefix)
    if len(found) > 1:
        raise InvalidArgumentError(
            f"the format holds one tensor, and there are more: {quote(found[0].name)}, {quote(found[1].name)}. "
            "Name one, or save them as .safetensors or .npz"
        )
    (info,) = found
    request = requests.download([info.name], dtype, if_version=if_version)
    if formats.has_suffix(path, ".binaryproto"):
        if layout := formats.writer(path).layout_for(parse_spec(info.spec)):
            request.layout = layout
        if info.has_diff:
            request.tensors.append(requests.ref(info.name, diff=True))
    return request


def _nothing_under(prefix: str) -> NotFoundError:
    return NotFoundError(f"no tensor's name starts with {quote(prefix)}" if prefix else "the store is empty")


def _lent(places: Sequence[tuple[mappings.Mapping, int]], sizes: Sequence[int]) -> list[Iterator[memoryview]]:
    def pieces(place: tuple[mappings.Mapping, int], nbytes: int) -> Iterator[memoryview]:
        memory = place[0].array(place[1], UINT8, (nbytes,), "numpy").data
        return (memory[start : start + _PIECE_BYTES] for start in range(0, nbytes, _PIECE_BYTES))

    return list(map(pieces, places, sizes))


def _reported(array: Iterator[memoryview], report: Callable[[int], None]) -> Iterator[memoryview]:
    for piece in array:
        yield piece
        check_cancelled()
        report(len(piece))
