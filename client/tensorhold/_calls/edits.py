"""`Tensor.edit`: an array to write, committed when its block ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings as _mappings
from tensorhold._arrays.kinds import copied_as_kind
from tensorhold._arrays.mappings import HostMapping
from tensorhold._arrays.sources import on_host
from tensorhold._calls import requests as _requests
from tensorhold._calls import uploads as _uploads
from tensorhold._calls import views as _views
from tensorhold._common.errors import DeadlineError, FailedPreconditionError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.framing import LAST, close_all
from tensorhold._common.protocol.messages import if_version, parse_spec
from tensorhold._common.tensor import changes
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection, in_doubt
from tensorhold._transport.unix import LocalExchange, LocalTransport
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo, TensorRef

_open: dict[HostMapping, list[int]] = {}  # with their descriptors


@contextmanager
def edit(
    connection: Connection, ref: TensorRef, kind: str, keep: bool, seen: Callable[[TensorInfo], object]
) -> Iterator[Any]:
    tensor = connection.call("List", pb.ListRequest(tensor=ref)).tensors[0]
    seen(tensor)
    lender = _lender(connection, tensor, kind)
    if lender is None or tensor.live:
        way = _on_a_copy(connection, ref, tensor, lender, kind, keep, seen)
    else:
        way = _on_a_loan(connection, ref, lender.name, kind, keep, seen)
    with way as array:
        try:
            yield array
        finally:
            if kind == "numpy":
                array.flags.writeable = False


class _Lender(NamedTuple):
    name: str  # of a device, to the server
    ordinal: int | None = None  # of that GPU, in this process


def _lender(connection: Connection, tensor: TensorInfo, kind: str) -> _Lender | None:
    """The device whose memory to borrow, if any can be."""
    if connection.transport_name() != "local":
        return None
    devices = sorted(connection.server.devices, key=lambda device: device.name != tensor.device)
    for device in {"numpy": [], "torch": devices[:1], "cupy": devices}[kind]:
        if device.gpu_uuid and (gpu := _gpu.mappable(device.gpu_uuid, kind)):
            return _Lender(device.name, gpu.ordinal)
    return None if kind == "cupy" else _Lender("cpu")


@contextmanager
def _on_a_copy(
    connection: Connection,
    ref: TensorRef,
    tensor: TensorInfo,
    lender: _Lender | None,
    kind: str,
    keep: bool,
    seen: Callable[[TensorInfo], object],
) -> Iterator[Any]:
    """The array lies where `lender` would have lent it. Of a live tensor, only the elements that change are written."""
    before = None
    if keep or tensor.live:
        (tensor,), (before,), _ = _views.views(connection, _requests.download(ref), "numpy", None, copy=True)
        seen(tensor)
    if keep and before is not None:
        start = before.copy() if tensor.live else before
    else:
        spec = parse_spec(tensor.spec)
        start = np.zeros(spec.storage_shape, spec.dtype)
    ordinal, home = (None, tensor.device) if lender is None else (lender.ordinal, lender.name)
    (array,), pid = copied_as_kind([start], kind, ordinal, [home]), os.getpid()
    yield array
    _require_process(pid)
    if tensor.live and before is not None:
        upload = _uploads.merging(ref, tensor.version, changes.between(before, np.ascontiguousarray(on_host(array))))
    else:
        unchanged = _requests.ref(ref.name, ref.diff, tensor.version)
        upload = _uploads.assigning(connection, unchanged, tensor.device, array, layout=tensor.spec.layout)
    seen(upload.send(connection).tensor)


@contextmanager
def _on_a_loan(
    connection: Connection,
    ref: TensorRef,
    device: str,
    kind: str,
    keep: bool,
    seen: Callable[[TensorInfo], object],
) -> Iterator[Any]:
    request = pb.CopyFromHostRequest(edit=pb.CopyFromHostRequest.Edit(keep=keep), lend_on=device)
    request.arrays.add(name=ref.name, diff=ref.diff, if_version=if_version(ref))

    def borrow(transport: Transport) -> tuple[LocalExchange, pb.CopyFromHostResponse]:
        if not isinstance(transport, LocalTransport):
            raise FailedPreconditionError("the server's local socket is no longer within reach: edit again")
        exchange = transport.begin(_uploads.METHOD, wire.stream([request.SerializeToString()], (), 0))
        try:
            return exchange, wire.decode(pb.CopyFromHostResponse, exchange.receive() or b"")
        except BaseException:
            exchange.__exit__()
            raise

    exchange, offer = connection.run(borrow, repeatable=True)
    with exchange:
        (mapping,) = _mappings.map_loan(offer.loan, exchange.fds, to_freeze=True)
        seen(offer.tensor)
        spec, pid = parse_spec(offer.tensor.spec), os.getpid()
        if isinstance(mapping, HostMapping):
            _open[mapping] = exchange.fds
        try:
            yield mapping.array(offer.loan.offsets[0], spec.dtype, spec.storage_shape, kind)
        finally:
            try:
                if os.getpid() == pid:
                    mapping.freeze()
            finally:
                _open.pop(mapping, None)  # type: ignore[arg-type]
        _require_process(pid)
        close_all(exchange.fds)
        exchange.restart_timeout()  # the time that the block took is not the call's
        try:
            exchange.send(LAST, _uploads.COMMIT)
            seen(wire.decode(pb.CopyFromHostResponse, exchange.receive() or b"").tensor)
        except (DeadlineError, UnavailableError) as error:
            raise in_doubt(error) from None


def _require_process(pid: int) -> None:
    if os.getpid() != pid:
        raise FailedPreconditionError("an edit is committed by the process that began it, and not by its child")


def _freeze_in_child() -> None:
    while _open:
        mapping, fds = _open.popitem()
        mapping.freeze()
        close_all(fds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_freeze_in_child)
