"""CopyToHost: a download or a view, of some tensors or of a prefix."""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, TensorholdError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import if_version, parse_dtype, parse_index_message
from tensorhold._common.tensor.dtypes import is_text
from tensorhold._common.tensor.index import Selection, select
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, numbers, results
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Buffer, Pool, References
from tensorhold_server.service import delivery, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref, check_batch, describe, parse_ref
from tensorhold_server.store.registry import Group, check_version, require
from tensorhold_server.store.value import Value

_TENSORS = pb.CopyToHostResponse.TENSORS_FIELD_NUMBER

_Found: TypeAlias = list[tuple[str, bool, Value]]  # each name, whether its diff is meant, and its value


def copy_to_host(store: ServerState, call: Call, request: pb.CopyToHostRequest) -> wire.Stream:
    form = request.WhichOneof("form")
    lending = form == "view" and call.lends and not request.view.copy
    if form == "view" and request.dtype:
        raise InvalidArgumentError("a view shows storage as it is, and takes no dtype")
    found, version = _snapshot(store, call, request, lending)
    parts = [pb.CopyToHostResponse(version=version).SerializeToString()] if version else []
    if lending and not _is_only_zeros(found, request.view):
        return _views(call, parts, found, request.view)
    items: list[delivery.Item] = []
    name = ""
    try:
        for name, diff, value in found:
            spec, item = _in_form(call.references, value, value.buffer(diff), request, form)
            items.append(item)
            parts.append(describe(_TENSORS, name, value) + reads.array_head(spec))
        call.stripes = request.stripes
        return delivery.deliver(call, wire.joined_pages(parts), items)
    except TensorholdError:
        with attempt("read", name):
            raise


def _views(call: Call, parts: list[bytes], found: _Found, view: pb.CopyToHostRequest.View) -> wire.Stream:
    """`parts` is the start of the response, to which this adds each tensor's description."""
    homes: dict[Pool, Pool] = {}  # where the tensors of each device are lent
    buffers, live = [], set()
    for name, diff, value in found:
        buffer = value.data
        if buffer.pool not in homes:
            homes[buffer.pool] = _view_pool(call.references.memory, buffer.pool, view)
        if diff or homes[buffer.pool] is not buffer.pool:
            with attempt("view", name):
                buffer = _viewed(call.references, value, diff, homes[buffer.pool])
            buffer.last_name = name, value.version  # no name holds a mirror, so none would be known for it
        if value.live:
            live.add(buffer)
        parts.append(describe(_TENSORS, name, value) + reads.array_head(value.spec))
        buffers.append(buffer)
    return delivery.lend(call, wire.joined_pages(parts), buffers, live)


def _is_only_zeros(found: _Found, view: pb.CopyToHostRequest.View) -> bool:
    """On the host, a copy of an unwritten diff is as good as a view, and takes none of the store's memory."""
    return bool(found) and all(diff and value.diff is None for _, diff, value in found) and view.device == "cpu"


def _snapshot(store: ServerState, call: Call, request: pb.CopyToHostRequest, lending: bool) -> tuple[_Found, int]:
    """The tensors that the request asks for, at one moment. With a prefix, also the group's version."""
    prefix = request.prefix if request.HasField("prefix") else None
    asked = request.tensors
    check_batch(len(asked))
    refs = list(map(parse_ref, asked))
    names = [ref.name for ref in refs]
    if refs and prefix is not None:
        raise InvalidArgumentError("a download takes tensors or a prefix, and not both")
    if lending:
        refs = [writes.with_storage(store, call, ref) for ref in refs]
    required = if_version(request)
    if request.HasField("wait"):
        newer = partial(_newer, store, call, names, prefix, request.wait.newer_than)
        group = reads.wait_for(store, call, names if prefix is None else [prefix], request.wait, newer)
    elif prefix is not None or required is not None:
        group = store.registry.group_snapshot(call.references, names, prefix)
    else:  # Nothing depends on the version of the names as a group.
        return _required(refs, store.registry.snapshot(call.references, names)), 0
    check_version(group.version, required)
    if prefix is None:
        return _required(refs, group.values), 0
    found = group.values if request.own_versions else group.showing_version()
    return [(name, False, value) for name, value in found.items()], group.version


def _required(refs: list[Ref], values: Mapping[str, Value]) -> _Found:
    return [(ref.name, ref.diff, require(values.get(ref.name), ref.name, ref.if_version)) for ref in refs]


def _newer(store: ServerState, call: Call, names: list[str], prefix: str | None, version: int) -> Group | None:
    with References(store.memory) as references:  # so that nothing stays referenced while the call goes on waiting
        group = store.registry.group_snapshot(references, names, prefix)
        if group.version <= version or not all(name in group.values for name in names):
            return None
        call.references.add([buffer for value in group.values.values() for buffer in value.buffers])
        return group


def _in_form(
    references: References, value: Value, buffer: Buffer | None, request: pb.CopyToHostRequest, form: str | None
) -> tuple[Spec, delivery.Item]:
    """One of the value's buffers in the `form` and dtype that the request asks for. None is an unwritten diff."""
    spec = wanted = value.spec
    converts = not (is_text(spec.dtype) and request.HasField("prefix"))  # labels may lie beside the numbers
    if request.dtype and converts:
        wanted = spec.with_dtype(parse_dtype(request.dtype, 1))
        numbers.check_cast(spec.dtype, wanted.dtype)
        if buffer is None and wanted != spec and spec.dtype.name == "float8_e8m0fnu":  # its zero byte does not mean 0
            buffer = reads.operand_of(references, value, True).buffer
    if form == "index":
        picked, dtype = select(spec.shape, parse_index_message(request.index, spec)), wanted.dtype
        wanted = make_spec(dtype, picked.shape)
        if buffer is not None:
            as_it_is = dtype == spec.dtype and _is_all_in_order(picked, spec)
            return wanted, buffer if as_it_is else results.Gathered(Operand(spec, buffer), picked, dtype)
    elif request.layout and (converts or spec.layout):
        wanted = wanted.with_layout(request.layout)
    elif form != "view" and spec.layout and spec.layout.split:
        wanted = wanted.logical()
    if buffer is None:
        return wanted, results.Filled(references.memory.host, (wanted,))
    return wanted, buffer if wanted is spec or wanted == spec else results.Reordered(Operand(spec, buffer), wanted)


def _is_all_in_order(picked: Selection, spec: Spec) -> bool:
    return picked.rows is None and picked.ranges == tuple(map(range, spec.storage_shape))


def _viewed(references: References, value: Value, diff: bool, pool: Pool) -> Buffer:
    if value.live and pool is not value.data.pool:
        raise FailedPreconditionError(
            f"it is live on {value.data.device.name}, and a view on {pool.device.name} would be a copy that "
            "misses later writes. Use copy_to_host, view it on its own device, or make it with device='cpu'"
        )
    buffer = value.buffer(diff)
    return (
        moves.zeros(references, pool, value.spec.nbytes) if buffer is None else moves.mirror(references, buffer, pool)
    )


def _view_pool(memory: Allocator, home: Pool, view: pb.CopyToHostRequest.View) -> Pool:
    if view.device:
        return reads.lending_pool(memory, view.device)
    if not view.on_gpu:
        return home if home.lends else memory.host
    for pool in (home, *memory.pools.values()):
        if pool.lends and pool is not memory.host:
            return pool
    raise FailedPreconditionError("this server has no CUDA GPU to lend it on. View it as numpy or torch")
