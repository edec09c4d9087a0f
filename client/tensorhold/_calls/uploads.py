"""CopyFromHost: one copy straight into store memory on the same host, and a stream of chunks otherwise."""

import math
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import methodcaller
from typing import Any, TypeAlias, cast

import numpy as np

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings
from tensorhold._arrays.gpu_mappings import GpuMapping
from tensorhold._arrays.sources import GpuSource, HostSource, Source, as_literal, as_source, holds_floats, on_host
from tensorhold._calls import operands, ownership, requests, staging
from tensorhold._calls.handle import Handle
from tensorhold._calls.operands import Fetched
from tensorhold._calls.requests import ValueOptions, builder
from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, TensorholdError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import if_version, spec_message
from tensorhold._common.system import parallel
from tensorhold._common.tensor.changes import Changes
from tensorhold._common.tensor.dtypes import UINT8, Array, DType, as_dtype, is_number, to_stored_only
from tensorhold._common.tensor.spec import Spec
from tensorhold._drivers.effects import TENSOR_COST, Offload, in_slices, offload
from tensorhold._transport import COMMIT, UPLOAD, Exchange, Payload, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorRef

Request: TypeAlias = pb.CopyFromHostRequest
Layouts: TypeAlias = str | Mapping[str, str] | None  # one for all of a batch, or by key
_Item: TypeAlias = tuple[str, Any, str | None]  # a name, an array and its layout

_ARRAYS, _NAME = Request.ARRAYS_FIELD_NUMBER, Request.HostArray.NAME_FIELD_NUMBER
_ARRAYS_A_STEP = 100  # of `in_slices`
_PIECES = methodcaller("pieces")
_NO_OPTIONS = ValueOptions()


class Upload:
    """The arrays of one CopyFromHost. Declare them, then `send`."""

    __slots__ = ("_cost", "_device", "_fields", "_first", "_nbytes", "_on_gpu", "_owned", "_sources")

    def __init__(self, first: Request, device: str, owned: bool = False) -> None:
        self._first, self._device, self._owned = first, device, owned
        self._fields = [first.SerializeToString()]  # serialized, and then one for each array
        self._sources: list[Source] = []
        self._on_gpu: list[_gpu.GpuArray] = []
        self._nbytes = 0
        self._cost = 0.0  # of reading the sources, in bytes of a copy

    @property
    def has_metadata(self) -> bool:
        """Whether it gives its new values metadata."""
        return bool(self._first.put.attributes.metadata)

    def declare(
        self,
        name: str,
        source: Source | TensorRef | int,
        layout: str | None = None,
        keep_dtype: bool = False,
        **fields: Any,
    ) -> None:
        """An integer is the position of an earlier array, whose bytes this one shares."""
        spec = None
        if isinstance(source, (int, TensorRef)):
            fields["same_as" if isinstance(source, int) else "source"] = source
        else:
            spec = source.spec
            self._sources.append(source)
            self._nbytes += spec.nbytes
            self._cost += spec.nbytes + TENSOR_COST if type(source) is HostSource else math.inf
            if type(source) is GpuSource:
                self._on_gpu.append(source.array)
        text, more = name.encode(), Request.HostArray(**fields).SerializeToString() if fields else b""
        self._fields.append(_before_name(spec, layout, keep_dtype, len(text), len(more)) + text + more)

    def delete(self, name: str) -> None:
        """Have a put also delete that name, if it exists."""
        self._fields[0] += Request(put=Request.Put(deletes=[name])).SerializeToString()

    async def send(self, connection: Connection, *, in_order: bool = False) -> pb.CopyFromHostResponse:
        """With `in_order`, the sources are read one after another, so no memory is borrowed for them to fill."""
        heads = wire.joined_pages(self._fields)
        sources, nbytes, owned = self._sources, self._nbytes, self._owned
        if self._on_gpu:
            await Offload(partial(_gpu.synchronize, self._on_gpu))

        async def transfer(transport: Transport, deadline: float) -> wire.Bytes | None:
            pieces = chain.from_iterable(map(_PIECES, sources))
            if nbytes <= transport.inline_bytes and len(heads) == 1:
                request = await offload(self._cost, wire.with_data, pieces, nbytes, heads[0] + COMMIT)
                with await transport.open(UPLOAD, request, deadline, owned=owned) as exchange:
                    return await exchange.receive()
            if nbytes <= wire.LEND_ABOVE or in_order or not transport.lends:
                return await transport.upload(
                    Payload(heads, pieces, nbytes, self._cost, all(each.is_dense for each in sources)),
                    deadline,
                    owned=owned,
                )
            asking = pb.CopyFromHostRequest(lend_on=self._lender(connection.server)).SerializeToString()
            with await transport.ask_for_loan([*heads[:-1], heads[-1] + asking], deadline, owned=owned) as exchange:
                loan = wire.decode(pb.CopyFromHostResponse, await exchange.receive() or b"").loan
                if loan.HasField("window"):
                    await Offload(partial(_pour, sources, nbytes, loan, exchange), exchange.interrupt)
                else:
                    await offload(self._cost, _fill, sources, loan, exchange.fds)
                await exchange.send(COMMIT, last=True)
                return await exchange.receive()

        raw = await connection.run(transfer, repeatable=False)
        if owned:
            ownership.keep_alive(connection)
        return wire.decode(pb.CopyFromHostResponse, raw or b"")

    def _lender(self, server: pb.InfoResponse) -> str:
        """The device whose memory to borrow: a GPU only if some array lies on it, since a context is costly."""
        name = self._device or server.devices[0].name
        uuid = next((device.gpu_uuid for device in server.devices if device.name == name), b"")
        if self._on_gpu and (gpu := _gpu.find(uuid)) and any(array.ordinal == gpu.ordinal for array in self._on_gpu):
            return name
        return "cpu"


