"""Writes in place. Each is checked and staged here, so that running it can no longer fail."""

from functools import lru_cache
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import DType, is_float, is_number, to_stored_only
from tensorhold._common.tensor.index import Index, select
from tensorhold._common.tensor.spec import Spec
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.numbers import Number, Operator
from tensorhold_server.memory import Buffer, Pool, References
from tensorhold_server.plan.map import Affine, MapPlan, plan_broadcast, plan_reorder, plan_scatter


class Patch(NamedTuple):
    plan: MapPlan
    src: Buffer | None  # on the tensor's device; None is the buffer being written


def fill(references: References, spec: Spec, pool: Pool, number: Number) -> Patch:
    return assign(references, spec, pool, moves.constant(references, pool, numbers.scalar(number, spec.dtype)), ())


def scale(spec: Spec, factor: Number) -> Patch:
    return Patch(plan_reorder(spec, spec, None, numbers.for_scaling(factor, spec.dtype)), None)


def step(spec: Spec, diff: Buffer, rate: Number) -> Patch:
    return Patch(plan_reorder(spec, spec, None, numbers.for_subtracting(rate, spec.dtype)), diff)


def assign(
    references: References, spec: Spec, pool: Pool, src: Operand, index: Index | None, alpha: Number | None = None
) -> Patch:
    """`tensor[index] = src`, or with `alpha`, `tensor[index] += alpha * src`.

    With no index, axes of the same letters are matched up, whatever their order and blocks.
    """
    src = writable(references, src, spec.dtype)
    affine = None if alpha is None else numbers.for_adding(alpha, src.spec.dtype, spec.dtype)
    return _writing(references, spec, pool, src, index, affine)


def operate(references: References, spec: Spec, pool: Pool, operator: Operator, other: Operand | Number) -> Patch:
    """`tensor += other`, `-=`, `*=` or `/=`, by NumPy's rules. Axes are matched up as `assign` does with no index."""
    if not isinstance(other, Operand):
        common = numbers.operand_type(operator, spec.dtype, float if isinstance(other, float) else int)
        other = moves.constant(references, pool, numbers.scalar(other, common))
    if len(other.spec.shape) > len(spec.shape):  # NumPy drops leading axes of length 1 only to assign
        raise InvalidArgumentError(f"an array of shape {other.spec.shape} does not broadcast to shape {spec.shape}")
    common = numbers.operand_type(operator, spec.dtype, other.spec.dtype)
    if is_float(common) and common.itemsize == 1:  # the only types that NumPy rounds an operand to
        other = moves.reorder(references, other, other.spec.with_dtype(common), temporary=True)
    return _writing(references, spec, pool, other, None, numbers.for_operator(operator, spec.dtype, common))


def _writing(
    references: References, spec: Spec, pool: Pool, src: Operand, index: Index | None, affine: Affine | None
) -> Patch:
    if index is None and _same_letters(src.spec, spec):
        src = moves.moved(references, src, pool, temporary=True)
        return Patch(plan_reorder(src.spec, spec, None, affine), src.buffer)
    flat = src.spec.logical()
    plan = plan_scatter(flat, spec, select(spec.shape, index), affine) if index else plan_broadcast(flat, spec, affine)
    return Patch(plan, moves.reorder(references, src, flat, pool, temporary=True).buffer)


@lru_cache(maxsize=1024)
def _same_letters(src: Spec, dst: Spec) -> bool:
    if src.layout is None or dst.layout is None or sorted(src.layout.axes) != sorted(dst.layout.axes):
        return False
    if (found := src.with_layout(dst.layout.axes).shape) == dst.shape:
        return True
    if src.layout.axes == dst.layout.axes:
        return False  # it may still broadcast
    raise InvalidArgumentError(f"it has shape {dst.shape}, and in {dst.layout.axes} order the other has {found}")


def writable(references: References, src: Operand, dtype: DType) -> Operand:
    """`src` in a form that a map can write into a tensor of that dtype, if the rules let it."""
    given = src.spec.dtype
    if given == dtype or is_number(dtype):
        numbers.check_writable(references, src, dtype)
        return src
    # Devices only move text and complex numbers, so these few conversions happen on the host.
    converted = to_stored_only(moves.fetch(src), dtype)
    return Operand(src.spec.with_dtype(dtype), moves.constant(references, src.buffer.pool, converted).buffer)
