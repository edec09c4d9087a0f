"""CopyFromHost, and its writes into an existing tensor."""

from typing import TypeAlias

from tensorhold._shared.errors import InvalidArgumentError, VersionConflictError, attempt
from tensorhold._shared.messages import parse_index_message, parse_scalar
from tensorhold._shared.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Pins, Pool
from tensorhold_server.registry import Claim, require
from tensorhold_server.service import fields, puts, reads, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.upload_stream import Upload
from tensorhold_server.value import Value

Assign: TypeAlias = pb.CopyFromHostRequest.Assign


def copy_from_host(store: Store, call: Call, request: pb.CopyFromHostRequest) -> bytes:
    upload, mode = Upload(call, request), request.WhichOneof("mode")
    if mode is None or mode == "put":
        return puts.put(store, call, upload, request.put if mode else None)
    if len(upload.names) != 1:
        raise InvalidArgumentError(f"an upload into a tensor has one array, not {len(upload.names)}")
    array = upload.arrays[0]
    ref = fields.Ref(upload.names[0], array.diff, array.if_version)
    with attempt("write to" if mode == "assign" else "edit", ref.name):
        seen = require(store.registry.peek(ref.name), ref.name, ref.if_version)
        if mode == "assign":
            tensor = _assign(store, call, upload, ref, seen, request.assign)
        elif (lender := upload.lending_pool()) is None:
            raise InvalidArgumentError("an edit is made in lent memory, so it needs `lend_on`")
        else:
            edit = _edit_live if seen.live and lender is seen.data.pool else _edit
            tensor = edit(store, call, upload, ref, lender, request.edit.keep)
    return fields.upload_response(tensor.version, tensor.SerializeToString())


def _assign(store: Store, call: Call, upload: Upload, ref: fields.Ref, seen: Value, assign: Assign) -> TensorInfo:
    array, pins, indexed = upload.arrays[0], call.pins, assign.HasField("index")
    alpha = parse_scalar(assign.add) if assign.HasField("add") else None
    whole = not indexed and alpha is None
    if indexed and array.layout:
        raise InvalidArgumentError("an index is in logical coordinates, so its array takes no layout")
    spec = array.spec(seen.spec)
    if whole:
        _as_whole(spec, seen.spec)
    pool = upload.staging_pool(seen.data.pool)
    staged = Operand(spec, pins.allocate(pool, spec.nbytes, passing=not whole or seen.live))
    upload.fill([staged.buffer])
    if whole:
        return _replace_elements(store, call, ref, staged)
    moves.clear_padding(pins, staged)

    def change(claim: Claim, value: Value) -> Value:
        index = parse_index_message(assign.index, value.spec) if indexed else None
        patch = patches.assign(pins, value.spec, value.data.pool, staged, index, alpha)
        return writes.patched(call, claim, ref, value, patch)

    return writes.rewrite(store, ref, change)


def _replace_elements(store: Store, call: Call, ref: fields.Ref, staged: Operand) -> TensorInfo:
    pins = call.pins
    moves.clear_padding(pins, staged)

    def change(claim: Claim, value: Value) -> Value:
        spec, pool = value.spec, value.data.pool
        source = Operand(_as_whole(staged.spec, spec), staged.buffer)
        if value.live:
            return writes.patched(call, claim, ref, value, patches.assign(pins, spec, pool, source, None, None))
        buffer = moves.reorder(pins, patches.writable(pins, source, spec.dtype), spec, pool).buffer
        return writes.with_buffer(value, ref.diff, buffer)

    return writes.rewrite(store, ref, change)


def _as_whole(spec: Spec, tensor: Spec) -> Spec:
    """The array's spec in the tensor's own letters, if it has all of the tensor's elements."""
    fitting = tensor.with_layout(str(spec.layout)) if spec.layout else tensor.logical()
    if spec.shape != fitting.shape:
        raise InvalidArgumentError(
            f"it has shape {fitting.shape}, and the array has {spec.shape}. To change the shape, put it again"
        )
    return fitting.with_dtype(spec.dtype)


def _edit(store: Store, call: Call, upload: Upload, ref: fields.Ref, lender: Pool, keep: bool) -> TensorInfo:
    with Pins(store.memory) as pins:  # the old value is not held while the client works
        value = reads.current(store, pins, ref)
        if keep and (old := value.buffer(ref.diff)):
            buffer = moves.clone(call.pins, old, lender)
        else:
            buffer = moves.zeros(call.pins, lender, value.spec.nbytes)
    upload.fill([buffer], fields.describe(ref.name, value))
    return _replace_elements(store, call, ref._replace(if_version=value.version), Operand(value.spec, buffer))


def _edit_live(store: Store, call: Call, upload: Upload, ref: fields.Ref, lender: Pool, keep: bool) -> TensorInfo:
    """A copy committed later would undo what other processes wrote meanwhile. So lend the storage itself."""
    value, lent = reads.read(store, call, writes.with_storage(store, call, ref))
    if not value.live or lent.buffer.pool is not lender:
        raise VersionConflictError("it was replaced just now")
    if not keep:
        moves.clear(call.pins, lent.buffer)
    upload.fill([lent.buffer], fields.describe(ref.name, value))

    def touch(_: Claim, current: Value) -> Value:
        if current.buffer(ref.diff) is not lent.buffer:
            raise VersionConflictError("it was replaced meanwhile")
        moves.clear_padding(call.pins, lent)
        store.memory.written(lent.buffer)
        return writes.with_buffer(current, ref.diff, lent.buffer)

    return writes.rewrite(store, ref._replace(if_version=None), touch)