@lru_cache(maxsize=4096)
def _before_name(spec: Spec | None, layout: str | None, keep_dtype: bool, name_bytes: int, more_bytes: int) -> bytes:
    """An array's declaration up to its name, which further fields may follow. Many arrays have this part alike."""
    message = None if spec is None else spec_message(spec)
    common = Request.HostArray(spec=message, layout=layout, keep_dtype=keep_dtype).SerializeToString()
    common += wire.field_header(_NAME, name_bytes)
    return wire.field_header(_ARRAYS, len(common) + name_bytes + more_bytes) + common


def _fill(sources: Sequence[Source], loan: Loan, fds: list[int]) -> None:
    def fill(position: int) -> None:
        source, (mapping, offset) = sources[position], places[position]
        source.fill(mapping.array(offset, source.spec.dtype, source.spec.shape, "numpy"))

    with mappings.borrowed(loan, fds) as places:
        if isinstance(first := places[0][0], GpuMapping):
            for source, (mapping, offset) in zip(sources, places, strict=True):
                _start_filling(cast(GpuMapping, mapping), offset, source)
            first.gpu.synchronize()
        else:
            parallel.run_by_size(fill, [source.spec.nbytes for source in sources])


def _start_filling(mapping: GpuMapping, offset: int, source: Source) -> None:
    if isinstance(source, GpuSource) and source.array.ordinal == mapping.gpu.ordinal:  # no other may touch a mapping
        mapping.start_copy(offset, source.array)
        return
    for piece in source.pieces():
        mapping.start_upload(offset, np.frombuffer(piece, UINT8))
        offset += len(piece)


def _pour(sources: Sequence[Source], nbytes: int, ring: Loan, exchange: Exchange) -> None:
    """Through a staging ring, a slot at a time."""
    with mappings.borrowed(ring, exchange.fds) as places:
        slots = staging.slots(ring, places, exchange, nbytes, filling=True)
        room: Array = np.empty(0, UINT8)
        for piece in chain.from_iterable(map(_PIECES, sources)):
            while piece:
                room = room if len(room) else next(slots)
                count = min(len(piece), len(room))
                parallel.copy_bytes(room[:count], piece[:count])
                room, piece = room[count:], piece[count:]
        next(slots, None)  # hands over the last


