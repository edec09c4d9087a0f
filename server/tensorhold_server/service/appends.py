"""Appending rows. They go after the end of the tensor's buffer, where no view of an earlier version looks."""

from contextlib import ExitStack

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold_server.engine import moves, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, References
from tensorhold_server.plan.map import plan_reorder
from tensorhold_server.service import operands, writes
from tensorhold_server.service.fields import Ref
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Value


def check(ref: Ref, value: Value) -> None:
    """Refuse a tensor that cannot grow."""
    spec = value.spec
    if ref.diff:
        raise InvalidArgumentError("a diff follows its tensor's spec: append to the tensor, and its diff gets zeros")
    if value.live:
        raise FailedPreconditionError("it is live, so its size is fixed. Append to a copy of it, which is not live")
    if not spec.shape:
        raise InvalidArgumentError("it is a scalar, which has no first axis: reshape it to (1,) first")
    if spec.layout and spec.split_axis == 0:
        raise InvalidArgumentError(
            f"its layout {spec.layout} has the first axis in blocks, so new rows would lie among the old. "
            f"Reorder it to {spec.layout.axes} first"
        )


def appended(references: References, lock: WriteLock, ref: Ref, value: Value, operand: Operand) -> Value:
    """Write the rows, and return the tensor's next value. The caller must commit that at once."""
    check(ref, value)
    old, pool = value.spec, value.data.pool
    rows = patches.writable(references, _as_rows(references, operand, old), old.dtype)
    rows = moves.moved(references, rows, pool, temporary=True)
    spec = make_spec(old.dtype, (old.shape[0] + rows.spec.shape[0], *old.shape[1:]), old.layout)
    if spec.nbytes == old.nbytes:
        return value.successor(spec, value.data, value.diff)
    plan = plan_reorder(rows.spec, make_spec(old.dtype, rows.spec.shape, old.layout)).shifted(old.nbytes)
    with ExitStack() as undo:
        data = _longer(references, lock, ref.name, value.data, spec.nbytes, undo)
        diff = value.diff and _longer(references, lock, ref.name, value.diff, spec.nbytes, undo)
        pool.device.map(plan, rows.buffer, data)
        if diff:
            references.memory.written(moves.clear(references, diff, old.nbytes))
        references.memory.written(data)
        lock.confirm()
        undo.pop_all()
    return value.successor(spec, data, diff)


def _as_rows(references: References, operand: Operand, tensor: Spec) -> Operand:
    """The operand with the tensor's axes, in their order and with no layout."""
    given, buffer = operands.logical(references, operands.matched(references, operand, tensor, ()))
    row = tensor.shape[1:]
    if given.shape == row:
        shape = (1, *row)
    elif given.shape == (0,) or (given.shape and given.shape[1:] == row):  # an empty list has no other extents
        shape = (given.shape[0], *row)
    else:
        wanted = ", ".join(map(str, ("n", *row))) + "," * (not row)
        raise InvalidArgumentError(
            f"it has shape {tensor.shape}, so it takes rows of shape ({wanted}) or one of {row}, not {given.shape}"
        )
    return Operand(make_spec(given.dtype, shape), buffer)


def _longer(references: References, lock: WriteLock, name: str, buffer: Buffer, nbytes: int, undo: ExitStack) -> Buffer:
    """A buffer of that size which starts with this one's bytes. Nearly always it is this one, grown."""

    def copy() -> Buffer:
        moves.copy_bytes(buffer, longer := references.allocate_growing(buffer.pool, nbytes))
        return longer

    if (found := writes.exclusive_or_copied(references, lock, name, buffer, copy, despite_views=True)) is not buffer:
        return found
    before = buffer.nbytes
    if references.grow(buffer, nbytes):
        undo.callback(references.memory.shrink, buffer, before)
        return buffer
    try:
        return copy()
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"it has outgrown the place where a view keeps it, and to be copied {error}") from None
