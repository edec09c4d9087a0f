"""Edits of live tensors. Other processes write such a tensor all the while, so only what an edit changed is written."""

import hashlib
from functools import partial

import numpy as np

from tensorhold._common.errors import InvalidArgumentError, VersionConflictError
from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor import changes
from tensorhold._common.tensor.changes import Changes
from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.spec import Spec
from tensorhold_server.engine import moves, transfers
from tensorhold_server.engine.element_writer import ElementWriter
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.persistence import Overwrite
from tensorhold_server.service import fields, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.upload_stream import UploadStream
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Value


def merge(store: ServerState, call: Call, upload: UploadStream, ref: fields.Ref, since: int, digest: bytes) -> Value:
    """Commit the changed elements of an edit, which the client has worked out and sent."""
    buffers = call.references.allocate_many(
        store.memory.host, [array.spec().nbytes for array in upload.arrays], temporary=True
    )
    upload.fill(buffers)
    mask, values = map(_bytes, buffers)
    return _commit(store, call, ref, since, Changes(mask, values, digest))


def edit(store: ServerState, call: Call, upload: UploadStream, ref: fields.Ref, lender: Pool, keep: bool) -> Value:
    """Lend the client a copy of the tensor, and commit the elements that differ in it afterwards."""
    references, host = call.references, store.memory.host
    value, (spec, storage) = reads.read(store, call, ref)
    before = moves.clone(references, storage, host, temporary=True)
    lent = moves.clone(references, before, lender) if keep else moves.zeros(references, lender, spec.nbytes)
    upload.fill([lent], fields.describe_upload(ref.name, value))
    after = moves.moved(references, Operand(spec, lent), host, temporary=True).buffer
    found = changes.between(*(_bytes(buffer).view(spec.dtype) for buffer in (before, after)))
    return _commit(store, call, ref._replace(if_version=None), value.version, found)


def _bytes(buffer: Buffer) -> Array:
    memory = transfers.host_bytes(buffer)
    assert memory is not None
    return memory


def _commit(store: ServerState, call: Call, ref: fields.Ref, since: int, edited: Changes) -> Value:
    with writes.lock_to_rewrite(store, call, ref) as lock:
        value = writes.locked_value(call.references, lock, ref)
        if not value.live or (value.created or value.version) > since:
            raise VersionConflictError("it was replaced meanwhile")
        buffer = value.buffer(ref.diff) or moves.zeros(call.references, value.data.pool, value.spec.nbytes)
        _check(Operand(value.spec, buffer), edited)
        write = partial(_write, call.references, lock, Operand(value.spec, buffer), edited)
        overwrite = Overwrite((buffer,), write) if buffer in value.buffers else None
        if overwrite is None:  # it is a new diff, which nobody can see yet
            write()
        value = writes.with_buffer(value, ref.diff, buffer)
        writes.commit(store, call, lock, {ref.name: value}, overwrite=overwrite)
    return value


def _check(tensor: Operand, edited: Changes) -> None:
    """Refuse changes that do not fit the tensor, or that would erase another's write."""
    spec, buffer = tensor
    bits = changes.bits_dtype(spec.dtype.itemsize)
    size = spec.nbytes // bits.itemsize
    if len(edited.mask) != ceil_div(size, 8) or (size % 8 and edited.mask[-1] >> size % 8):
        raise InvalidArgumentError(f"the mask must have a bit for each of the {size} elements stored, and no more")
    digest, nbytes = hashlib.sha256(), 0
    for positions in changes.marked(edited.mask, bits.itemsize):
        first = int(positions[0])
        present = np.empty(positions[-1] + 1 - first, bits)
        buffer.device.read(buffer, first * bits.itemsize, raw_bytes(present))
        digest.update(raw_bytes(present[positions - first]).data)
        nbytes += len(positions) * bits.itemsize
    if nbytes != len(edited.values):
        raise InvalidArgumentError(f"the mask marks {nbytes} bytes, and the values have {len(edited.values)}")
    if digest.digest() != edited.digest:
        raise VersionConflictError("an element that this edit changed was also written by someone else meanwhile")


def _write(references: References, lock: WriteLock, tensor: Operand, edited: Changes) -> None:
    spec, buffer = tensor
    left = edited.values.view(changes.bits_dtype(spec.dtype.itemsize))
    writer = ElementWriter(references, tensor)
    lock.confirm()
    for positions in changes.marked(edited.mask, left.itemsize):
        values, left = left[: len(positions)], left[len(positions) :]
        if (real := _outside_padding(spec, positions)) is not None:
            positions, values = positions[real], values[real]
        writer.write(positions, values)
    references.memory.written(buffer)


def _outside_padding(spec: Spec, positions: Array) -> Array | None:
    """Which of these positions in storage hold an element. None if it has no blocks, so that all do."""
    if (axis := spec.split_axis) is None:
        return None
    lanes, blocks = spec.storage_shape[-1], spec.storage_shape[axis]
    return np.asarray(positions // spec.steps[axis] % blocks * lanes + positions % lanes < spec.shape[axis])