@builder
def putting(options: ValueOptions, device: Any, live: bool, store_as: str | None, dtype: Any, **batch: Any) -> Upload:
    """An upload of new values, with no arrays yet."""
    device = requests.device_name(device)
    code = None if dtype is None or not is_number(as_dtype(dtype)) else requests.cast_code(dtype)
    put = None
    if device or live or store_as or code or batch or options != _NO_OPTIONS:
        put = pb.CopyFromHostRequest.Put(
            device=device, live=live, attributes=options.message(), store_as=store_as, dtype=code, **batch
        )
    return Upload(pb.CopyFromHostRequest(put=put), device or "", options.owned)


async def replace_prefix(
    connection: Connection,
    what: str,
    prefix: str,
    arrays: Mapping[str, Any],
    uncast: set[str],
    /,
    *,
    dtype: Any = None,
    if_version: int | None = None,
    device: Any = None,
    live: bool = False,
    ttl: float | None = None,
    owned: bool = False,
    persist: bool = True,
    metadata: Mapping[str, str] | None = None,
    **others: Any,
) -> int:
    """Put the arrays of `what`, a model or a tree.

    `dtype` casts the floats that are not in `uncast`. The other arrays are counts and indices.
    """
    if others:
        raise InvalidArgumentError(
            f"a {what} always replaces its prefix, and takes no {min(others)}=. "
            "The options are dtype, if_version, device, live, ttl, owned, persist and metadata"
        )
    options, prefix = ValueOptions(ttl, owned, metadata, persist), requests.text(prefix, "a prefix")
    upload = putting(options, device, live, None, dtype, prefix=prefix, replace=True, if_version=if_version)
    uncast = set() if dtype is None else uncast | {key for key, array in arrays.items() if not holds_floats(array)}
    await declare_many(connection, upload, arrays, dtype, None, uncast)
    try:
        return (await upload.send(connection)).version
    except TensorholdError as error:  # to the server it is a batch like any other
        error.args = (str(error).replace("cannot put the batch", f"cannot put the {what}", 1),)
        raise


async def declare_one(
    connection: Connection,
    upload: Upload,
    name: str,
    array: Any,
    dtype: Any,
    layout: str | None,
    shape: Any,
    if_version: int | None,
) -> None:
    fields: dict[str, Any] = {} if if_version is None else {"if_version": if_version}
    with attempt("put", requests.text(name)):
        if shape is not None:
            fields["shape"] = requests.integers(shape)
        if isinstance(array, Handle):
            array = await _resolve(connection, array, dtype, layout)
        if dtype is None and not isinstance(array, list):
            _declare(upload, name, array, dtype, layout, False, fields)
        else:  # a cast, or a list that NumPy has to read, may take time
            await Offload(partial(_declare, upload, name, array, dtype, layout, False, fields))


async def declare_many(
    connection: Connection,
    upload: Upload,
    arrays: Mapping[str, Any],
    dtype: Any,
    layout: Layouts,
    uncast: Container[str] = (),
) -> None:
    """`dtype` does not apply to the keys in `uncast`."""
    listed = _listed(arrays, layout)
    for position, (name, array, own_layout) in enumerate(listed):
        if isinstance(array, Handle):
            with attempt("put", requests.text(name)):
                resolved = await _resolve(connection, array, None if name in uncast else dtype, own_layout)
            listed[position] = name, resolved, own_layout
    starts = range(0, len(listed), _ARRAYS_A_STEP)
    steps = map(partial(_declare_some, upload, listed, {}, dtype, uncast), starts)
    await (in_slices(steps) if dtype is None else Offload(partial(list, steps)))  # a cast may be slow


