"""OpenSnapshot and ReadSnapshot: one moment of a prefix, just as it is stored, to read at the client's own pace.

The call that keeps a snapshot is idle, and each read is short. So no transfer stalls while the client is busy.
"""

import itertools
import secrets
import threading
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.spec import make_spec
from tensorhold.v1 import verbatim_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo
from tensorhold_server.auth.token import Token
from tensorhold_server.engine.transfers import host_bytes
from tensorhold_server.memory import Buffer
from tensorhold_server.service import delivery, reads
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import describe

_MOST_BYTES = 16 << 20  # of one read, so that a full store can serve several at once
_TENSORS = pb.OpenSnapshotResponse.TENSORS_FIELD_NUMBER


class _OpenSnapshot(NamedTuple):
    buffers: list[Buffer]
    starts: list[int]  # of each buffer's bytes, and then the end of the last


_open: dict[tuple[Token | None, bytes], _OpenSnapshot] = {}  # only the token that opened one may read it
_closing = threading.Lock()  # so that a read has referenced its buffers before the snapshot lets go of them


def open_snapshot(store: ServerState, call: Call, request: pb.OpenSnapshotRequest) -> wire.Stream:
    group = store.registry.group_snapshot(call.references, (), request.prefix)
    positions: dict[Buffer, int] = {}
    sizes: dict[Buffer, int] = {}
    described = []
    for name, value in group.values.items():
        is_read = value.attributes.persists or (request.transient and not value.attributes.owner)
        buffers = value.buffers if is_read else ()
        sizes |= dict.fromkeys(buffers, value.spec.nbytes)
        arrays = [positions.setdefault(buffer, len(positions)) for buffer in buffers]
        described.append(describe(_TENSORS, name, value, TensorInfo(arrays=arrays).SerializeToString()))
    key = call.token, secrets.token_bytes(16)
    _open[key] = _OpenSnapshot(list(sizes), list(itertools.accumulate(sizes.values(), initial=0)))
    try:
        yield from wire.joined_pages(described)
        yield pb.OpenSnapshotResponse(snapshot=key[1], version=group.version).SerializeToString()
        with store.watches.subscribe((request.prefix,), call.waker()):  # which also wakes it when the server stops
            while True:
                reads.sleep(store, call)  # it raises once the client has gone
    finally:
        with _closing:
            del _open[key]


def read_snapshot(store: ServerState, call: Call, request: pb.ReadSnapshotRequest) -> wire.Stream:
    start, end = request.offset, request.offset + request.nbytes
    if request.nbytes > _MOST_BYTES:
        raise InvalidArgumentError(f"one read of a snapshot gives at most {_MOST_BYTES} bytes")
    with _closing:
        if (snapshot := _open.get((call.token, request.snapshot))) is None:
            raise FailedPreconditionError("the snapshot has ended, with the call that opened it")
        buffers, starts = snapshot
        if end > starts[-1]:
            raise OutOfRangeError(f"the snapshot has {starts[-1]} bytes, and not {end}")
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, end)
        call.references.add(buffers[first:last])
    (piece,) = call.references.scratch(store.memory.host, [request.nbytes])
    memory = host_bytes(piece)
    assert memory is not None
    for position in range(first, last):
        low, high, buffer = max(starts[position], start), min(starts[position + 1], end), buffers[position]
        if low < high:
            buffer.device.read(buffer, low - starts[position], memory[low - start : high - start])
    return delivery.deliver(call, [reads.array_head(make_spec(UINT8, (request.nbytes,)))], [piece])
