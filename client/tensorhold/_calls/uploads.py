"""CopyFromHost: one copy straight into store memory on the same host, and a stream of chunks otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from tensorhold._api.handle import Handle
from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings as _mappings
from tensorhold._arrays.gpu_mappings import GpuMapping
from tensorhold._arrays.sources import GpuSource, HostSource, Source, as_source, on_host
from tensorhold._calls import operands as _operands
from tensorhold._calls import ownership as _ownership
from tensorhold._calls import requests as _requests
from tensorhold._calls.requests import Life, builder
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol import limits, wire
from tensorhold._common.protocol.framing import LAST
from tensorhold._common.protocol.messages import if_version, spec_message
from tensorhold._common.system import parallel
from tensorhold._common.tensor.changes import Changes
from tensorhold._common.tensor.dtypes import UINT8, Array, DType, as_dtype, is_number, to_stored_only
from tensorhold._common.tensor.spec import Shape
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold._transport.unix import LocalTransport
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorRef

Request: TypeAlias = pb.CopyFromHostRequest

METHOD = wire.METHODS["CopyFromHost"]
COMMIT = pb.CopyFromHostRequest(commit=True).SerializeToString()

_ARRAYS_A_MESSAGE = 2000
_NO_LIFE = Life()
_METADATA_A_MESSAGE = 256 << 10  # bytes


class Upload:
    """The arrays of one CopyFromHost. Declare them, then `send`."""

    __slots__ = ("_device", "_metadata_bytes", "_on_gpu", "_owned", "_requests", "_sources")

    def __init__(self, first: Request, device: str, owned: bool = False) -> None:
        self._requests, self._device, self._owned = [first], device, owned
        self._sources: list[Source] = []
        self._on_gpu: list[_gpu.GpuArray] = []
        self._metadata_bytes = 0  # of the arrays in the last request

    @property
    def has_metadata(self) -> bool:
        """Whether it gives its new values metadata."""
        return bool(self._requests[0].put.attributes.metadata)

    def declare(self, name: str, source: Source | TensorRef | int, **fields: Any) -> None:
        """An integer is the position of an earlier array, whose bytes this one shares."""
        arrays = self._requests[-1].arrays
        if len(arrays) == _ARRAYS_A_MESSAGE or self._metadata_bytes > _METADATA_A_MESSAGE:
            self._requests.append(pb.CopyFromHostRequest())
            arrays, self._metadata_bytes = self._requests[-1].arrays, 0
        if isinstance(source, int):
            arrays.add(name=name, same_as=source, **fields)
        elif isinstance(source, TensorRef):
            arrays.add(name=name, source=source, **fields)
        else:
            arrays.add(name=name, spec=spec_message(source.spec), **fields)
            self._sources.append(source)
            if isinstance(source, GpuSource):
                self._on_gpu.append(source.array)
        if fields.get("metadata"):
            self._metadata_bytes += arrays[-1].ByteSize()

    def send(self, connection: Connection) -> pb.CopyFromHostResponse:
        heads = [request.SerializeToString() for request in self._requests]
        sources, owned = self._sources, self._owned
        nbytes = sum([source.spec.nbytes for source in sources])
        if self._on_gpu:
            _gpu.synchronize(self._on_gpu)

        def transfer(transport: Transport) -> wire.Bytes | None:
            if nbytes > wire.LEND_ABOVE and isinstance(transport, LocalTransport):
                return self._copy_into_loan(transport, heads, self._lender(connection.server), nbytes)
            pieces = (piece for source in sources for piece in source.pieces())
            with transport.open(METHOD, wire.stream(heads, pieces, nbytes, COMMIT), owned=owned) as exchange:
                return exchange.receive()

        response = wire.decode(pb.CopyFromHostResponse, connection.run(transfer, repeatable=False) or b"")
        if owned:
            _ownership.keep_alive(connection)
        return response

    def _lender(self, server: pb.InfoResponse) -> str:
        """The device whose memory to borrow: a GPU only if some array lies on it, since a context is costly."""
        name = self._device or server.devices[0].name
        uuid = next((device.gpu_uuid for device in server.devices if device.name == name), b"")
        if self._on_gpu and (gpu := _gpu.find(uuid)) and any(array.ordinal == gpu.ordinal for array in self._on_gpu):
            return name
        return "cpu"

    def _copy_into_loan(
        self, transport: LocalTransport, heads: list[bytes], device: str, nbytes: int
    ) -> wire.Bytes | None:
        asking = wire.stream(heads, (), 0, pb.CopyFromHostRequest(lend_on=device).SerializeToString())
        with transport.begin(METHOD, asking, owned=self._owned) as exchange:
            loan = wire.decode(pb.CopyFromHostResponse, exchange.receive() or b"").loan
            with _mappings.borrowed(loan, exchange.fds) as places:
                if loan.HasField("window"):
                    _pour(self._sources, _mappings.window_turns(loan, places, exchange, nbytes, filling=True))
                else:
                    _fill(self._sources, places)
            exchange.send(LAST, COMMIT)
            return exchange.receive()


def _fill(sources: Sequence[Source], places: Sequence[tuple[_mappings.Mapping, int]]) -> None:
    def fill(position: int) -> None:
        source, (mapping, offset) = sources[position], places[position]
        source.fill(mapping.array(offset, source.spec.dtype, source.spec.shape, "numpy"))

    first, _ = places[0]
    if not isinstance(first, GpuMapping):
        parallel.run_by_size(fill, [source.spec.nbytes for source in sources])
        return
    for source, (mapping, offset) in zip(sources, places, strict=True):
        _start_filling(cast(GpuMapping, mapping), offset, source)
    first.gpu.synchronize()


def _start_filling(mapping: GpuMapping, offset: int, source: Source) -> None:
    if isinstance(source, GpuSource) and source.array.ordinal == mapping.gpu.ordinal:  # no other may touch a mapping
        mapping.start_copy(offset, source.array)
        return
    for piece in source.pieces():
        mapping.start_upload(offset, np.frombuffer(piece, UINT8))
        offset += len(piece)


def _pour(sources: Sequence[Source], slots: Iterator[Array]) -> None:
    room: Array = np.empty(0, UINT8)
    for source in sources:
        for piece in source.pieces():
            while piece:
                room = room if len(room) else next(slots)
                count = min(len(piece), len(room))
                parallel.copy_bytes(room[:count], piece[:count])
                room, piece = room[count:], piece[count:]
    next(slots, None)  # hands over the last


@builder
def putting(life: Life, device: Any, live: bool, store_as: str | None, dtype: Any, **batch: Any) -> Upload:
    """An upload of new values, with no arrays yet."""
    device = _requests.device_name(device)
    code = None if dtype is None or not is_number(as_dtype(dtype)) else _requests.cast_code(dtype)
    put = None
    if device or live or store_as or code or batch or life != _NO_LIFE:
        put = pb.CopyFromHostRequest.Put(
            device=device, live=live, attributes=life.message(), store_as=store_as, dtype=code, **batch
        )
    return Upload(pb.CopyFromHostRequest(put=put), device or "", life.owned)


@builder
def declare_one(
    connection: Connection,
    upload: Upload,
    name: str,
    array: Any,
    dtype: Any,
    layout: str | None,
    shape: Any,
    if_version: int | None,
) -> None:
    with attempt("put", _requests.text(name)):
        shape = None if shape is None else _requests.parse_shape(shape)
        if isinstance(array, Handle):
            _declare_tensor(connection, upload, name, array, dtype, layout, shape, if_version)
        else:
            upload.declare(name, _new_source(array, dtype), layout=layout, shape=shape, if_version=if_version)


@builder
def declare_many(
    connection: Connection,
    upload: Upload,
    arrays: Mapping[str, Any],
    dtype: Any,
    layout: str | Mapping[str, str] | None,
) -> None:
    if len(arrays) > limits.BATCH_TENSORS:
        raise InvalidArgumentError(f"a batch has at most {limits.BATCH_TENSORS} tensors, not {len(arrays)}")
    first_of: dict[object, int] = {}
    for position, (name, array) in enumerate(arrays.items()):
        own_layout = layout if layout is None or isinstance(layout, str) else layout.get(name)
        with attempt("put", _requests.text(name)):
            if isinstance(array, Handle):
                _declare_tensor(connection, upload, name, array, dtype, own_layout)
                continue
            source = _new_source(array, dtype)
        first = first_of.setdefault((source.identity(), own_layout), position)
        upload.declare(name, source if first == position else first, layout=own_layout)


def _declare_tensor(
    connection: Connection,
    upload: Upload,
    name: str,
    tensor: Handle,
    dtype: Any,
    layout: str | None,
    shape: Shape | None = None,
    if_version: int | None = None,
) -> None:
    stored = None if _is_cast_here(tensor.dtype, dtype) else _operands.stored_ref(connection, tensor)
    if stored is not None:
        upload.declare(name, stored, layout=layout, shape=shape, if_version=if_version)
        return
    array, layout, own_shape, metadata = _operands.fetch(tensor, layout)
    described = {"layout": layout, "shape": shape or own_shape, "metadata": None if upload.has_metadata else metadata}
    upload.declare(name, _new_source(array, dtype), if_version=if_version, **described)


def _new_source(array: Any, dtype: Any) -> Source:
    source = as_source(array)
    if _is_cast_here(source.spec.dtype, dtype):
        return HostSource(to_stored_only(on_host(source), as_dtype(dtype)))
    return source


def _is_cast_here(given: DType, wanted: Any) -> bool:
    """The server casts only to what it computes on."""
    return wanted is not None and not is_number(dtype := as_dtype(wanted)) and dtype != given


@builder
def assigning(
    connection: Connection, tensor: TensorRef, device: str, array: Any, *, layout: str | None = None, **how: Any
) -> Upload:
    """An upload into an existing tensor, which was last seen on `device`. `how` is the fields of the Assign."""
    upload = Upload(pb.CopyFromHostRequest(assign=pb.CopyFromHostRequest.Assign(**how)), device)
    with attempt("write to", tensor.name):
        stored, shape = _operands.stored_ref(connection, array), None
        if stored is None and isinstance(array, Handle):
            array, layout, shape, _ = _operands.fetch(array, layout)
        source = as_source(array) if stored is None else stored
        upload.declare(tensor.name, source, layout=layout, shape=shape, diff=tensor.diff, if_version=if_version(tensor))
    return upload


def merging(tensor: TensorRef, since: int, edited: Changes) -> Upload:
    """An upload of what an edit changed in its copy of version `since` of a live tensor."""
    upload = Upload(
        pb.CopyFromHostRequest(merge=pb.CopyFromHostRequest.Merge(since=since, digest=edited.digest)), "cpu"
    )
    for array in (edited.mask, edited.values):
        upload.declare(tensor.name, HostSource(array), diff=tensor.diff)
    return upload
