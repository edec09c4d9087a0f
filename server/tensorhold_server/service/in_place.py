"""Writes in place, for Update and CopyFromHost: a request and at most one operand give a patch, which is run."""

from functools import partial
from typing import TypeAlias

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.protocol.messages import parse_index_message, parse_scalar
from tensorhold._common.tensor.dtypes import is_float
from tensorhold._common.tensor.index import Index
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers, patches
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.patches import Patch
from tensorhold_server.memory import References
from tensorhold_server.persistence import LoggedOperation, Overwrite, is_mapped
from tensorhold_server.plan.map import plan_bytes
from tensorhold_server.service import appends, operands, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Value

Assign: TypeAlias = pb.CopyFromHostRequest.Assign
Request: TypeAlias = pb.UpdateRequest | Assign
_OPERATORS: dict[int, numbers.Operator] = {
    pb.OPERATOR_ADD: "add",
    pb.OPERATOR_SUBTRACT: "subtract",
    pb.OPERATOR_MULTIPLY: "multiply",
    pb.OPERATOR_DIVIDE: "divide",
}


def write(
    store: ServerState,
    call: Call,
    lock: WriteLock,
    ref: Ref,
    value: Value,
    request: Request,
    operand: Operand | None,
    *,
    live: bool,
) -> Value:
    """Apply a request and commit it. `live` says that the operand may be a live tensor's storage."""
    references, disk = call.references, store.disk
    saved = disk is not None and value.attributes.persists
    mapped = saved and value.live and any(map(is_mapped, value.buffers))
    # Even an unsaved tensor's buffer may have had a saved name a moment ago, so a checkpoint may still be reading it.
    run = partial(apply, references, lock, ref, value, request, operand, disk.before_write if disk else None)
    if mapped and (buffer := value.buffer(ref.diff)):
        # Its file has the new bytes, so a restart must not run the request again.
        overwrite = Overwrite(value.buffers if _is_step(request) else (buffer,), run)
        value = writes.with_buffer(value, ref.diff, buffer)
        writes.commit(store, call, lock, {ref.name: value}, overwrite=overwrite)
        return value
    if disk is None or not saved or mapped:
        writes.commit(store, call, lock, {ref.name: (value := run())})
        return value
    if operand and live:  # views may write it at any moment, and the log must have the bytes that were used
        operand = operand._replace(buffer=moves.clone(references, operand.buffer, temporary=True))
    appended = operand.spec.size if operand and isinstance(request, Assign) and request.append else 0
    operation = LoggedOperation.of(request, ref.name, ref.diff, operand)
    with disk.operation(references, lock, operation, value, appended * value.spec.dtype.itemsize) as finish:
        value = apply(references, lock, ref, value, request, operand, disk.before_write)
        call.unsynced = finish(value)
    return value


def apply(
    references: References,
    lock: WriteLock,
    ref: Ref,
    value: Value,
    request: Request,
    operand: Operand | None,
    preserve: writes.Preserve | None = None,
) -> Value:
    """Write the tensor's bytes, and return its next value. The caller must commit that at once.

    The result depends only on the arguments, so a restart can replay it.
    """
    if isinstance(request, pb.UpdateRequest) and request.HasField("step"):
        return _stepped(references, lock, ref, value, request.step, preserve)
    if isinstance(request, Assign) and request.append:
        assert operand is not None
        return appends.appended(references, lock, ref, value, operand)
    patch = _patch(references, value, request, operand)
    if operand and patch.src is value.buffer(ref.diff):
        # The operand is the buffer being written. That is safe only if each element reads just itself.
        elementwise = operand.spec == value.spec and not _is_indexed(request)
        patch = patch._replace(src=None if elementwise else moves.clone(references, operand.buffer, temporary=True))
    return writes.patched(references, lock, ref, value, patch, preserve)


def _patch(references: References, value: Value, request: Request, operand: Operand | None) -> Patch:
    spec, pool = value.spec, value.data.pool

    def assigning(source: Operand, index: Index | None, alpha: numbers.Number | None) -> Patch:
        return patches.assign(references, spec, pool, operands.matched(references, source, spec, index), index, alpha)

    if not isinstance(request, pb.UpdateRequest):
        assert operand is not None
        if request.operator:
            operator = _parse_operator(request.operator)
            return patches.operate(references, spec, pool, operator, operands.matched(references, operand, spec, None))
        return assigning(operand, _index(request, spec), parse_scalar(request.add) if request.HasField("add") else None)
    match request.WhichOneof("op"):
        case "fill":
            return patches.fill(references, spec, pool, parse_scalar(request.fill))
        case "scale":
            return patches.scale(spec, parse_scalar(request.scale))
        case "add":
            alpha = parse_scalar(request.add.alpha, 1)
            if operand is None:
                number = parse_scalar(request.add.scalar)
                if is_float(spec.dtype):  # the product may fit a narrow type where the number does not
                    number, alpha = number * alpha, 1
                operand = moves.constant(references, pool, numbers.scalar(number, spec.dtype))
            return assigning(operand, _index(request.add, spec), alpha)
        case "arithmetic":
            other = (
                operands.matched(references, operand, spec, None)
                if operand
                else parse_scalar(request.arithmetic.scalar)
            )
            return patches.operate(references, spec, pool, _parse_operator(request.arithmetic.operator), other)
    raise InvalidArgumentError("the request sets no op")


def _stepped(
    references: References,
    lock: WriteLock,
    ref: Ref,
    value: Value,
    step: pb.UpdateRequest.Step,
    preserve: writes.Preserve | None,
) -> Value:
    if ref.diff:
        raise InvalidArgumentError("a diff has no diff of its own")
    patch = patches.step(value.spec, value.diff or value.data, parse_scalar(step.rate, 1))
    if value.diff is None:
        return value.successor(value.spec, value.data, None)
    if preserve and step.zero_diff and value.live:
        preserve(value.diff, plan_bytes(value.diff.nbytes))
    value = writes.patched(references, lock, ref, value, patch, preserve)
    if step.zero_diff:
        value.diff = moves.clear(references, value.diff) if value.live and value.diff else None
    return value


def _is_step(request: Request) -> bool:
    return isinstance(request, pb.UpdateRequest) and request.HasField("step")


def _is_indexed(request: Request) -> bool:
    return (request.add if isinstance(request, pb.UpdateRequest) else request).HasField("index")


def _index(message: pb.UpdateRequest.Add | Assign, spec: Spec) -> Index | None:
    return parse_index_message(message.index, spec) if message.HasField("index") else None


def _parse_operator(code: int) -> numbers.Operator:
    if code not in _OPERATORS:
        raise InvalidArgumentError(f"operator {code} is not one of the Operator values")
    return _OPERATORS[code]
