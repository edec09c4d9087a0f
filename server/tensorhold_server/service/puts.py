"""CopyFromHost, of new values."""

import operator
from typing import NamedTuple, TypeAlias

from tensorhold._shared.errors import InvalidArgumentError, attempt, quote
from tensorhold._shared.messages import check_name, if_version, parse_dtype
from tensorhold._shared.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer
from tensorhold_server.registry import check_version, group_version
from tensorhold_server.service import fields
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.upload_stream import HostArray, Upload
from tensorhold_server.value import Attributes, Value

Put: TypeAlias = pb.CopyFromHostRequest.Put


class _Options(NamedTuple):
    """A Put's fields. Most uploads have none, and then none is read."""

    device: str = ""
    live: bool = False
    store_as: str = ""
    dtype: int = 0
    prefix: str = ""
    replace: bool = False


_read_options = operator.attrgetter(*_Options._fields)
_DEFAULTS = _Options()


def put(store: Store, call: Call, upload: Upload, message: Put | None) -> bytes:
    options = _DEFAULTS if message is None else _Options(*_read_options(message))
    names = [options.prefix + name for name in upload.names] if options.prefix else upload.names
    one = len(names) == 1
    with attempt("put", names[0]) if one else attempt("put the batch", options.prefix):
        if options.replace:
            fields.check_deleting_prefix(options.prefix)
        fields.parse_attributes(call, message)  # refuse bad ones before the transfer
        operands = _receive(store, call, upload, names, options)
        values = _new_values(names, upload.arrays, operands, fields.parse_attributes(call, message), options.live)

        required = None if message is None else if_version(message)
        grouped = options.replace or (bool(options.prefix) and required is not None)
        with store.registry.claim(prefix=options.prefix) if grouped else store.registry.claim(values) as claim:
            for name, array in zip(names, upload.arrays, strict=True):
                if array.if_version is not None:
                    claim.get(name, array.if_version)
            if required is not None:
                check_version(group_version(claim.group().values()), required)
            version = claim.commit({**dict.fromkeys(claim.group()), **values} if options.replace else values)
    return fields.upload_response(version, fields.described(names[0], values[names[0]]) if one else None)


def _receive(
    store: Store, call: Call, upload: Upload, names: list[str], options: _Options
) -> list[tuple[Spec, Buffer]]:
    """Each array, in its final form and place."""
    pins, pool = call.pins, store.memory.pool(options.device)
    converts = bool(options.store_as or options.dtype)
    sent = []
    for place, array in enumerate(upload.arrays):
        check_name(names[place])
        if array.same_as is None:
            try:
                sent.append(array.spec())
            except InvalidArgumentError:
                with attempt("put", names[place]):
                    raise
        elif array.same_as >= place:
            raise InvalidArgumentError(f"array {place} is the same as array {array.same_as}, not an earlier one")
    stored = [_stored_spec(spec, options) for spec in sent] if converts else sent

    staging = upload.staging_pool(pool)
    passing = staging is not pool or (converts and all(map(operator.ne, sent, stored)))
    buffers = pins.allocate_many(staging, [spec.nbytes for spec in sent], passing=passing)
    upload.fill(buffers)

    received = zip(sent, buffers, stored, strict=True)
    operands: list[tuple[Spec, Buffer]] = []
    for array in upload.arrays:
        if array.same_as is not None:
            spec, buffer = operands[array.same_as]
            operands.append((spec, moves.clone(pins, buffer) if options.live else buffer))
            continue
        spec, buffer, wanted = next(received)
        if spec.layout or converts or staging is not pool:
            moves.clear_padding(pins, Operand(spec, buffer))
            spec, buffer = moves.reorder(pins, Operand(spec, buffer), wanted, pool)
        operands.append((spec, buffer))
    return operands


def _new_values(
    names: list[str], arrays: list[HostArray], operands: list[tuple[Spec, Buffer]], attributes: Attributes, live: bool
) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for name, array, (spec, buffer) in zip(names, arrays, operands, strict=True):
        value = values.get(name)
        if not array.diff and value is None:
            own = attributes._replace(metadata=array.metadata) if array.metadata else attributes
            values[name] = Value(spec, buffer, None, own, live)
        elif not array.diff or (value and value.diff):
            raise InvalidArgumentError(f"{quote(name)} is in it twice")
        elif value is None or value.spec != spec:
            raise InvalidArgumentError(f"the diff of {quote(name)} must come after the tensor, with its spec")
        else:
            value.diff = buffer
    return values


def _stored_spec(spec: Spec, options: _Options) -> Spec:
    if options.store_as:
        if spec.layout is None:
            raise InvalidArgumentError("store_as needs the array's own layout too, as in layout='NHWC'")
        spec = spec.with_layout(options.store_as)
    if options.dtype:
        dtype = parse_dtype(options.dtype, 1)
        numbers.check_cast(spec.dtype, dtype)
        spec = spec.with_dtype(dtype)
    return spec