@builder
def _listed(arrays: Mapping[str, Any], layout: Layouts) -> list[_Item]:
    if len(arrays) > limits.BATCH_TENSORS:
        raise InvalidArgumentError(f"a batch has at most {limits.BATCH_TENSORS} tensors, not {len(arrays)}")
    if layout is None or isinstance(layout, str):
        return [(name, array, layout) for name, array in arrays.items()]
    return [(name, array, layout.get(name)) for name, array in arrays.items()]


@builder
def _declare_some(
    upload: Upload, listed: list[_Item], first_of: dict[object, int], dtype: Any, uncast: Container[str], start: int
) -> None:
    """`first_of` has the position of each array so far, so that tied arrays are sent once."""
    try:
        for position, (name, array, layout) in enumerate(listed[start : start + _ARRAYS_A_STEP], start):
            keep_dtype = name in uncast
            if isinstance(array, (TensorRef, Fetched)):
                _declare(upload, name, array, None if keep_dtype else dtype, layout, keep_dtype, {})
                continue
            source = _new_source(array, None if keep_dtype else dtype)
            first = first_of.setdefault((source.identity(), layout, keep_dtype), position)
            upload.declare(requests.text(name), source if first == position else first, layout, keep_dtype)
    except TensorholdError:
        with attempt("put", str(name)):
            raise


@builder
def _declare(
    upload: Upload, name: str, array: Any, dtype: Any, layout: str | None, keep_dtype: bool, fields: dict[str, Any]
) -> None:
    if isinstance(array, Fetched):
        fields["metadata"] = None if upload.has_metadata else array.metadata
        fields["shape"] = fields.get("shape") or array.shape
        array, layout = array.array, array.layout
    source = array if isinstance(array, TensorRef) else _new_source(array, dtype)
    upload.declare(name, source, layout, keep_dtype, **fields)


async def _resolve(connection: Connection, tensor: Handle, dtype: Any, layout: str | None) -> TensorRef | Fetched:
    """What stands for a Tensor in an upload: its name on this server, or else its elements."""
    stored = None if _is_cast_here(tensor.dtype, dtype) else await operands.stored_ref(connection, tensor)
    return await operands.fetch(tensor, layout) if stored is None else stored


def _new_source(array: Any, dtype: Any) -> Source:
    try:
        source = as_source(array)
    except InvalidArgumentError as error:
        if array is None or isinstance(array, Mapping | list | tuple):
            cause = str(error).partition(". Use one of")[0]  # the list of dtypes would bury the advice
            raise InvalidArgumentError(f"{cause}. For nested values, use put_tree") from None
        raise
    if dtype is not None and _is_cast_here(source.spec.dtype, dtype):
        return HostSource(to_stored_only(on_host(source), as_dtype(dtype)))
    return source


def _is_cast_here(given: DType, wanted: Any) -> bool:
    """The server casts only to what it computes on."""
    return wanted is not None and not is_number(dtype := as_dtype(wanted)) and dtype != given


async def assigning(
    connection: Connection,
    tensor: TensorRef,
    device: str,
    dtype: DType,
    array: Any,
    *,
    layout: str | None = None,
    **how: Any,
) -> Upload:
    """An upload into an existing tensor, which was last seen on `device`. `how` is the fields of the Assign."""
    with attempt("append to" if how.get("append") else "write to", tensor.name):
        if isinstance(array, Handle):
            array = await _resolve(connection, array, None, layout)
        elif isinstance(array, bytes | list | tuple):
            array = as_literal(array, dtype)
        return _assigning(tensor, device, array, layout, how)


@builder
def _assigning(tensor: TensorRef, device: str, array: Any, layout: str | None, how: dict[str, Any]) -> Upload:
    upload, shape = Upload(pb.CopyFromHostRequest(assign=pb.CopyFromHostRequest.Assign(**how)), device), None
    if isinstance(array, Fetched):
        array, layout, shape, _ = array
    source = array if isinstance(array, TensorRef) else as_source(array)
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
