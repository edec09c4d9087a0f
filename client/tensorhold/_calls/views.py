"""Views: the server's own memory where this process can map it, and copies where it cannot."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings as _mappings
from tensorhold._arrays.kinds import check_kind, copied_as_kind, on_gpu
from tensorhold._calls import downloads as _downloads
from tensorhold._calls import live_views as _live_views
from tensorhold._calls import requests as _requests
from tensorhold._calls.downloads import COPY_TO_HOST, Download, Head
from tensorhold._common.errors import FailedPreconditionError, quote
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorInfo

View: TypeAlias = pb.CopyToHostRequest.View

_ON_HOST, _WHERE_IT_LIES, _ON_ANY_GPU, _COPY = View(device="cpu"), View(), View(on_gpu=True), View(copy=True)


def views(connection: Connection, request: pb.CopyToHostRequest, kind: str, device: Any, copy: bool | None) -> Download:
    """`device` is in this process's own numbering of the GPUs."""
    place = _requests.device_name(device)
    kind, ordinal = check_kind(kind, place), None
    if kind == "cupy" or (place and on_gpu(place)):
        ordinal = _gpu.checked_ordinal(kind, int(place[5:]) if place and ":" in str(device) else None)
    on_host = kind == "numpy" or place == "cpu"

    def transfer(transport: Transport) -> Download:
        lends = transport.name == "local" and not copy
        for view in chain(_lenders(connection.server, kind, on_host, ordinal, bool(place)) if lends else (), [_COPY]):
            if view is _COPY and copy is False:
                cause = "this process can map no GPU of the server's that would do" if lends else "gRPC lends no memory"
                raise FailedPreconditionError(f"cannot view without a copy: {cause}. Leave copy=False out")
            request.view.CopyFrom(view)
            with transport.open(COPY_TO_HOST, request.SerializeToString(), waits=_downloads.waiting(request)) as call:
                head = _downloads.read_head(call, COPY_TO_HOST)
                if head.loan is None or view is _COPY:  # an unwritten diff, for one, is sent and not lent
                    tensors, arrays, version = _downloads.copied(call, COPY_TO_HOST, head)
                    break
                if _can_map(head.loan, kind):
                    return _mapped(connection, request, head, call.fds, kind)
        if lends:
            _refuse_live(tensors)
        for array in arrays if kind == "numpy" and not copy else ():
            array.flags.writeable = False  # a write to a view must not look as if it reached the store
        homes = ["cpu" if on_host else tensor.device for tensor in tensors]
        return Download(tensors, copied_as_kind(arrays, kind, ordinal, homes), version)

    return _downloads.patiently(connection, request, transfer)


def _lenders(server: pb.InfoResponse, kind: str, on_host: bool, ordinal: int | None, named: bool) -> Iterator[View]:
    """Where to ask for the loan, best first. CUDA is left alone until a GPU is asked for, so that a fork stays safe."""
    if on_host:
        yield _ON_HOST
    elif ordinal is None:
        yield from (_WHERE_IT_LIES, _ON_HOST)
    else:
        visible = {gpu.ordinal: device.name for device in server.devices if (gpu := _gpu.find(device.gpu_uuid))}
        if visible and not named:
            yield _ON_ANY_GPU
        if ordinal in visible:
            yield View(device=visible[ordinal])


def _can_map(loan: Loan, kind: str) -> bool:
    return kind == "numpy" or all(
        _gpu.mappable(uuid, kind) for uuid in {lent.gpu_uuid for lent in loan.mappings} - {b""}
    )


def _mapped(connection: Connection, request: pb.CopyToHostRequest, head: Head, fds: list[int], kind: str) -> Download:
    assert head.loan is not None
    mappings = _mappings.map_loan(head.loan, fds)
    if any(each.shared for each in head.loan.mappings):
        _live_views.track(connection, request, head, fds, mappings)
    lent = zip(_mappings.places(head.loan, mappings), head.specs, strict=True)
    arrays = [mapping.array(offset, spec.dtype, spec.shape, kind) for (mapping, offset), spec in lent]
    return Download(head.tensors, arrays, head.version)


def _refuse_live(copied: Sequence[TensorInfo]) -> None:
    for tensor in copied:
        if tensor.live:
            raise FailedPreconditionError(
                f"cannot view {quote(tensor.name)}: it is live on {tensor.device}, which this process cannot map as "
                "asked, and a copy would miss later writes. Pass copy=True if that will do"
            )
