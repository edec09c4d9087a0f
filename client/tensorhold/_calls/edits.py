"""`Tensor.edit`: an array to write, committed when its block ends."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings
from tensorhold._arrays.kinds import copied_as_kind
from tensorhold._arrays.mappings import HostMapping
from tensorhold._arrays.sources import on_host
from tensorhold._calls import requests, uploads, views
from tensorhold._common.errors import DeadlineError, FailedPreconditionError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.framing import close_all
from tensorhold._common.protocol.messages import if_version, parse_spec
from tensorhold._common.tensor import changes
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.effects import Offload, Suspend, offload
from tensorhold._transport import COMMIT, Exchange, Transport
from tensorhold._transport.connection import Connection, in_doubt
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo, TensorRef

_open: dict[HostMapping, list[int]] = {}  # the edits under way and their descriptors, which a child must give up


class _Edit(NamedTuple):
    connection: Connection
    ref: TensorRef
    kind: str
    keep: bool
    seen: Callable[[TensorInfo], object]


class _Lender(NamedTuple):
    name: str  # the server's name for the device
    ordinal: int | None = None  # this process's number for that GPU


async def edit(
    connection: Connection, ref: TensorRef, kind: str, keep: bool, seen: Callable[[TensorInfo], object]
) -> None:
    """Suspends to hand the array to the caller's `with` block, and commits if the driver then resumes it."""
    tensor = (await connection.call("List", pb.ListRequest(tensor=ref))).tensors[0]
    seen(tensor)
    lender = None
    if (await connection.transport()).lends:
        lender = await offload(0 if kind == "numpy" else math.inf, _lender, connection.server, tensor, kind)
    if lender is None or tensor.live:
        await _on_a_copy(_Edit(connection, ref, kind, keep, seen), tensor, lender)
    else:
        await _on_a_loan(_Edit(connection, ref, kind, keep, seen), lender)


def _lender(server: pb.InfoResponse, tensor: TensorInfo, kind: str) -> _Lender | None:
    """The device whose memory to borrow, or None if this process can map none. It may start CUDA, which is slow."""
    devices = sorted(server.devices, key=lambda device: device.name != tensor.device)
    for device in {"numpy": [], "torch": devices[:1], "cupy": devices}[kind]:
        if device.gpu_uuid and (gpu := _gpu.mappable(device.gpu_uuid, kind)):
            return _Lender(device.name, gpu.ordinal)
    return None if kind == "cupy" else _Lender("cpu")


async def _on_a_copy(edit: _Edit, tensor: TensorInfo, lender: _Lender | None) -> None:
    """Edit a copy, on the device that a loan would be on, and upload it: for a live tensor, only what changed."""
    connection, ref, kind, keep, seen = edit
    before = None
    if keep or tensor.live:
        (tensor,), (before,), _ = await views.views(connection, requests.download(ref), "numpy", None, copy=True)
        seen(tensor)
    if keep and before is not None:
        start = await offload(before.nbytes, before.copy) if tensor.live else before
    else:
        spec = parse_spec(tensor.spec)
        start = np.zeros(spec.storage_shape, spec.dtype)
    ordinal, home = (None, tensor.device) if lender is None else (lender.ordinal, lender.name)
    (array,) = await copied_as_kind([start], kind, ordinal, [home])
    await _callers_block(array, kind)
    if tensor.live and before is not None:
        upload = uploads.merging(ref, tensor.version, await Offload(partial(_changes, before, array)))
    else:
        unchanged = requests.ref(ref.name, ref.diff, tensor.version)
        upload = await uploads.assigning(
            connection, unchanged, tensor.device, start.dtype, array, layout=tensor.spec.layout
        )
    seen((await upload.send(connection)).tensor)


def _changes(before: Array, after: Any) -> changes.Changes:
    return changes.between(before, np.ascontiguousarray(on_host(after)))


async def _on_a_loan(edit: _Edit, lender: _Lender) -> None:
    connection, ref, kind, keep, seen = edit
    request = pb.CopyFromHostRequest(edit=pb.CopyFromHostRequest.Edit(keep=keep), lend_on=lender.name)
    request.arrays.add(name=ref.name, diff=ref.diff, if_version=if_version(ref))

    async def borrow(transport: Transport, deadline: float) -> tuple[Exchange, pb.CopyFromHostResponse]:
        if not transport.lends:
            raise FailedPreconditionError("the server's local socket is no longer within reach: edit again")
        exchange = await transport.ask_for_loan([request.SerializeToString()], deadline)
        try:
            return exchange, wire.decode(pb.CopyFromHostResponse, await exchange.receive() or b"")
        except BaseException:
            exchange.__exit__()
            raise

    exchange, offer = await connection.run(borrow, repeatable=True)
    with exchange:
        spec, pid = parse_spec(offer.tensor.spec), os.getpid()
        cost = spec.nbytes if lender.ordinal is None else math.inf  # of mapping it, and later of freezing it
        (mapping,) = await offload(cost, partial(mappings.map_loan, offer.loan, exchange.fds, to_freeze=True))
        seen(offer.tensor)
        if isinstance(mapping, HostMapping):
            _open[mapping] = exchange.fds
        try:
            await _callers_block(mapping.array(offer.loan.offsets[0], spec.dtype, spec.storage_shape, kind), kind)
            await offload(cost, mapping.freeze)
        except BaseException:
            if os.getpid() == pid:
                mapping.freeze()
            raise
        finally:
            _open.pop(mapping, None)  # type: ignore[arg-type]
        close_all(exchange.fds)
        exchange.restart_timeout()  # the time that the block took is not the call's
        try:
            await exchange.send(COMMIT, last=True)
            seen(wire.decode(pb.CopyFromHostResponse, await exchange.receive() or b"").tensor)
        except (DeadlineError, UnavailableError) as error:
            raise in_doubt(error) from None


async def _callers_block(array: Any, kind: str) -> None:
    pid = os.getpid()
    try:
        await Suspend(array)
    finally:
        if kind == "numpy":
            array.flags.writeable = False
    if os.getpid() != pid:
        raise FailedPreconditionError("an edit is committed by the process that began it, and not by its child")


def _freeze_in_child() -> None:
    while _open:
        mapping, fds = _open.popitem()
        mapping.freeze()
        close_all(fds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_freeze_in_child)
