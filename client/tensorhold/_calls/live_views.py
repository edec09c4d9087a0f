"""Telling a program that the server has restarted under its view of a live tensor.

The view of a saved host tensor is a mapping of its file, which the next server maps too. Any other is left behind, and
would go on taking writes that nobody sees.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorhold._arrays.mappings import Mapping
from tensorhold._calls import downloads
from tensorhold._calls.downloads import COPY_TO_HOST, Head
from tensorhold._common.errors import FailedPreconditionError, NotFoundError, UnavailableError, quote
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._transport import NotSentError, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorRef

_FilePosition: TypeAlias = tuple[int, int, int]  # a file's device and inode, and an offset in it

_NAMES_SHOWN = 3


@dataclass(eq=False)
class _LiveView:
    ref: TensorRef
    place: _FilePosition
    instance: str | None  # the last server known to share this memory, or None once the view was reported stale


class _LiveViews:
    """A connection's views of live tensors. Called before each request, it raises if a restart left one stale."""

    def __init__(self, instance: str) -> None:
        self.views: WeakSet[_LiveView] = WeakSet()
        self._instance = instance

    async def __call__(self, transport: Transport, deadline: float, server: pb.InfoResponse) -> None:
        if server.instance == self._instance:
            return
        doubtful = [view for view in self.views if view.instance not in (None, server.instance)]
        stale = [view for view in doubtful if await _present_place(transport, deadline, view.ref) != view.place]
        for view in doubtful:
            view.instance = server.instance
        for view in stale:
            view.instance = None
        self._instance = server.instance
        if names := sorted({quote(view.ref.name) for view in stale}):
            listed = ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (
                len(names) > _NAMES_SHOWN
            )
            raise FailedPreconditionError(
                f"the server has restarted, and this process's view of the live tensor {listed} is stale: writes no "
                "longer pass between it and the store. View it again. This call was not made, and can be repeated"
            )


def track(
    connection: Connection, request: pb.CopyToHostRequest, head: Head, fds: list[int], mappings: Sequence[Mapping]
) -> None:
    """Remember a loan's live tensors, for as long as they are mapped."""
    assert head.loan is not None
    instance = connection.server.instance
    if not isinstance(tracked := connection.preflight, _LiveViews):
        tracked = connection.preflight = _LiveViews(instance)
    diff = bool(request.tensors) and request.tensors[0].diff  # only a single tensor is ever asked for by its diff
    for tensor, index, place in zip(head.tensors, head.loan.mapping_indices, _places(head.loan, fds), strict=True):
        if tensor.live:
            view = _LiveView(TensorRef(name=tensor.name, diff=diff), place, instance)
            mappings[index].dependents.append(view)
            tracked.views.add(view)


def _places(loan: Loan, fds: list[int]) -> Iterator[_FilePosition]:
    """Where each array lies. A file that is still mapped keeps its inode, so no new file is mistaken for it."""
    files, position = [], 0
    for lent in loan.mappings:
        files.append(os.fstat(fds[position]))
        position += 2 if lent.gpu_uuid else 1
    for index, offset in zip(loan.mapping_indices, loan.offsets, strict=True):
        yield files[index].st_dev, files[index].st_ino, loan.mappings[index].offset + offset


async def _present_place(transport: Transport, deadline: float, ref: TensorRef) -> _FilePosition | None:
    if not transport.lends:
        return None
    request = pb.CopyToHostRequest(tensors=[ref], view=pb.CopyToHostRequest.View())
    try:
        with await transport.open(COPY_TO_HOST, request.SerializeToString(), deadline) as exchange:
            loan = (await downloads.read_head(exchange, COPY_TO_HOST)).loan
            return None if loan is None else next(_places(loan, exchange.fds))
    except (NotFoundError, FailedPreconditionError):
        return None
    except UnavailableError as error:  # the caller's own request has yet to be sent
        raise NotSentError(str(error)) from None
