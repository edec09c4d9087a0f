"""CopyToHost."""

from functools import partial

from tensorhold._shared import wire
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError, attempt
from tensorhold._shared.index import Selection, select
from tensorhold._shared.messages import parse_dtype, parse_index_message
from tensorhold._shared.spec import Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Buffer, Memory, Pins, Pool
from tensorhold_server.registry import check_version, group_version, require
from tensorhold_server.service import reads, writes
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.fields import check_batch, parse_ref
from tensorhold_server.value import Value


def copy_to_host(store: Store, call: Call, request: pb.CopyToHostRequest) -> wire.Stream:
    form, pins = request.WhichOneof("form"), call.pins
    lending = form == "view" and call.lends and not request.view.copy
    if form == "view" and request.dtype:
        raise InvalidArgumentError("a view shows storage as it is, and takes no dtype")
    converts = bool(form and form != "view") or bool(request.dtype)
    homes: dict[Pool, Pool] = {}  # where the tensors of each device are lent
    parts, buffers, live = [], [], set()
    for name, diff, value in _snapshot(store, call, request, lending):
        spec, buffer = value.spec, value.data
        if lending and buffer.pool not in homes:
            homes[buffer.pool] = _view_pool(store.memory, buffer.pool, request.view)
        mirrored = lending and homes[buffer.pool] is not buffer.pool
        if diff or converts or mirrored or (spec.layout and spec.layout.split and not form):
            with attempt("view" if form == "view" else "read", name):
                if form == "view":
                    buffer = _viewed(pins, value, diff, homes.get(buffer.pool, buffer.pool))
                else:
                    spec, buffer = _converted(pins, value, diff, request)
        if value.live:
            live.add(buffer)
        parts.append(reads.tensor_head(name, value) + reads.array_head(spec))
        buffers.append(buffer)
    heads = parts if len(parts) == 1 else list(map(b"".join, wire.pages(parts, len)))
    return reads.lend(call, heads, buffers, live) if lending else reads.deliver(call, heads, buffers)


def _snapshot(store: Store, call: Call, request: pb.CopyToHostRequest, lending: bool) -> list[tuple[str, bool, Value]]:
    """Each name asked for, whether for its diff, and its value."""
    prefix = request.prefix if request.HasField("prefix") else None
    asked = request.tensors
    check_batch(len(asked))
    refs = list(map(parse_ref, asked))
    names = [ref.name for ref in refs]
    if refs and prefix is not None:
        raise InvalidArgumentError("a download takes tensors or a prefix, and not both")
    if lending:
        refs = [writes.with_storage(store, call, ref) for ref in refs]
    if request.HasField("wait"):
        newer = partial(_newer, store, call, names, prefix, request.wait.newer_than)
        found = reads.wait_for(store, call, names if prefix is None else [prefix], request.wait, newer)
    else:
        found = store.registry.snapshot(call.pins, names, prefix)
    if request.HasField("if_version"):
        check_version(group_version(found.values()), request.if_version)
    if prefix is not None:
        return [(name, False, value) for name, value in found.items()]
    return [(name, diff, require(found.get(name), name, version)) for name, diff, version in refs]


def _newer(store: Store, call: Call, names: list[str], prefix: str | None, version: int) -> dict[str, Value] | None:
    with Pins(store.memory) as pins:  # so that a waiter holds nothing
        values = store.registry.snapshot(pins, names, prefix)
        if group_version(values.values()) <= version or not all(name in values for name in names):
            return None
        call.pins.add([buffer for value in values.values() for buffer in value.buffers])
        return values


def _converted(pins: Pins, value: Value, diff: bool, request: pb.CopyToHostRequest) -> Operand:
    spec = value.spec
    dtype = parse_dtype(request.dtype, 1) if request.dtype else spec.dtype
    numbers.check_cast(spec.dtype, dtype)
    buffer = value.buffer(diff)
    if request.HasField("index"):
        picked = select(spec.shape, parse_index_message(request.index, spec))
        if buffer is not None and dtype == spec.dtype and _is_all_in_order(picked, spec):
            return Operand(make_spec(dtype, picked.shape), buffer)
        if buffer is not None:
            return moves.gather(pins, Operand(spec, buffer), picked, dtype)
        wanted = make_spec(dtype, picked.shape)
    else:
        wanted = (spec.with_layout(request.layout) if request.layout else spec.logical()).with_dtype(dtype)
        if buffer is not None:
            return moves.reorder(pins, Operand(spec, buffer), wanted, passing=True)
    return Operand(wanted, moves.zeros(pins, pins.memory.host, wanted.nbytes, passing=True))


def _is_all_in_order(picked: Selection, spec: Spec) -> bool:
    return picked.rows is None and picked.ranges == tuple(map(range, spec.storage_shape))


def _viewed(pins: Pins, value: Value, diff: bool, pool: Pool) -> Buffer:
    if value.live and pool is not value.data.pool:
        raise FailedPreconditionError(
            f"it is live on {value.data.device.name}, and a view on {pool.device.name} would be a copy that "
            "misses later writes. Use copy_to_host"
        )
    return moves.mirror(pins, reads.operand_of(pins, value, diff).buffer, pool)


def _view_pool(memory: Memory, home: Pool, view: pb.CopyToHostRequest.View) -> Pool:
    if view.device:
        return reads.lending_pool(memory, view.device)
    if not view.on_gpu:
        return home if home.lends else memory.host
    for pool in (home, *memory.pools.values()):
        if pool.lends and pool is not memory.host:
            return pool
    raise FailedPreconditionError("this server has no CUDA GPU to lend it on. View it as numpy or torch")
