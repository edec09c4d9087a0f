"""One snapshot of the store into files.

It is a single download, which the server keeps at one moment for as long as it lasts, written as it arrives.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tensorhold._arrays import mappings as _mappings
from tensorhold._calls import requests as _requests
from tensorhold._calls.downloads import chunks, read_head
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, UnavailableError, attempt, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.sizes import parse_size
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.spec import make_spec
from tensorhold._files import formats
from tensorhold._files.entries import Outgoing, Progress, Transfer
from tensorhold._files.paths import as_path
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb

_METHOD = wire.METHODS["CopyToHost"]
_PIECE_BYTES = 16 << 20


def save(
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
    def transfer(transport: Transport) -> Transfer:
        with transport.open(_METHOD, request.SerializeToString()) as exchange, ExitStack() as stack:
            head = read_head(exchange, _METHOD)
            if not head.tensors:
                raise _nothing_under(prefix)
            sizes = [spec.nbytes for spec in head.specs]
            if head.loan is None:
                arrays = _streamed(stack.enter_context(closing(chunks(exchange, _METHOD, head))), sizes)
            else:
                arrays = _lent(stack.enter_context(_mappings.borrowed(head.loan, exchange.fds)), sizes)
            tensors = []
            for info, sent, pieces in zip(head.tensors, head.specs, _reported(arrays, sizes, progress), strict=True):
                layout = request.layout or parse_spec(info.spec).logical().layout
                spec = make_spec(sent.dtype, sent.shape, layout)
                tensors.append(Outgoing(info.name[len(prefix) :], spec, dict(info.metadata), pieces))
            write(file, tensors)
        names = list(dict.fromkeys(info.name for info in head.tensors))
        return Transfer(names, sum(sizes), head.version)

    file = as_path(path)
    with attempt("save", str(file)):
        write = _writer(file, max_shard_size)
        request = _request(connection, file, _requests.text(prefix, "a prefix"), name, dtype, if_version)
        return connection.run(transfer, repeatable=True)


def _writer(path: Path, max_shard_size: int | str | None) -> Callable[[Path, Sequence[Outgoing]], None]:
    write: Callable[..., None] = formats.writer(path).write
    if max_shard_size is None:
        return write
    if formats.index_name(path) is None:
        raise InvalidArgumentError(f"shards need an index: give a path that ends in {formats.INDEX_SUFFIX}")
    return partial(write, shard_bytes=parse_size(str(max_shard_size)))


@_requests.builder
def _request(
    connection: Connection, path: Path, prefix: str, name: str | None, dtype: Any, if_version: int | None
) -> pb.CopyToHostRequest:
    one = None if name is None else _requests.ref(prefix + _requests.text(name))
    if not formats.has_suffix(path, (".npy", ".binaryproto")):
        return _requests.download(prefix if one is None else one, dtype, if_version=if_version)
    if not (found := connection.call("List", pb.ListRequest(prefix=None if one else prefix, tensor=one)).tensors):
        raise _nothing_under(prefix)
    if len(found) > 1:
        raise InvalidArgumentError(
            f"the format holds one tensor, and there are more: {quote(found[0].name)}, {quote(found[1].name)}. "
            "Name one, or save them as .safetensors or .npz"
        )
    (info,) = found
    request = _requests.download([info.name], dtype, if_version=if_version)
    if formats.has_suffix(path, ".binaryproto"):
        if layout := formats.writer(path).layout_for(parse_spec(info.spec)):
            request.layout = layout
        if info.has_diff:
            request.tensors.append(_requests.ref(info.name, diff=True))
    return request


def _nothing_under(prefix: str) -> NotFoundError:
    return NotFoundError(f"no tensor's name starts with {quote(prefix)}" if prefix else "the store is empty")


def _lent(places: Sequence[tuple[_mappings.Mapping, int]], sizes: Sequence[int]) -> list[Iterator[memoryview]]:
    def pieces(place: tuple[_mappings.Mapping, int], nbytes: int) -> Iterator[memoryview]:
        memory = place[0].array(place[1], UINT8, (nbytes,), "numpy").data
        return (memory[start : start + _PIECE_BYTES] for start in range(0, nbytes, _PIECE_BYTES))

    return list(map(pieces, places, sizes))


def _streamed(arriving: Iterator[wire.Bytes], sizes: Sequence[int]) -> list[Iterator[memoryview]]:
    data = memoryview(b"")

    def pieces(nbytes: int) -> Iterator[memoryview]:
        nonlocal data
        while nbytes:
            while not data:
                if (chunk := next(arriving, None)) is None:
                    raise UnavailableError("the download ended early")
                data = memoryview(chunk)
            piece, data = data[:nbytes], data[nbytes:]
            nbytes -= len(piece)
            yield piece

    return list(map(pieces, sizes))


def _reported(
    arrays: list[Iterator[memoryview]], sizes: Sequence[int], progress: Progress | None
) -> list[Iterator[memoryview]]:
    if progress is None:
        return arrays
    done, total = 0, sum(sizes)

    def counted(pieces: Iterator[memoryview]) -> Iterator[memoryview]:
        nonlocal done
        for piece in pieces:
            yield piece
            done += len(piece)
            progress(done, total)

    return list(map(counted, arrays))
