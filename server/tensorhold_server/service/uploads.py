"""CopyFromHost, and its writes into an existing tensor."""

from tensorhold._shared.errors import InvalidArgumentError, VersionConflictError, attempt
from tensorhold._shared.messages import parse_index_message, parse_scalar
from tensorhold._shared.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Pins
from tensorhold_server.registry import Claim, require
from tensorhold_server.service import fields, puts, reads, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.upload_stream import Upload
from tensorhold_server.value import Value


def copy_from_host(store: Store, call: Call, request: pb.CopyFromHostRequest) -> bytes:
    upload, mode = Upload(call, request), request.WhichOneof("mode")
    if mode is None or mode == "put":
        return puts.put(store, call, upload, request.put if mode else None)
    if len(upload.names) != 1:
        raise InvalidArgumentError(f"an upload into a tensor has one array, not {len(upload.names)}")
    with attempt("write to" if mode == "assign" else "edit", upload.names[0]):
        return _assign(store, call, upload, request)


def _assign(store: Store, call: Call, upload: Upload, request: pb.CopyFromHostRequest) -> bytes:
    array, assign, pins = upload.arrays[0], request.assign, call.pins
    ref = fields.Ref(upload.names[0], array.diff, array.if_version)
    seen = require(store.registry.peek(ref.name), ref.name, ref.if_version)
    indexed = assign.HasField("index")
    alpha = parse_scalar(assign.add) if assign.HasField("add") else None
    whole = not indexed and alpha is None
    if indexed and array.layout:
        raise InvalidArgumentError("an index is in logical coordinates, so its array takes no layout")
    lends_its_own = request.lend_on and seen.live and upload.staging_pool(seen.data.pool) is seen.data.pool
    if request.HasField("edit") and lends_its_own:
        return _edit_live(store, call, upload, ref, request.edit.keep)
    if request.HasField("edit"):
        seen, staged = _lend_for_edit(store, call, upload, ref, request.edit.keep)
        ref = ref._replace(if_version=seen.version)
    else:
        spec = array.spec(seen.spec)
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
    return fields.upload_response(tensor.version, tensor.SerializeToString())


def _as_whole(spec: Spec, tensor: Spec) -> Spec:
    """The array's spec in the tensor's own letters, if it has all of the tensor's elements."""
    fitting = tensor.with_layout(str(spec.layout)) if spec.layout else tensor.logical()
    if spec.shape != fitting.shape:
        raise InvalidArgumentError(
            f"it has shape {fitting.shape}, and the array has {spec.shape}. To change the shape, put it again"
        )
    return fitting.with_dtype(spec.dtype)


def _lend_for_edit(store: Store, call: Call, upload: Upload, ref: fields.Ref, keep: bool) -> tuple[Value, Operand]:
    with Pins(store.memory) as pins:  # the old value is not held while the client works
        value = reads.current(store, pins, ref)
        pool = upload.staging_pool(value.data.pool)
        if keep and (old := value.buffer(ref.diff)):
            buffer = moves.clone(call.pins, old, pool)
        else:
            buffer = moves.zeros(call.pins, pool, value.spec.nbytes)
    upload.fill([buffer], fields.describe(ref.name, value))
    return value, Operand(value.spec, buffer)


def _edit_live(store: Store, call: Call, upload: Upload, ref: fields.Ref, keep: bool) -> bytes:
    """A copy committed later would undo what other processes wrote meanwhile. So lend the storage itself."""
    value, lent = reads.read(store, call, writes.with_storage(store, call, ref))
    if not value.live:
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

    tensor = writes.rewrite(store, ref._replace(if_version=None), touch)
    return fields.upload_response(tensor.version, tensor.SerializeToString())
