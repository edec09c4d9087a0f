"""`Tensor.edit`: an array to write, committed when its block ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorhold import _downloads, _gpu, _mappings, _requests, _uploads
from tensorhold._connection import Connection, in_doubt
from tensorhold._kinds import copied_as_kind
from tensorhold._mappings import HostMapping
from tensorhold._shared import wire
from tensorhold._shared.errors import DeadlineError, FailedPreconditionError, UnavailableError
from tensorhold._shared.framing import LAST, close_all
from tensorhold._shared.messages import if_version, parse_spec
from tensorhold._transports import Transport
from tensorhold._transports.local import LocalExchange, LocalTransport
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo, TensorRef

_open: dict[HostMapping, list[int]] = {}  # with their descriptors


@contextmanager
def edit(
    connection: Connection, ref: TensorRef, kind: str, keep: bool, seen: Callable[[TensorInfo], object]
) -> Iterator[Any]:
    tensor = connection.call("List", pb.ListRequest(tensor=ref)).tensors[0]
    device = _lender(connection, tensor, kind)
    if device is None:
        way = _on_a_copy(connection, ref, tensor, kind, keep, seen)
    else:
        way = _on_a_loan(connection, ref, device, kind, keep, seen)
    with way as array:
        try:
            yield array
        finally:
            if kind == "numpy":
                array.flags.writeable = False


def _lender(connection: Connection, tensor: TensorInfo, kind: str) -> str | None:
    """The device whose memory to borrow, if any can be."""
    if connection.transport_name() != "local":
        return None
    gpus = {device.name: device.gpu_uuid for device in connection.server.devices if device.gpu_uuid}
    if kind == "numpy" or (kind == "torch" and tensor.device not in gpus):
        return "cpu"
    gpu = tensor.device if tensor.device in gpus else next(iter(gpus), None)
    return gpu if gpu and _gpu.can_map(gpus[gpu]) else None


@contextmanager
def _on_a_copy(
    connection: Connection,
    ref: TensorRef,
    tensor: TensorInfo,
    kind: str,
    keep: bool,
    seen: Callable[[TensorInfo], object],
) -> Iterator[Any]:
    if keep:
        (tensor,), (array,) = _downloads.views(connection, _requests.download(ref), kind, None, copy=True)
    else:
        spec = parse_spec(tensor.spec)
        array = copied_as_kind(np.zeros(spec.storage_shape, spec.dtype), kind, None, tensor.device)
    yield array
    unchanged = _requests.ref(ref.name, ref.diff, tensor.version)
    seen(_uploads.assigning(unchanged, tensor.device, array, layout=tensor.spec.layout).send(connection).tensor)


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
        (mapping,) = _mappings.map_loan(offer.loan, exchange.fds)
        spec, pid = parse_spec(offer.tensor.spec), os.getpid()
        if isinstance(mapping, HostMapping):
            _open[mapping] = exchange.fds
        try:
            yield mapping.array(offer.loan.offsets[0], spec.dtype, spec.storage_shape, kind)
        finally:
            if os.getpid() == pid:
                mapping.freeze()
                _open.pop(mapping, None)  # type: ignore[arg-type]
        if os.getpid() != pid:
            raise FailedPreconditionError("an edit is committed by the process that began it, and not by its child")
        close_all(exchange.fds)
        try:
            exchange.send(LAST, _uploads.COMMIT)
            seen(wire.decode(pb.CopyFromHostResponse, exchange.receive() or b"").tensor)
        except (DeadlineError, UnavailableError) as error:
            raise in_doubt(error) from None


def _freeze_in_child() -> None:
    while _open:
        mapping, fds = _open.popitem()
        mapping.freeze()
        close_all(fds)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_freeze_in_child)
