"""CopyFromHost, and its writes into an existing tensor."""

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Pins, Pool
from tensorhold_server.service import fields, merges, operands, puts, reads, updates, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.updates import Assign
from tensorhold_server.service.upload_stream import Upload
from tensorhold_server.store.registry import Claim, require
from tensorhold_server.store.value import Value


def copy_from_host(store: Store, call: Call, request: pb.CopyFromHostRequest) -> bytes:
    upload, mode = Upload(call, request), request.WhichOneof("mode")
    if mode is None or mode == "put":
        return puts.put(store, call, upload, request.put if mode else None)
    if mode == "merge" and len(upload.names) != 2:
        raise InvalidArgumentError(f"a merge has two arrays, not {len(upload.names)}")
    if mode != "merge" and len(upload.names) != 1:
        raise InvalidArgumentError(f"an upload into a tensor has one array, not {len(upload.names)}")
    array = upload.arrays[0]
    ref = fields.Ref(upload.names[0], array.diff, array.if_version)
    with attempt("write to" if mode == "assign" else "edit", ref.name):
        seen = require(store.registry.peek(ref.name), ref.name, ref.if_version)
        if mode == "assign":
            tensor = _assign(store, call, upload, ref, seen, request.assign)
        elif mode == "merge":
            tensor = merges.merge(store, call, upload, ref, request.merge.since, request.merge.digest)
        elif (lender := upload.lending_pool()) is None:
            raise InvalidArgumentError("an edit is made in lent memory, so it needs `lend_on`")
        else:
            edit = merges.edit if seen.live else _edit
            tensor = edit(store, call, upload, ref, lender, request.edit.keep)
    return fields.upload_response(tensor.version, tensor.SerializeToString())


def _assign(store: Store, call: Call, upload: Upload, ref: fields.Ref, seen: Value, assign: Assign) -> TensorInfo:
    array, pins, indexed = upload.arrays[0], call.pins, assign.HasField("index")
    if assign.operator and (indexed or assign.HasField("add")):
        raise InvalidArgumentError("an `operator` is for the whole tensor, and takes neither `index` nor `add`")
    whole = not (indexed or assign.operator or assign.HasField("add"))
    like = None if indexed or array.shape else seen.spec
    if array.source is None:
        spec = array.spec(like)
        if whole:
            _as_whole(spec, seen.spec)  # refuse it before the transfer
        buffer = pins.allocate(upload.staging_pool(seen.data.pool), spec.nbytes, passing=not whole or seen.live)
        upload.fill([buffer])
        moves.clear_padding(pins, staged := Operand(spec, buffer))
    else:
        upload.fill([])

    with writes.claim_to_rewrite(store, call, ref, array.source) as claim:
        value = writes.claimed(pins, claim, ref)
        if array.source is None:
            operand, live = staged, False
        else:
            source = writes.claimed(pins, claim, array.source)
            operand = operands.as_declared(pins, reads.operand_of(pins, source, array.source.diff), array, like)
            live = source.live and operand.buffer in source.buffers
        if whole:
            value = _replace_elements(store, call, claim, ref, value, operand, live=live)
        else:
            value = updates.write(store, call, claim, ref, value, assign, operand, live=live)
    return fields.describe(ref.name, value)


def _replace_elements(
    store: Store, call: Call, claim: Claim, ref: fields.Ref, value: Value, source: Operand, *, live: bool
) -> Value:
    """Commit the successor with all new elements. It may take the source's own buffer, if neither is live."""
    pins, spec = call.pins, value.spec
    operand = source if operands.same_letters(source.spec, spec) else operands.logical(pins, source)
    operand = Operand(_as_whole(operand.spec, spec), operand.buffer)
    if value.live:
        return updates.write(store, call, claim, ref, value, Assign(), operand, live=live)
    buffer = moves.reorder(pins, patches.writable(pins, operand, spec.dtype), spec, value.data.pool).buffer
    if buffer is source.buffer and live:
        buffer = moves.clone(pins, buffer)
    writes.commit(store, call, claim, {ref.name: (value := writes.with_buffer(value, ref.diff, buffer))})
    return value


def _as_whole(spec: Spec, tensor: Spec) -> Spec:
    """The array's spec in the tensor's own letters, if it has all of the tensor's elements."""
    fitting = tensor.with_layout(str(spec.layout)) if operands.same_letters(spec, tensor) else tensor.logical()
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
    moves.clear_padding(call.pins, edited := Operand(value.spec, buffer))
    with writes.claim_to_rewrite(store, call, ref) as claim:
        value = writes.claimed(call.pins, claim, ref._replace(if_version=value.version))
        value = _replace_elements(store, call, claim, ref, value, edited, live=False)
    return fields.describe(ref.name, value)
