"""The `put` mode of CopyFromHost, which stores arrays as new values."""

import operator
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._common.protocol.messages import check_name, if_version, parse_dtype
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import References
from tensorhold_server.service import fields, operands, parts, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.upload_stream import HostArray, UploadStream
from tensorhold_server.store.registry import WriteLock, check_version
from tensorhold_server.store.value import Attributes, Value

Put: TypeAlias = pb.CopyFromHostRequest.Put
_Array: TypeAlias = tuple[Operand, Mapping[str, str] | None]  # with the metadata of its source, if it has one


class _Options(NamedTuple):
    """A Put message's fields, read once. Most uploads have no such message, and take these defaults."""

    device: str = ""
    live: bool = False
    store_as: str = ""
    dtype: int = 0
    prefix: str = ""
    replace: bool = False


_read_options = operator.attrgetter(*_Options._fields)
_DEFAULTS = _Options()


def put(store: ServerState, call: Call, upload: UploadStream, message: Put | None) -> bytes:
    options = _DEFAULTS if message is None else _Options(*_read_options(message))
    names = [options.prefix + name for name in upload.names] if options.prefix else upload.names
    one = len(names) == 1
    with attempt("put", names[0]) if one else attempt("put the batch", options.prefix):
        if options.replace:
            fields.check_deleting_prefix(options.prefix)
        if part := message if message and message.HasField("part") else None:
            parts.check_part(store, call, part)
        fields.parse_attributes(call, message)  # to refuse invalid ones before the transfer
        received = _receive(store, call, upload, names, options)

        required = None if message is None else if_version(message)
        prefix = options.prefix if options.replace or (options.prefix and required is not None) else None
        sources = [array.source.name for array in upload.arrays if array.source]
        deletes = [] if message is None else [check_name(options.prefix + name) for name in message.deletes]
        fields.check_batch(len(deletes))
        with store.registry.write_lock(names + sources + deletes if prefix is None else sources, prefix, call) as lock:
            for place, array in enumerate(upload.arrays):
                if array.if_version is not None:
                    lock.get(names[place], array.if_version)
            doomed: dict[str, Value | None] = dict.fromkeys(filter(lock.get, deletes))
            if required is not None or options.replace:
                group = store.registry.group(names, prefix)
                check_version(group.version, required)
                doomed |= dict.fromkeys(group.values if options.replace else ())
            arrays = _gather(call.references, lock, names, upload.arrays, received, options)
            attributes = fields.parse_attributes(call, message)
            values = _new_values(call.references, names, upload.arrays, arrays, attributes, options.live)
            if part:  # A stored source may be written as soon as the lock is released.
                call.references.add([value.data for value in values.values()])
            else:
                version = writes.commit(store, call, lock, doomed | values)
    if part:
        with attempt("publish", options.prefix):
            return parts.publish_part(store, call, part, names, values)
    tensor = fields.describe_upload(names[0], values[names[0]]) if one else b""
    return pb.CopyFromHostResponse(version=version).SerializeToString() + tensor


def _receive(
    store: ServerState, call: Call, upload: UploadStream, names: list[str], options: _Options
) -> list[Operand]:
    """Each array whose bytes are sent, in its final form and place."""
    references, pool = call.references, store.memory.pool(options.device)
    sent, stored = [], []
    for place, array in enumerate(upload.arrays):
        check_name(names[place])
        if array.source:
            continue
        if array.same_as is None:
            try:
                sent.append(spec := array.spec())
            except InvalidArgumentError:
                with attempt("put", names[place]):
                    raise
            stored.append(_stored_spec(spec, array, options))
        elif array.same_as >= place:
            raise InvalidArgumentError(f"array {place} is the same as array {array.same_as}, not an earlier one")

    staging = upload.staging_pool(pool)
    temporary = staging is not pool or all(map(operator.is_not, sent, stored))  # if no name will hold these buffers
    buffers = references.allocate_many(staging, [spec.nbytes for spec in sent], temporary=temporary)
    upload.fill(buffers)

    received = []
    for place, buffer in enumerate(buffers):
        moves.clear_padding(references, operand := Operand(sent[place], buffer))
        received.append(moves.reorder(references, operand, stored[place], pool))
    return received


def _gather(
    references: References,
    lock: WriteLock,
    names: list[str],
    arrays: list[HostArray],
    received: list[Operand],
    options: _Options,
) -> list[_Array]:
    """All of the arrays. Each is the next of those `received`, or comes from a stored tensor, or repeats another."""
    gathered: list[_Array] = []
    sent = iter(received)
    for place, array in enumerate(arrays):
        if array.source:
            with attempt("put", names[place]):
                gathered.append(_from_source(references, lock, array, options))
        elif array.same_as is None:
            gathered.append((next(sent), None))
        else:  # Live tensors are written in place, so two of them cannot share memory.
            (spec, buffer), metadata = gathered[array.same_as]
            gathered.append((Operand(spec, moves.clone(references, buffer) if options.live else buffer), metadata))
    return gathered


def _from_source(references: References, lock: WriteLock, array: HostArray, options: _Options) -> _Array:
    assert array.source is not None
    source = writes.locked_value(references, lock, array.source)
    operand = operands.as_declared(references, reads.operand_of(references, source, array.source.diff), array)
    pool = references.memory.pool(options.device, source.data.pool)
    spec, buffer = moves.reorder(references, operand, _stored_spec(operand.spec, array, options), pool)
    # A live tensor is written in place, so it cannot share memory with another.
    if (source.live or options.live) and buffer in source.buffers:
        buffer = moves.clone(references, buffer)
    return Operand(spec, buffer), source.attributes.metadata


def _new_values(
    references: References,
    names: list[str],
    arrays: list[HostArray],
    gathered: list[_Array],
    attributes: Attributes,
    live: bool,
) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for place, (operand, inherited) in enumerate(gathered):
        name, array = names[place], arrays[place]
        value = values.get(name)
        if not array.diff and value is None:
            metadata = array.metadata or (not attributes.metadata and inherited)
            own = attributes._replace(metadata=metadata) if metadata else attributes
            values[name] = Value(operand.spec, operand.buffer, None, own, live)
        elif not array.diff or (value and value.diff):
            raise InvalidArgumentError(f"{quote(name)} is in it twice")
        elif value is None or value.spec != operand.spec:
            raise InvalidArgumentError(f"the diff of {quote(name)} must come after the tensor, with its spec")
        else:
            value.diff = moves.moved(references, operand, value.data.pool).buffer
    return values


def _stored_spec(spec: Spec, array: HostArray, options: _Options) -> Spec:
    if options.store_as and (spec.layout or not array.keep_dtype):
        if spec.layout is None:
            raise InvalidArgumentError("store_as needs the array's own layout too, as in layout='NHWC'")
        spec = spec.with_layout(options.store_as)
    if options.dtype and not array.keep_dtype:
        dtype = parse_dtype(options.dtype, 1)
        numbers.check_cast(spec.dtype, dtype)
        spec = spec.with_dtype(dtype)
    return spec
