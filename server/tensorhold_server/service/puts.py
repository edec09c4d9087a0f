"""The `put` mode of CopyFromHost, which stores arrays as new values."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._common.protocol.messages import check_name, if_version, parse_dtype
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, References
from tensorhold_server.service import fields, operands, parts, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.upload_stream import HostArray, UploadStream
from tensorhold_server.store.registry import WriteLock, check_version
from tensorhold_server.store.value import Attributes, Value

Put: TypeAlias = pb.CopyFromHostRequest.Put
_Array: TypeAlias = tuple[Spec, Buffer]


class _Options(NamedTuple):
    """A Put message's fields, read once. Most uploads have no such message, and take these defaults."""

    device: str = ""
    live: bool = False
    store_as: str = ""
    dtype: int = 0
    replace: bool = False
    if_version: int | None = None
    deletes: Sequence[str] = ()
    group: str | None = None  # the prefix, if the put depends on all of the names under it
    part: Put | None = None  # the message, if the arrays are a part of a release and get no names here


_DEFAULTS = _Options()


def put(store: ServerState, call: Call, upload: UploadStream, message: Put | None) -> bytes:
    prefix = "" if message is None else message.prefix
    names = [prefix + name for name in upload.names] if prefix else upload.names
    one = len(names) == 1
    with attempt("put", names[0]) if one else attempt("put the batch", prefix):
        options = _DEFAULTS if message is None else _checked_options(store, call, message)
        received = _receive(store, call, upload, names, options)
        locked = [*names, *options.deletes, *upload.sources] if options.group is None else upload.sources
        with store.registry.write_lock(locked, options.group, call) as lock:
            doomed = {} if message is None else _doomed(store, lock, names, options)
            attributes = fields.parse_attributes(call, message)
            values = _new_values(call.references, lock, names, upload.arrays, received, attributes, options)
            if options.part:  # A stored source may be written as soon as the lock is released.
                call.references.add([value.data for value in values.values()])
            else:
                version = writes.commit(store, call, lock, doomed | values)
    if options.part:
        with attempt("publish", prefix):
            return parts.publish_part(store, call, options.part, names, values)
    tensor = fields.describe_upload(names[0], values[names[0]]) if one else b""
    return pb.CopyFromHostResponse(version=version).SerializeToString() + tensor


def _checked_options(store: ServerState, call: Call, message: Put) -> _Options:
    """All that is wrong with the message is refused here, before the transfer."""
    prefix, replace, required = message.prefix, message.replace, if_version(message)
    if replace:
        fields.check_deleting_prefix(prefix)
    if part := message if message.HasField("part") else None:
        parts.check_part(store, call, part)
    fields.parse_attributes(call, message)
    fields.check_batch(len(message.deletes))
    deletes = [check_name(prefix + name) for name in message.deletes]
    group = prefix if replace or (prefix and required is not None) else None
    return _Options(
        message.device, message.live, message.store_as, message.dtype, replace, required, deletes, group, part
    )


def _receive(store: ServerState, call: Call, upload: UploadStream, names: list[str], options: _Options) -> list[_Array]:
    """Each array whose bytes are sent, in its final form and place."""
    references, pool = call.references, store.memory.pool(options.device)
    converts = options.store_as or options.dtype
    sent, stored, sizes = [], [], []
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
            stored.append(_stored_spec(spec, array, options) if converts else spec)
            sizes.append(spec.nbytes)
        elif array.same_as >= place:
            raise InvalidArgumentError(f"array {place} is the same as array {array.same_as}, not an earlier one")

    staging = upload.staging_pool(pool)
    temporary = staging is not pool or all(map(operator.is_not, sent, stored))  # if no name will hold these buffers
    upload.fill(buffers := references.allocate_many(staging, sizes, temporary=temporary))

    received = list(zip(sent, buffers, strict=True))
    for place, spec in enumerate(sent):
        if spec.layout or converts or temporary:
            moves.clear_padding(references, operand := Operand(spec, buffers[place]))
            received[place] = moves.reorder(references, operand, stored[place], pool)
    return received


def _doomed(store: ServerState, lock: WriteLock, names: list[str], options: _Options) -> dict[str, Value | None]:
    """The names to delete, unless they are put. It also checks the group's version."""
    doomed: dict[str, Value | None] = dict.fromkeys(filter(lock.get, options.deletes))
    if options.if_version is not None or options.replace:
        group = store.registry.group(names, options.group)
        check_version(group.version, options.if_version)
        doomed |= dict.fromkeys(group.values if options.replace else ())
    return doomed


def _new_values(
    references: References,
    lock: WriteLock,
    names: list[str],
    arrays: list[HostArray],
    received: list[_Array],
    attributes: Attributes,
    options: _Options,
) -> dict[str, Value]:
    """Each array is the next of those `received`, or comes from a stored tensor, or repeats an earlier one."""
    values: dict[str, Value] = {}
    earlier: list[tuple[Spec, Buffer, Mapping[str, str] | None]] = []
    sent = iter(received)
    for place, array in enumerate(arrays):
        name, inherited = names[place], None
        if array.if_version is not None:
            lock.get(name, array.if_version)
        if array.source:
            with attempt("put", name):
                (spec, buffer), inherited = _from_source(references, lock, array, options)
        elif array.same_as is None:
            spec, buffer = next(sent)
        else:  # Live tensors are written in place, so two of them cannot share memory.
            spec, buffer, inherited = earlier[array.same_as]
            buffer = moves.clone(references, buffer) if options.live else buffer
        earlier.append((spec, buffer, inherited))

        if array.diff or name in values:
            _add_diff(references, name, values.get(name), Operand(spec, buffer), array.diff)
        else:
            metadata = array.metadata or (not attributes.metadata and inherited)
            own = attributes._replace(metadata=metadata) if metadata else attributes
            values[name] = Value(spec, buffer, None, own, options.live)
    return values


def _add_diff(references: References, name: str, value: Value | None, operand: Operand, is_diff: bool) -> None:
    if not is_diff or (value and value.diff):
        raise InvalidArgumentError(f"{quote(name)} is in it twice")
    if value is None or value.spec != operand.spec:
        raise InvalidArgumentError(f"the diff of {quote(name)} must come after the tensor, with its spec")
    value.diff = moves.moved(references, operand, value.data.pool).buffer


def _from_source(
    references: References, lock: WriteLock, array: HostArray, options: _Options
) -> tuple[_Array, Mapping[str, str]]:
    """The array, and its source's metadata."""
    assert array.source is not None
    source = writes.locked_value(references, lock, array.source)
    operand = operands.as_declared(references, reads.operand_of(references, source, array.source.diff), array)
    pool = references.memory.pool(options.device, source.data.pool)
    spec, buffer = moves.reorder(references, operand, _stored_spec(operand.spec, array, options), pool)
    # A live tensor is written in place, so it cannot share memory with another.
    if (source.live or options.live) and buffer in source.buffers:
        buffer = moves.clone(references, buffer)
    return (spec, buffer), source.attributes.metadata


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
