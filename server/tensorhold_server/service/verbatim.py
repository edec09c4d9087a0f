"""The `verbatim` mode of CopyFromHost, which stores tensors just as another server or a data directory had them."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._common.protocol.messages import check_name, parse_spec
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.verbatim_pb2 import Stored
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Buffer, Pool, References
from tensorhold_server.service import fields, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.upload_stream import HostArray, UploadStream
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Attributes, Value

_LATEST_MICROS = 1 << 57  # in the year 6536. Not every program could print a later date


class _Part(NamedTuple):
    """A tensor's data or its diff, as it is declared."""

    name: str
    array: HostArray
    stored: Stored
    spec: Spec
    pool: Pool

    @property
    def is_sent(self) -> bool:
        return self.array.source is None and self.array.same_as is None


def put(store: ServerState, call: Call, upload: UploadStream) -> bytes:
    parts, references = _parts(store.memory, upload), call.references
    buffers = _receive(references, upload, [part for part in parts if part.is_sent])
    with store.registry.write_lock(upload.names + upload.sources, None, call) as lock:
        operands: list[Operand] = []
        values: dict[str, Value] = {}
        for part in parts:
            with attempt("put", part.name):
                lock.get(part.name, part.array.if_version)
                buffer = buffers.pop() if part.is_sent else _shared(references, lock, part, parts, operands)
            operands.append(Operand(part.spec, buffer))
            if part.array.diff:
                values[part.name].diff = buffer
            else:
                written = part.stored.written_micros
                values[part.name] = Value(part.spec, buffer, None, _attributes(part), part.stored.live, written=written)
        return pb.CopyFromHostResponse(version=writes.commit(store, call, lock, values)).SerializeToString()


def _parts(memory: Allocator, upload: UploadStream) -> list[_Part]:
    parts: dict[tuple[str, bool], _Part] = {}
    for name, array in zip(upload.names, upload.arrays, strict=True):
        with attempt("put", name):
            if (name, array.diff) in parts:
                raise InvalidArgumentError("it is in the upload twice")
            if array.diff and (name, False) in parts:
                part = parts[name, False]._replace(array=array)
            elif array.diff or (stored := array.stored) is None:
                raise InvalidArgumentError("each tensor needs `stored`, and must come before its diff")
            elif stored.written_micros > _LATEST_MICROS:
                raise InvalidArgumentError(f"{stored.written_micros} is not a time in microseconds")
            else:
                part = _Part(check_name(name), array, stored, parse_spec(stored.spec), memory.pool(stored.device))
                _attributes(part)  # to refuse invalid ones before the transfer
            if part.is_sent and array.spec().nbytes != part.spec.nbytes:
                raise InvalidArgumentError(f"{part.spec} takes {part.spec.nbytes} bytes, and not {array.spec().nbytes}")
            if array.same_as is not None and array.same_as >= len(parts):
                raise InvalidArgumentError(f"it is the same as array {array.same_as}, which is not an earlier one")
            parts[name, array.diff] = part
    return list(parts.values())


def _attributes(part: _Part) -> Attributes:
    expires = fields.parse_expiry(part.stored)
    return Attributes(part.array.metadata, expires, persists=not (part.stored.transient or expires))


def _receive(references: References, upload: UploadStream, sent: Sequence[_Part]) -> list[Buffer]:
    """The parts' buffers, the last first."""
    sizes: dict[Pool, list[int]] = {}
    for part in sent:
        sizes.setdefault(part.pool, []).append(part.spec.nbytes)
    with attempt("put", sent[0].name) if len(sent) == 1 else attempt("put the batch that starts with", upload.names[0]):
        allocated = {pool: iter(references.allocate_many(pool, each)) for pool, each in sizes.items()}
    upload.fill(buffers := [next(allocated[part.pool]) for part in sent])
    for part, buffer in zip(sent, buffers, strict=True):
        moves.clear_padding(references, Operand(part.spec, buffer))
    return buffers[::-1]


def _shared(
    references: References, lock: WriteLock, part: _Part, parts: Sequence[_Part], operands: Sequence[Operand]
) -> Buffer:
    """The buffer that a part shares with a stored tensor, or with one of the `operands` of the parts before it."""
    if (ref := part.array.source) is not None:
        value = writes.locked_value(references, lock, ref)
        name, live, spec, buffer = ref.name, value.live, value.spec, value.buffer(ref.diff)
    else:
        assert part.array.same_as is not None
        other, (spec, buffer) = parts[part.array.same_as], operands[part.array.same_as]
        name, live = other.name, other.stored.live
    if live or part.stored.live:
        raise InvalidArgumentError(f"it cannot share memory with {quote(name)}, since one of them is live")
    if buffer is None or (spec.dtype, spec.nbytes, buffer.pool) != (part.spec.dtype, part.spec.nbytes, part.pool):
        raise InvalidArgumentError(f"it cannot share memory with {quote(name)}, which differs in dtype, size or device")
    if spec != part.spec and part.spec.nbytes > part.spec.logical().nbytes:  # its padding may be the other's elements
        moves.clear_padding(references, Operand(part.spec, buffer := moves.clone(references, buffer)))
    return buffer
