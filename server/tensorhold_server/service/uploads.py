"""CopyFromHost."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorhold._shared import wire
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError, attempt, quote
from tensorhold._shared.layout import parse_layout
from tensorhold._shared.messages import check_name, parse_dtype, parse_index_message, parse_scalar, parse_spec
from tensorhold._shared.spec import Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pins, Pool, loans
from tensorhold_server.registry import Claim, check_version, group_version, require
from tensorhold_server.service import fields, reads, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.value import Value

Request: TypeAlias = pb.CopyFromHostRequest
HostArray: TypeAlias = pb.CopyFromHostRequest.HostArray


class _Upload:
    """The request stream: declarations, then data, then the commit."""

    def __init__(self, call: Call, first: Request) -> None:
        self._call, self._latest = call, first
        self.arrays = list(first.arrays)
        while not (call.data or self._latest.commit or self._latest.lend_on):
            fields.check_batch(self.arrays)
            self.arrays += self._next().arrays
        fields.check_batch(self.arrays)

    def staging_pool(self, destination: Pool) -> Pool:
        if not self._latest.lend_on:
            return destination
        if not self._call.lends:
            raise FailedPreconditionError("only the local socket lends memory: send the bytes in `data`")
        return reads.lending_pool(self._call.pins.memory, self._latest.lend_on)

    def fill(self, buffers: Sequence[Buffer], **described: object) -> None:
        """Return once the client has filled the buffers and committed."""
        call = self._call
        if self._latest.lend_on:
            loan = loans.lend(buffers, call.fds, set(buffers))
            call.reply_early(pb.CopyFromHostResponse(loan=loan, **described).SerializeToString())  # type: ignore[arg-type]
            buffers = ()

        def write(array: int, start: int, piece: memoryview) -> None:
            buffer = buffers[array]
            if (host := buffer.slab.host) is not None and len(piece) < wire.CHUNK_BYTES // 16:
                host.data[buffer.offset + start : buffer.offset + start + len(piece)] = piece
            else:
                buffer.device.write(buffer, start, np.frombuffer(piece, np.uint8))

        spread = wire.Spread([buffer.nbytes for buffer in buffers], write)
        spread.feed(call.data)
        while not self._latest.commit:
            if self._next().arrays:
                raise InvalidArgumentError("an array was declared after the data began")
            spread.feed(call.data)
        spread.finish()

    def _next(self) -> Request:
        if (raw := self._call.receive()) is None:
            raise InvalidArgumentError("the upload ended without `commit`, so nothing was written")
        self._latest, self._call.data = wire.decode_with_data(pb.CopyFromHostRequest, raw)
        return self._latest


def copy_from_host(store: Store, call: Call, request: Request) -> pb.CopyFromHostResponse:
    upload = _Upload(call, request)
    mode = request.WhichOneof("mode") or "put"
    if mode == "put":
        one = len(upload.arrays) == 1
        with attempt("put" if one else "put the batch", request.put.prefix + (upload.arrays[0].name if one else "")):
            return _put(store, call, upload, request.put)
    if len(upload.arrays) != 1:
        raise InvalidArgumentError(f"an upload into a tensor has one array, not {len(upload.arrays)}")
    with attempt("write to" if mode == "assign" else "edit", upload.arrays[0].name):
        return _assign(store, call, upload, request)


def _put(store: Store, call: Call, upload: _Upload, put: pb.CopyFromHostRequest.Put) -> pb.CopyFromHostResponse:
    arrays, prefix, pins = upload.arrays, put.prefix, call.pins
    pool = store.memory.pool(put.device)
    if put.replace:
        fields.check_deleting_prefix(prefix)
    fields.parse_attributes(call, put)  # refuse bad ones before the transfer
    names = [check_name(prefix + array.name) for array in arrays]
    origins = [_origin(array, place) for place, array in enumerate(arrays)]
    sent = [_declared_spec(array) for place, array in enumerate(arrays) if origins[place] == place]
    converts = bool(put.store_as or put.dtype)
    stored = [_stored_spec(spec, put) for spec in sent] if converts else sent

    staging = upload.staging_pool(pool)
    passing = staging is not pool or (converts and all(a != b for a, b in zip(sent, stored, strict=True)))
    buffers = pins.allocate_many(staging, [spec.nbytes for spec in sent], passing=passing)
    upload.fill(buffers)

    received = zip(sent, buffers, stored, strict=True)
    operands: list[Operand] = []
    for place, origin in enumerate(origins):
        if origin != place:
            spec, buffer = operands[origin]
            operands.append(Operand(spec, moves.clone(pins, buffer) if put.live else buffer))
            continue
        spec, buffer, wanted = next(received)
        operand = Operand(spec, buffer)
        if spec.layout is not None or converts or staging is not pool:
            moves.clear_padding(pins, operand)
            operand = moves.reorder(pins, operand, wanted, pool)
        operands.append(operand)

    values = _new_values(call, put, names, arrays, operands)
    grouped = put.replace or (bool(prefix) and put.HasField("if_version"))
    with store.registry.claim(() if grouped else values.keys(), prefix if grouped else None) as claim:
        for name, array in zip(names, arrays, strict=True):
            if array.HasField("if_version"):
                claim.get(name, array.if_version)
        if put.HasField("if_version"):
            check_version(group_version(claim.group().values()), put.if_version)
        version = claim.commit({**dict.fromkeys(claim.group()), **values} if put.replace else values)
    tensor = fields.describe(names[0], values[names[0]]) if len(names) == 1 else None
    return pb.CopyFromHostResponse(version=version, tensor=tensor)


def _origin(array: HostArray, place: int) -> int:
    """The position of the array whose bytes it has."""
    if not array.HasField("same_as"):
        return place
    if array.same_as >= place:
        raise InvalidArgumentError(f"array {place} is the same as array {array.same_as}, which is not an earlier one")
    return array.same_as


def _new_values(
    call: Call,
    put: pb.CopyFromHostRequest.Put,
    names: list[str],
    arrays: list[HostArray],
    operands: list[Operand],
) -> dict[str, Value]:
    attributes, live = fields.parse_attributes(call, put), put.live
    values: dict[str, Value] = {}
    for name, array, (spec, buffer) in zip(names, arrays, operands, strict=True):
        value = values.get(name)
        if not array.diff and value is None:
            values[name] = Value(spec, buffer, None, attributes, live)
        elif not array.diff or (value and value.diff):
            raise InvalidArgumentError(f"{quote(name)} is in it twice")
        elif value is None or value.spec != spec:
            raise InvalidArgumentError(f"the diff of {quote(name)} must come after the tensor, with its spec")
        else:
            value.diff = buffer
    return values


def _declared_spec(array: HostArray, like: Spec | None = None) -> Spec:
    """The spec whose storage form the array is: for an existing tensor, if it is to be `like` one."""
    plain = parse_spec(array.spec)
    if plain.layout is not None:
        raise InvalidArgumentError("an array's layout goes in its own `layout` field, and not in its spec")
    if not (array.layout or array.shape):
        return plain
    shape = tuple(array.shape) or plain.shape
    if like is not None and array.layout:
        spec = like.with_layout(array.layout).with_dtype(plain.dtype)
    elif array.layout and not array.shape and parse_layout(array.layout).split:
        layout = parse_layout(array.layout, len(shape) - 1)
        if len(shape) != len(layout.axes) + 1:
            raise InvalidArgumentError(
                f"layout {layout} stores {len(layout.axes) + 1} axes, and the array has shape {shape}. To have "
                f"it packed, give its own layout and store_as='{layout}'; if it is packed, give its logical shape"
            )
        extents = zip(layout.axes, shape, strict=False)
        spec = make_spec(plain.dtype, tuple(n * layout.block if a == layout.split else n for a, n in extents), layout)
    else:
        spec = make_spec(plain.dtype, shape, array.layout)
    if plain.shape not in (spec.storage_shape, (spec.nbytes // spec.dtype.itemsize,)):
        raise InvalidArgumentError(f"{spec} is stored as shape {spec.storage_shape}, and the array has {plain.shape}")
    return spec


def _stored_spec(spec: Spec, put: pb.CopyFromHostRequest.Put) -> Spec:
    if put.store_as:
        if spec.layout is None:
            raise InvalidArgumentError("store_as needs the array's own layout too, as in layout='NHWC'")
        spec = spec.with_layout(put.store_as)
    if put.dtype:
        dtype = parse_dtype(put.dtype, 1)
        numbers.check_cast(spec.dtype, dtype)
        spec = spec.with_dtype(dtype)
    return spec


def _assign(store: Store, call: Call, upload: _Upload, request: Request) -> pb.CopyFromHostResponse:
    array, assign, pins = upload.arrays[0], request.assign, call.pins
    ref = fields.parse_ref(array)
    seen = require(store.registry.peek(ref.name), ref.name, ref.if_version)
    indexed = assign.HasField("index")
    alpha = parse_scalar(assign.add) if assign.HasField("add") else None
    whole = not indexed and alpha is None
    if indexed and array.layout:
        raise InvalidArgumentError("an index is in logical coordinates, so its array takes no layout")
    if request.HasField("edit"):
        seen, staged = _lend_for_edit(store, call, upload, ref, request.edit.keep)
        ref = ref._replace(if_version=seen.version)
    else:
        spec = _declared_spec(array, seen.spec)
        if whole:
            _as_whole(spec, seen.spec)
        pool = upload.staging_pool(seen.data.pool)
        staged = Operand(spec, pins.allocate(pool, spec.nbytes, passing=not whole or seen.live))
        upload.fill([staged.buffer])
    moves.clear_padding(pins, staged)

    def change(claim: Claim, value: Value) -> Value:
        pool = value.data.pool
        source = Operand(_as_whole(staged.spec, value.spec), staged.buffer) if whole else staged
        if whole and not value.live:
            buffer = moves.reorder(pins, patches.writable(pins, source, value.spec.dtype), value.spec, pool).buffer
            return writes.with_buffer(value, ref.diff, buffer)
        index = parse_index_message(assign.index, value.spec) if indexed else None
        return writes.patched(call, claim, ref, value, patches.assign(pins, value.spec, pool, source, index, alpha))

    tensor = writes.rewrite(store, ref, change)
    return pb.CopyFromHostResponse(version=tensor.version, tensor=tensor)


def _as_whole(spec: Spec, tensor: Spec) -> Spec:
    """The array's spec in the tensor's own letters, if it has all of the tensor's elements."""
    fitting = tensor.with_layout(str(spec.layout)) if spec.layout else tensor.logical()
    if spec.shape != fitting.shape:
        raise InvalidArgumentError(
            f"it has shape {fitting.shape}, and the array has {spec.shape}. To change the shape, put it again"
        )
    return fitting.with_dtype(spec.dtype)


def _lend_for_edit(store: Store, call: Call, upload: _Upload, ref: fields.Ref, keep: bool) -> tuple[Value, Operand]:
    with Pins(store.memory) as pins:  # the old value is not held while the client works
        value = require(store.registry.snapshot(pins, (ref.name,)).values.get(ref.name), ref.name, ref.if_version)
        pool = upload.staging_pool(value.data.pool)
        if keep and (old := value.buffer(ref.diff)):
            buffer = moves.clone(call.pins, old, pool)
        else:
            buffer = moves.zeros(call.pins, pool, value.spec.nbytes)
    upload.fill([buffer], tensor=fields.describe(ref.name, value))
    return value, Operand(value.spec, buffer)
