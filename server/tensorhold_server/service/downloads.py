"""CopyToHost."""

from collections.abc import Sequence

from tensorhold._shared import wire
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError, attempt
from tensorhold._shared.index import select
from tensorhold._shared.messages import parse_dtype, parse_index_message
from tensorhold._shared.spec import make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Pins, Pool
from tensorhold_server.registry import check_version, group_version, require
from tensorhold_server.service import reads, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.fields import Ref, check_batch, if_version, parse_ref
from tensorhold_server.value import Value


def copy_to_host(store: Store, call: Call, request: pb.CopyToHostRequest) -> wire.Stream:
    form = request.WhichOneof("form")
    lending = form == "view" and call.lends and not request.view.copy
    if form == "view" and request.dtype:
        raise InvalidArgumentError("a view shows storage as it is, and takes no dtype")
    refs, values = _snapshot(store, call, request, lending)
    items = [(ref.name, value) for ref, value in zip(refs, values, strict=True)]
    converts = form in ("index", "layout") or bool(request.dtype)
    operands = []
    for ref, value in zip(refs, values, strict=True):
        if not (converts or lending or ref.diff) and value.spec.shape == value.spec.storage_shape:
            operands.append(Operand(value.spec, value.data))
            continue
        with attempt("view" if form == "view" else "read", ref.name):
            if form != "view":
                operands.append(_converted(call.pins, value, ref.diff, request))
            elif lending:
                operands.append(_lendable(call.pins, value, ref.diff, request.view))
            else:
                operands.append(reads.operand_of(call.pins, value, ref.diff))
    if not lending:
        return reads.deliver(call, pb.CopyToHostResponse, items, operands)
    live: set[Buffer] = {each.buffer for each, value in zip(operands, values, strict=True) if value.live}
    return reads.lend(call, pb.CopyToHostResponse, items, operands, live)


def _snapshot(
    store: Store, call: Call, request: pb.CopyToHostRequest, lending: bool
) -> tuple[Sequence[Ref], list[Value]]:
    check_batch(request.tensors)
    refs = [parse_ref(ref) for ref in request.tensors]
    names = [ref.name for ref in refs]
    prefix = request.prefix if request.HasField("prefix") else None
    if refs and prefix is not None:
        raise InvalidArgumentError("a download takes tensors or a prefix, and not both")
    if lending:
        _give_live_tensors_their_diffs(store, call, refs)

    def newer() -> dict[str, Value] | None:
        with Pins(store.memory) as pins:  # so that a waiter holds nothing
            values = store.registry.snapshot(pins, names, prefix).values
            if group_version(values.values()) <= request.wait.newer_than or not all(n in values for n in names):
                return None
            call.pins.add([buffer for value in values.values() for buffer in value.buffers])
            return values

    if request.HasField("wait"):
        found = reads.wait_for(store, call, names if prefix is None else [prefix], request.wait, newer)
    else:
        found = store.registry.snapshot(call.pins, names, prefix).values
    if prefix is None:
        values = [require(found.get(ref.name), ref.name, ref.if_version) for ref in refs]
    else:
        refs, values = list(map(Ref, found)), list(found.values())
    if request.HasField("if_version"):
        check_version(group_version(values), if_version(request))
    return refs, values


def _give_live_tensors_their_diffs(store: Store, call: Call, refs: Sequence[Ref]) -> None:
    """A live view is written through, so it cannot be of passing zeros."""

    def with_diff(_: object, value: Value) -> Value:
        return writes.with_buffer(value, True, value.diff or moves.zeros(call.pins, value.data.pool, value.spec.nbytes))

    for ref in refs:
        if ref.diff and (value := store.registry.peek(ref.name)) and value.live and value.diff is None:
            writes.rewrite(store, ref, with_diff)


def _converted(pins: Pins, value: Value, diff: bool, request: pb.CopyToHostRequest) -> Operand:
    spec = value.spec
    dtype = parse_dtype(request.dtype, 1) if request.dtype else spec.dtype
    numbers.check_cast(spec.dtype, dtype)
    buffer = value.buffer(diff)
    if request.HasField("index"):
        picked = select(spec.shape, parse_index_message(request.index, spec))
        if buffer is not None:
            return moves.gather(pins, Operand(spec, buffer), picked, dtype)
        wanted = make_spec(dtype, picked.shape)
    else:
        wanted = (spec.with_layout(request.layout) if request.layout else spec.logical()).with_dtype(dtype)
        if buffer is not None:
            return moves.reorder(pins, Operand(spec, buffer), wanted, passing=True)
    return Operand(wanted, moves.zeros(pins, pins.memory.host, wanted.nbytes, passing=True))


def _lendable(pins: Pins, value: Value, diff: bool, view: pb.CopyToHostRequest.View) -> Operand:
    spec, buffer = reads.operand_of(pins, value, diff)
    pool = _view_pool(pins, buffer, view)
    if value.live and pool is not buffer.pool:
        raise FailedPreconditionError(
            f"it is live on {buffer.device.name}, and a view on {pool.device.name} would be a copy that "
            "misses later writes. Use copy_to_host"
        )
    return Operand(spec, moves.mirror(pins, buffer, pool))


def _view_pool(pins: Pins, buffer: Buffer, view: pb.CopyToHostRequest.View) -> Pool:
    memory = pins.memory
    if view.device:
        return reads.lending_pool(memory, view.device)
    if buffer.pool.lends and not (view.on_gpu and buffer.pool is memory.host):
        return buffer.pool
    if not view.on_gpu:
        return memory.host
    for pool in memory.pools.values():
        if pool.lends and pool is not memory.host:
            return pool
    raise FailedPreconditionError("this server has no CUDA GPU to lend it on. View it as numpy or torch")
