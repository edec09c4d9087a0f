"""Making a new buffer from an old one: copies, transfers, reorders, gathers and reductions."""

import threading
from typing import NamedTuple

import numpy as np

from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.index import Selection, select
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold_server.devices.base import Span
from tensorhold_server.engine.transfers import copied_chunks, host_bytes, write_bytes
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.plan.map import Affine, plan_bytes, plan_clear_padding, plan_gather, plan_reorder
from tensorhold_server.plan.reduce import ReducePlan

_mirroring = threading.Lock()


class Operand(NamedTuple):
    spec: Spec
    buffer: Buffer


def constant(references: References, pool: Pool, array: Array) -> Operand:
    buffer = references.allocate(pool, array.nbytes, temporary=True)
    pool.device.write(buffer, 0, raw_bytes(array))
    return Operand(make_spec(array.dtype, array.shape), buffer)


def fetch(operand: Operand) -> Array:
    array = np.empty(operand.spec.storage_shape, operand.spec.dtype)
    operand.buffer.device.read(operand.buffer, 0, raw_bytes(array))
    return array


def clear(references: References, buffer: Buffer, start: int = 0) -> Buffer:
    zero = constant(references, buffer.pool, np.zeros(1, np.uint64)).buffer
    buffer.device.map(plan_bytes(buffer.nbytes - start, start=start, repeat=True), zero, buffer)
    return buffer


def zeros(references: References, pool: Pool, nbytes: int, *, temporary: bool = False) -> Buffer:
    return clear(references, references.allocate(pool, nbytes, temporary=temporary))


def clear_padding(references: References, operand: Operand) -> None:
    spec, buffer = operand
    if spec.layout and spec.nbytes > spec.size * spec.dtype.itemsize:
        zero = constant(references, buffer.pool, np.zeros(1, spec.dtype)).buffer
        buffer.device.map(plan_clear_padding(spec), zero, buffer)


def copy_bytes(src: Buffer, dst: Buffer) -> None:
    """Copy as many bytes as both buffers have, between any two devices."""
    nbytes = min(src.nbytes, dst.nbytes)
    if (source := host_bytes(src)) is not None:
        dst.device.write(dst, 0, source[:nbytes])
    elif (target := host_bytes(dst)) is not None:
        src.device.read(src, 0, target[:nbytes])
    elif src.pool is dst.pool:
        src.device.map(plan_bytes(nbytes), src, dst)
    else:
        start = 0
        for chunk in copied_chunks(src.device, Span(src.slab, src.offset, nbytes)):
            write_bytes(dst, start, chunk)
            start += len(chunk)


def clone(references: References, buffer: Buffer, pool: Pool | None = None, *, temporary: bool = False) -> Buffer:
    copy = references.allocate(pool or buffer.pool, buffer.nbytes, temporary=temporary)
    copy_bytes(buffer, copy)
    return copy


def moved(references: References, operand: Operand, pool: Pool, *, temporary: bool = False) -> Operand:
    if operand.buffer.pool is pool:
        return operand
    return Operand(operand.spec, clone(references, operand.buffer, pool, temporary=temporary))


def mirror(references: References, buffer: Buffer, pool: Pool) -> Buffer:
    """The buffer's contents on that device. The copy is cached, so that many readers share one."""
    if buffer.pool is pool:
        return buffer
    if found := references.mirror_of(buffer, pool):
        return found
    with _mirroring:
        if not (found := references.mirror_of(buffer, pool)):
            found = clone(references, buffer, pool)
            references.memory.keep_mirror(buffer, found)
    return found


def is_prefix(old: Spec, new: Spec) -> bool:
    """Whether resizing from one to the other only drops the end of the storage."""
    if old.split_axis is None and new.split_axis is None:
        return new.nbytes < old.nbytes
    return old.layout == new.layout and old.split_axis != 0 and old.shape[1:] == new.shape[1:] and new.size < old.size


def resized(references: References, src: Operand, spec: Spec) -> Buffer:
    """A buffer for `spec` with the leading elements of `src`, in logical order, and then zeros."""
    if is_prefix(src.spec, spec):
        buffer = references.allocate(src.buffer.pool, spec.nbytes)
        copy_bytes(src.buffer, buffer)
        return buffer
    flat = src.buffer if src.spec.split_axis is None else _leading(references, src, spec.size)
    buffer = references.allocate(flat.pool, spec.logical().nbytes, temporary=spec != spec.logical())
    copy_bytes(flat, buffer)
    if flat.nbytes < buffer.nbytes:
        clear(references, buffer, flat.nbytes)
    return reorder(references, Operand(spec.logical(), buffer), spec).buffer


def _leading(references: References, src: Operand, count: int) -> Buffer:
    """Its first `count` elements in logical order, or all that it has, and at most as many more."""
    index, inner = [], src.spec.size
    for extent in src.spec.shape if inner else ():
        inner //= extent
        index.append(slice(-(-count // inner)))
        if count > inner:
            break
    picked, dtype = select(src.spec.shape, tuple(index)), src.spec.dtype
    buffer = references.allocate(src.buffer.pool, make_spec(dtype, picked.shape).nbytes, temporary=True)
    buffer.device.map(plan_gather(src.spec, picked, dtype), src.buffer, buffer)
    return buffer


def reorder(
    references: References,
    src: Operand,
    spec: Spec,
    pool: Pool | None = None,
    *,
    order: Shape | None = None,
    affine: Affine | None = None,
    channel: int | None = None,
    picked: Selection | None = None,
    temporary: bool = False,
) -> Operand:
    """As `plan_reorder`, onto any device. Where nothing would change, it is the same buffer."""
    pool = pool or src.buffer.pool
    as_it_lies = picked is None and (order is None or list(order) == sorted(order))
    if as_it_lies and affine is None and (spec is src.spec or spec == src.spec):
        return moved(references, src, pool, temporary=temporary)
    # Transfer whichever form is smaller. If they are the same size, let the GPU do the reorder.
    if (src.spec.nbytes, src.buffer.pool is not references.memory.host) <= (spec.nbytes, False):
        src = moved(references, src, pool, temporary=True)
    here = src.buffer.pool
    buffer = references.allocate(here, spec.nbytes, temporary=temporary or here is not pool)
    here.device.map(plan_reorder(src.spec, spec, order, affine, channel, picked), src.buffer, buffer)
    return moved(references, Operand(spec, buffer), pool, temporary=temporary)


def reduce(references: References, src: Buffer, plan: ReducePlan, *, temporary: bool = False) -> list[Operand]:
    buffers = references.allocate_many(src.pool, [spec.nbytes for spec in plan.results], temporary=temporary)
    src.device.reduce(plan, src, buffers)
    return list(map(Operand, plan.results, buffers))
