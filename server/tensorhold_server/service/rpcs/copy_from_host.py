"""CopyFromHost: an upload.

This module writes into an existing tensor. `puts` and `verbatim` make new ones, and `live_edits` edits live ones.
"""

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Pool, References
from tensorhold_server.service import appends, fields, in_place, live_edits, operands, puts, reads, verbatim, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.in_place import Assign
from tensorhold_server.service.upload_stream import UploadStream
from tensorhold_server.store.registry import WriteLock, require
from tensorhold_server.store.value import Value


def copy_from_host(store: ServerState, call: Call, request: pb.CopyFromHostRequest) -> bytes:
    upload, mode = UploadStream(call, request), request.WhichOneof("mode")
    if mode is None or mode == "put":
        return puts.put(store, call, upload, request.put if mode else None)
    if mode == "verbatim":
        return verbatim.put(store, call, upload)
    if mode == "merge" and len(upload.names) != 2:
        raise InvalidArgumentError(f"a merge has two arrays, not {len(upload.names)}")
    if mode != "merge" and len(upload.names) != 1:
        raise InvalidArgumentError(f"an upload into a tensor has one array, not {len(upload.names)}")
    array = upload.arrays[0]
    ref = fields.Ref(upload.names[0], array.diff, array.if_version)
    with attempt("edit" if mode != "assign" else "append to" if request.assign.append else "write to", ref.name):
        seen = require(store.registry.peek(ref.name), ref.name, ref.if_version)
        if mode == "assign":
            value = _assign(store, call, upload, ref, seen, request.assign)
        elif mode == "merge":
            value = live_edits.merge(store, call, upload, ref, request.merge.since, request.merge.digest)
        elif (lender := upload.lender) is None:
            raise InvalidArgumentError("an edit is made in lent memory, so it needs `lend_on`")
        else:
            edit = live_edits.edit if seen.live else _edit
            value = edit(store, call, upload, ref, lender, request.edit.keep)
    return pb.CopyFromHostResponse(version=value.version).SerializeToString() + fields.describe_upload(ref.name, value)


def _assign(
    store: ServerState, call: Call, upload: UploadStream, ref: fields.Ref, seen: Value, assign: Assign
) -> Value:
    array, references, indexed = upload.arrays[0], call.references, assign.HasField("index")
    if assign.operator and (indexed or assign.HasField("add")):
        raise InvalidArgumentError("an `operator` is for the whole tensor, and takes neither `index` nor `add`")
    whole = not (indexed or assign.operator or assign.HasField("add"))
    if assign.append:
        if not whole:
            raise InvalidArgumentError("an `append` takes no `index`, `add` or `operator`")
        appends.check(ref, seen)  # refuse it before the transfer
        whole = False
    like = None if indexed or assign.append or array.shape else seen.spec
    if array.source is None:
        spec = array.spec(like)
        if whole:
            _as_whole(spec, seen.spec)  # refuse it before the transfer
        buffer = references.allocate(upload.staging_pool(seen.data.pool), spec.nbytes, temporary=not whole or seen.live)
        upload.fill([buffer])
        moves.clear_padding(references, staged := Operand(spec, buffer))
    else:
        upload.fill([])

    with writes.lock_to_rewrite(store, call, ref, array.source) as lock:
        value = writes.locked_value(references, lock, ref)
        if array.source is None:
            operand, live = staged, False
        else:
            source = writes.locked_value(references, lock, array.source)
            operand = operands.as_declared(
                references, reads.operand_of(references, source, array.source.diff), array, like
            )
            live = source.live and operand.buffer in source.buffers
        if whole:
            value = _replace_elements(store, call, lock, ref, value, operand, live=live)
        else:
            value = in_place.write(store, call, lock, ref, value, assign, operand, live=live)
    return value


def _replace_elements(
    store: ServerState, call: Call, lock: WriteLock, ref: fields.Ref, value: Value, source: Operand, *, live: bool
) -> Value:
    """Replace all of a tensor's elements, and commit. The source's buffer is reused if it fits and neither is live."""
    references, spec = call.references, value.spec
    operand = source if operands.same_letters(source.spec, spec) else operands.logical(references, source)
    operand = Operand(_as_whole(operand.spec, spec), operand.buffer)
    if value.live:
        return in_place.write(store, call, lock, ref, value, Assign(), operand, live=live)
    buffer = moves.reorder(references, patches.writable(references, operand, spec.dtype), spec, value.data.pool).buffer
    if buffer is source.buffer and live:
        buffer = moves.clone(references, buffer)
    writes.commit(store, call, lock, {ref.name: (value := writes.with_buffer(value, ref.diff, buffer))})
    return value


def _as_whole(spec: Spec, tensor: Spec) -> Spec:
    """The array's spec in the tensor's own letters, if it has all of the tensor's elements."""
    fitting = tensor.with_layout(str(spec.layout)) if operands.same_letters(spec, tensor) else tensor.logical()
    if spec.shape != fitting.shape:
        raise InvalidArgumentError(
            f"it has shape {fitting.shape}, and the array has {spec.shape}. To change the shape, put it again"
        )
    return fitting.with_dtype(spec.dtype)


def _edit(store: ServerState, call: Call, upload: UploadStream, ref: fields.Ref, lender: Pool, keep: bool) -> Value:
    with References(store.memory) as references:  # the old value is not held while the client works
        value = reads.current(store, references, ref)
        if keep and (old := value.buffer(ref.diff)):
            buffer = moves.clone(call.references, old, lender)
        else:
            buffer = moves.zeros(call.references, lender, value.spec.nbytes)
    upload.fill([buffer], fields.describe_upload(ref.name, value))
    moves.clear_padding(call.references, edited := Operand(value.spec, buffer))
    with writes.lock_to_rewrite(store, call, ref) as lock:
        value = writes.locked_value(call.references, lock, ref._replace(if_version=value.version))
        return _replace_elements(store, call, lock, ref, value, edited, live=False)
