"""What Reshape and Reorder share: a new form of a tensor, under its own name or another."""

import time
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError
from tensorhold._common.protocol.messages import parse_dtype, parse_index_message, parse_scalar
from tensorhold._common.tensor.channels import channel_axis, cropped
from tensorhold._common.tensor.index import Selection
from tensorhold._common.tensor.layout import Layout
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Pool, References
from tensorhold_server.persistence import LoggedOperation
from tensorhold_server.service import writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.derived import DerivedWrite
from tensorhold_server.service.fields import parse_axes, parse_ref
from tensorhold_server.store.registry import WriteLock
from tensorhold_server.store.value import Value

Transform: TypeAlias = pb.ReshapeRequest | pb.ReorderRequest

_CACHED_BYTES = 1024  # of a request


def transform(store: ServerState, call: Call, request: Transform, pool: Pool | None = None) -> tuple[str, Value]:
    """Commit the new form, and return its name and value. With no `pool`, it stays on the tensor's device."""
    ref, references = parse_ref(request.tensor), call.references
    if request.HasField("into"):
        with DerivedWrite(store, call, ref, request.into) as write:
            return write.name, write.commit(new_form(references, request, pool, write.operand), request)
    if not request.in_place:
        raise InvalidArgumentError("the request sets neither `into` nor `in_place`")
    if ref.diff:
        raise InvalidArgumentError("a diff follows its tensor's spec: change the tensor instead")
    with writes.lock_to_rewrite(store, call, ref) as lock:
        started = time.perf_counter()
        value = transformed(references, request, pool, lock, writes.locked_value(references, lock, ref))
        operation = LoggedOperation.of(request, ref.name)
        writes.commit_result(store, call, lock, value, operation, time.perf_counter() - started)
    return ref.name, value


def transformed(references: References, request: Transform, pool: Pool | None, lock: WriteLock, value: Value) -> Value:
    """The tensor's next value, for a request in place. It depends only on the arguments, so a restart can replay it."""
    replacing = None if value.live else lock
    spec, data = new_form(references, request, pool, Operand(value.spec, value.data), replacing)
    if value.live and data is not value.data:
        raise FailedPreconditionError("it is live, so its storage never moves. Ask for a new tensor instead")
    diff = None
    if value.diff:
        diff = new_form(references, request, pool, Operand(value.spec, value.diff), replacing, is_diff=True).buffer
    return value.successor(spec, data, diff)


def new_form(
    references: References,
    request: Transform,
    pool: Pool | None,
    src: Operand,
    lock: WriteLock | None = None,
    *,
    is_diff: bool = False,
) -> Operand:
    """What the request makes of `src`. A diff takes its tensor's new form, but none of the arithmetic.

    Give the tensor's write `lock` if the result will replace `src`. It may then take over that memory.
    """
    if isinstance(request, pb.ReorderRequest):
        return _reorder(references, request, src, pool, is_diff)
    spec = _reshaped(src.spec, tuple(request.shape), request.layout, request.resize)
    if spec == src.spec or (spec.size == src.spec.size and src.spec.split_axis is None):
        return Operand(spec, src.buffer)
    resized = partial(moves.resized, references, src, spec)
    if lock is None or not moves.is_prefix(src.spec, spec):
        return Operand(spec, resized())
    buffer = writes.exclusive_or_copied(references, lock, request.tensor.name, src.buffer, resized)
    return Operand(spec, references.prefix(buffer, spec.nbytes) if buffer is src.buffer else buffer)


def _reshaped(spec: Spec, shape: Shape, layout: str, resize: bool) -> Spec:
    if resize and not layout and len(shape) == len(spec.shape):
        return make_spec(spec.dtype, shape, spec.layout)
    if spec.layout and spec.layout.split and not resize:
        raise InvalidArgumentError(f"it has the blocked layout {spec.layout}: reorder it to {spec.layout.axes} first")
    if not resize and shape.count(-1) == 1:
        known = make_spec(spec.dtype, tuple(1 if extent == -1 else extent for extent in shape)).size
        if not known or spec.size % known:
            raise InvalidArgumentError(f"no extent for the -1 in {shape} gives its {spec.size} elements")
        shape = tuple(spec.size // known if extent == -1 else extent for extent in shape)
    result = make_spec(spec.dtype, shape, layout)
    if result.split_axis is not None:
        raise InvalidArgumentError(f"it moves no data, so it cannot give the blocked {result.layout}: use reorder")
    if not resize and result.size != spec.size:
        raise InvalidArgumentError(
            f"shape {spec.shape} has {spec.size} elements, and {shape} has {result.size}. resize_ changes the count"
        )
    return result


class _Reordering(NamedTuple):
    """What a request does to any tensor of one spec."""

    spec: Spec
    order: Shape | None
    picked: Selection | None
    channel: int | None
    scaling: numbers.Scaling | None


def _reorder(
    references: References, request: pb.ReorderRequest, src: Operand, pool: Pool | None, is_diff: bool
) -> Operand:
    # Without its names, a request is the same for every frame of a pipeline, so its bytes are a cache key.
    form = pb.ReorderRequest()
    form.CopyFrom(request)
    form.ClearField("tensor")
    form.ClearField("result")
    key = form.SerializeToString()
    parse = _parse_common_reorder if len(key) <= _CACHED_BYTES else _parse_reorder
    spec, order, picked, channel, scaling = parse(src.spec, key)
    affine = None if scaling is None or is_diff else scaling.on(references, src)
    return moves.reorder(references, src, spec, pool, order=order, affine=affine, channel=channel, picked=picked)


def _parse_reorder(src: Spec, serialized: bytes) -> _Reordering:
    request, spec, order, picked = pb.ReorderRequest.FromString(serialized), src, None, None
    if request.HasField("index"):
        spec, picked = cropped(spec, parse_index_message(request.index, spec))
    given = {role: table for role in ("scale", "bias", "mean", "std") if (table := getattr(request, role))}
    channel = channel_axis(spec, given)  # before parsing what may be millions
    if request.HasField("axes"):
        order = parse_axes(spec, request.axes)
        spec = _permuted(spec, order)
    elif request.layout:
        spec = spec.with_layout(request.layout)
    if request.dtype:
        spec = spec.with_dtype(parse_dtype(request.dtype, 1))
    elif given and spec.dtype.kind in "iub":
        raise InvalidArgumentError(
            f"it holds {spec.dtype}, so scale, bias, mean and std need a dtype, such as 'float32'"
        )
    tables = {role: list(map(parse_scalar, table)) for role, table in given.items()}
    return _Reordering(spec, order, picked, channel, numbers.for_reorder(src.dtype, spec.dtype, tables))


_parse_common_reorder = lru_cache(maxsize=1024)(_parse_reorder)


def _permuted(spec: Spec, order: Shape) -> Spec:
    if sorted(order) != list(range(len(spec.shape))):
        raise InvalidArgumentError(f"axes {order} do not name each of its {len(spec.shape)} axes once")
    layout = spec.layout and Layout("".join(spec.layout.axes[axis] for axis in order), *spec.layout[1:])
    return make_spec(spec.dtype, tuple(spec.shape[axis] for axis in order), layout)
