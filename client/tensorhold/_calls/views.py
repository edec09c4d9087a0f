"""Views: the server's own memory where this process can map it, and copies where it cannot."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays import mappings, sources
from tensorhold._arrays.kinds import check_kind, copied_as_kind, on_gpu
from tensorhold._calls import downloads, live_views, requests
from tensorhold._calls.downloads import COPY_TO_HOST, Download, Head
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, quote
from tensorhold._common.tensor.dtypes import dtype_name, is_text
from tensorhold._common.tensor.spec import Spec
from tensorhold._drivers.effects import Operation, Result, in_slices, offload
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorInfo

View: TypeAlias = pb.CopyToHostRequest.View

_ON_HOST, _WHERE_IT_LIES, _ON_ANY_GPU, _COPY = View(device="cpu"), View(), View(on_gpu=True), View(copy=True)
_NO_GPU = "this process can map no GPU of the server's that would do"


def views(
    connection: Connection,
    request: pb.CopyToHostRequest,
    kind: str,
    device: Any,
    copy: bool | None,
    only: Container[str] | None = None,
) -> Operation[Download]:
    """`device` is in this process's own numbering of the GPUs.

    Tensors whose names are not in `only` are left out, so it does not matter whether `kind` can hold them.
    Without `only`, any text under a prefix comes as NumPy arrays, since no other kind can hold it.
    """
    place = requests.device_name(device)
    kind, ordinal = check_kind(kind, place), None
    if kind == "cupy" or (place and on_gpu(place)):
        ordinal = _gpu.checked_ordinal(kind, int(place[5:]) if place and ":" in str(device) else None)
    on_host = kind == "numpy" or place == "cpu"

    async def transfer(transport: Transport, deadline: float) -> Download:
        lends = transport.lends and not copy
        lenders = [] if not lends else [_ON_HOST] if on_host else _lenders(connection.server, ordinal, bool(place))
        for view in (*lenders, _COPY):
            if view is _COPY and copy is False:
                cause = _NO_GPU if lends else "only the local socket lends memory"
                raise FailedPreconditionError(f"cannot view without a copy: {cause}. Leave copy=False out")
            request.view.CopyFrom(view)
            with await downloads.ask(transport, request, deadline) as exchange:
                head = await downloads.read_head(exchange, COPY_TO_HOST)
                wanted = None if only is None else [tensor.name in only for tensor in head.tensors]
                tensors = list(_those(head.tensors, wanted))
                texts = {} if kind == "numpy" else _texts(list(_those(head.specs, wanted)))
                for at, spec in texts.items():
                    if only is not None or not request.HasField("prefix"):
                        raise InvalidArgumentError(
                            f"cannot view {quote(tensors[at].name)}: {kind} has no type for "
                            f"{dtype_name(spec.dtype)}: view it as numpy"
                        )
                    head.specs[at] = spec.as_bytes()
                if head.loan is None or view is _COPY:  # an unwritten diff, for one, is sent and not lent
                    arrays = list(_those((await downloads.copied(exchange, COPY_TO_HOST, head)).arrays, wanted))
                    break
                # A GPU's driver is slow to map even a little, and torch may have yet to start CUDA.
                cost = math.inf if not on_host and _gpus_of(head.loan) else 0
                if lent := await offload(cost, _mapped, connection, request, head, exchange.fds, kind, wanted):
                    arrays = await (offload(cost, list, lent) if cost or len(head.specs) == 1 else in_slices(lent))
                    return Download(tensors, await _with_texts(arrays, texts, copy), head.version)
        if lends:
            _refuse_live(tensors)
        if kind == "numpy" and not copy:  # a write to a view must not look as if it reached the store
            await in_slices(array.setflags(write=False) for array in arrays)
        homes = ["cpu"] * len(tensors) if on_host else await in_slices(tensor.device for tensor in tensors)
        arrays = await copied_as_kind(arrays, kind, ordinal, homes)
        return Download(tensors, await _with_texts(arrays, texts, copy), head.version)

    return downloads.run_read(connection, request, transfer)


def _lenders(server: pb.InfoResponse, ordinal: int | None, named: bool) -> Iterator[View]:
    """Where to ask for the loan, best first. CUDA is left alone until a GPU is asked for, so that a fork stays safe."""
    if ordinal is None:
        yield from (_WHERE_IT_LIES, _ON_HOST)
    else:
        visible = {gpu.ordinal: device.name for device in server.devices if (gpu := _gpu.find(device.gpu_uuid))}
        if visible and not named:
            yield _ON_ANY_GPU
        if ordinal in visible:
            yield View(device=visible[ordinal])


def _mapped(
    connection: Connection,
    request: pb.CopyToHostRequest,
    head: Head,
    fds: list[int],
    kind: str,
    wanted: list[bool] | None,
) -> Iterator[Any] | None:
    """Maps the loan, and gives its arrays lazily. None if the loan is on a GPU that this process cannot map."""
    loan = head.loan
    assert loan is not None
    if kind != "numpy" and not all(_gpu.mappable(uuid, kind) for uuid in _gpus_of(loan)):
        return None
    mapped = mappings.map_loan(loan, fds)
    if any(each.shared for each in loan.mappings):
        live_views.track(connection, request, head, fds, mapped)
    lent = _those(zip(mappings.places(loan, mapped), head.specs, strict=True), wanted)
    return (mapping.array(offset, spec.dtype, spec.shape, kind) for (mapping, offset), spec in lent)


def _those(items: Iterable[Result], wanted: list[bool] | None) -> Iterable[Result]:
    return items if wanted is None else compress(items, wanted)


def _gpus_of(loan: Loan) -> set[bytes]:
    return {lent.gpu_uuid for lent in loan.mappings} - {b""}


def _texts(specs: Sequence[Spec]) -> dict[int, Spec]:
    """Those that are text, by position. Nearly always there are none, which the few distinct dtypes show sooner."""
    if not any(map(is_text, {spec.dtype for spec in specs})):
        return {}
    return {at: spec for at, spec in enumerate(specs) if is_text(spec.dtype)}


async def _with_texts(arrays: list[Any], texts: Mapping[int, Spec], copy: bool | None) -> list[Any]:
    """Each text has come as its bytes, perhaps on a GPU."""
    for at, spec in texts.items():
        array = (await offload(math.inf, sources.on_host, arrays[at])).view(spec.dtype).reshape(spec.storage_shape)
        array.setflags(write=bool(copy))
        arrays[at] = array
    return arrays


def _refuse_live(copied: Sequence[TensorInfo]) -> None:
    for tensor in copied:
        if tensor.live:
            raise FailedPreconditionError(
                f"cannot view {quote(tensor.name)}: it is live on {tensor.device}, which this process cannot map as "
                "asked, and a copy would miss later writes. Pass copy=True if that will do"
            )
