"""CopyToHost and Reduce: arrays of the caller's own."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from tensorhold._arrays import mappings
from tensorhold._arrays.sources import as_numpy
from tensorhold._calls import staging
from tensorhold._common.errors import DeadlineError, InvalidArgumentError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.spec import Spec
from tensorhold._drivers.blocking import offload_operation, run
from tensorhold._drivers.effects import TENSOR_COST, Offload, Operation, Result, offload
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Action, Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorInfo

COPY_TO_HOST, _REDUCE = wire.METHODS["CopyToHost"], wire.METHODS["Reduce"]


class Download(NamedTuple):
    tensors: Sequence[TensorInfo]
    arrays: list[Any]
    version: int  # of the group, if it is a prefix: see `group_version`


class Head:
    """The responses up to the first data or the loan."""

    version = 0  # of the group, if it is a prefix
    loan: Loan | None = None  # of the arrays themselves
    ring: Loan | None = None  # of a staging ring, through which they come
    data: wire.Bytes = b""
    raw = False  # the bytes follow, in no message
    stripes: pb.Stripes | None = None  # of those

    def __init__(self) -> None:
        self.tensors: list[TensorInfo] = []
        self.specs: list[Spec] = []

    def add(self, response: Any) -> None:
        self.tensors += response.tensors
        self.specs += map(parse_spec, response.arrays)
        self.version = self.version or getattr(response, "version", 0)
        if self.data:
            return
        if response.raw:
            self.raw, self.stripes = True, getattr(response, "stripes", None)
        if response.HasField("loan"):
            self.loan, self.ring = (None, loan) if (loan := response.loan).HasField("window") else (loan, None)


def waiting(request: Any) -> float:
    """How long the server may rightly hold the request."""
    if not request.HasField("wait"):
        return 0
    return request.wait.timeout_seconds if request.wait.HasField("timeout_seconds") else math.inf


def run_read(connection: Connection, request: Any, action: Action[Result]) -> Operation[Result]:
    """If the request has a `wait`, it carries on across restarts of the server until that times out."""
    if request.HasField("wait"):
        return _run_wait(connection, request.wait, waiting(request), action)
    return connection.run(action, repeatable=True)


async def _run_wait(connection: Connection, wait: pb.Wait, timeout: float, action: Action[Result]) -> Result:
    until = monotonic() + timeout

    def in_the_time_left(transport: Transport, deadline: float) -> Operation[Result]:
        if until < math.inf:
            wait.timeout_seconds = max(until - monotonic(), 0)
        return action(transport, deadline)

    try:
        return await connection.run(in_the_time_left, repeatable=True, until=until)
    except UnavailableError as error:
        raise DeadlineError(f"nothing came within {timeout} s, and {error}") from None


def ask(
    transport: Transport, request: pb.CopyToHostRequest, deadline: float, *, in_order: bool = False
) -> Operation[Exchange]:
    """Send the request. With `in_order`, the bytes can be read by `chunks`."""
    if transport.stripes and not in_order:
        request.stripes = transport.stripes
    return transport.open(COPY_TO_HOST, request.SerializeToString(), deadline, waits=waiting(request))


def copies(connection: Connection, request: pb.CopyToHostRequest, out: Any = None) -> Operation[Download]:
    async def transfer(transport: Transport, deadline: float) -> Download:
        with await ask(transport, request, deadline) as exchange:
            return await copied(exchange, COPY_TO_HOST, await read_head(exchange, COPY_TO_HOST), out)

    return run_read(connection, request, transfer)


def reduced(connection: Connection, request: pb.ReduceRequest) -> Operation[Download]:
    async def transfer(transport: Transport, deadline: float) -> Download:
        with await transport.open(_REDUCE, request.SerializeToString(), deadline, owned=owned) as exchange:
            return await copied(exchange, _REDUCE, await read_head(exchange, _REDUCE))

    owned = bool(request.into.attributes.owner)
    return connection.run(transfer, repeatable=not request.HasField("into"))


async def read_head(exchange: Exchange, method: wire.Method) -> Head:
    head = Head()
    while not (head.data or head.loan or head.ring or head.raw) and (raw := await exchange.receive()) is not None:
        response, head.data = wire.decode_with_data(method.response, raw)
        head.add(response)  # the server bounds a response, and so the time that this takes
    return head


def chunks(exchange: Exchange, method: wire.Method, head: Head) -> Generator[wire.Bytes, None, None]:
    """The bytes of arrays that are not lent, to the end of the call. Each chunk lasts until the next is asked for.

    It blocks, so use it in offloaded work.
    """
    yield head.data
    if head.ring is not None:
        with mappings.borrowed(head.ring, exchange.fds) as places:
            for slot in staging.slots(head.ring, places, exchange, wire.total_bytes(head.specs), filling=False):
                yield slot.data
            run(exchange.receive())  # within the loan, so that no traceback holds a slot that has been unmapped
        return
    if head.raw:
        nbytes, chunk = wire.total_bytes(head.specs), np.empty(wire.CHUNK_BYTES, np.uint8).data
        for left in range(nbytes, 0, -len(chunk)):
            run(exchange.receive_raw([chunk[:left]]))
            yield chunk[:left]
    while (raw := run(exchange.receive())) is not None:
        yield wire.decode_with_data(method.response, raw)[1]


async def copied(exchange: Exchange, method: wire.Method, head: Head, out: Any = None) -> Download:
    nbytes = wire.total_bytes(head.specs)
    target = None if out is None else _checked_out(out, head.specs[0])
    cost = nbytes + len(head.specs) * TENSOR_COST
    if head.loan is not None:
        arrays = await offload(cost, _from_loan, head, exchange.fds, target)
    elif head.raw:
        arrays = await offload_operation(cost, _from_socket(head, exchange, target), exchange.interrupt)
    elif len(head.data) == nbytes:
        arrays = await offload(cost, _from_message, head, target)
        await exchange.receive()  # the end of the call
    else:
        arrays = await Offload(partial(_from_stream, head, chunks(exchange, method, head), target), exchange.interrupt)
    return Download(head.tensors, arrays if out is None else [out], head.version)


def _checked_out(out: Any, spec: Spec) -> Array:
    # Any other kind of array may well give NumPy a copy, which would be filled in vain.
    is_torch = type(out).__module__.startswith("torch") and out.is_cpu and not (out.is_conj() or out.is_neg())
    if not (isinstance(out, np.ndarray) or is_torch) or not (array := as_numpy(out)).flags.writeable:
        raise InvalidArgumentError("out must be a writable NumPy array, or a torch tensor on the CPU")
    if (array.dtype, array.shape) != (spec.dtype, spec.shape):
        raise InvalidArgumentError(f"out is {array.dtype} {array.shape}, and the result is {spec}")
    return array


def _from_loan(head: Head, fds: list[int], target: Array | None) -> list[Array]:
    def copy(position: int) -> None:
        array, (mapping, offset) = arrays[position], places[position]
        parallel.copy(array, mapping.array(offset, array.dtype, array.shape, "numpy"))

    assert head.loan is not None
    arrays = [np.empty(spec.shape, spec.dtype) for spec in head.specs] if target is None else [target]
    with mappings.borrowed(head.loan, fds) as places:
        parallel.run_by_size(copy, [array.nbytes for array in arrays])
    return arrays


def _from_message(head: Head, target: Array | None) -> list[Array]:
    arrays, start = [], 0
    for spec in head.specs:
        arrays.append(np.ndarray(spec.shape, spec.dtype, head.data, start))
        start += spec.nbytes
    return list(map(np.ndarray.copy, arrays)) if target is None else _settled(arrays, target)


def _from_stream(head: Head, arriving: Generator[wire.Bytes, None, None], target: Array | None) -> list[Array]:
    writer = wire.ScatterWriter(arrays := _dense_arrays(head, target), _write)
    with closing(arriving):
        for chunk in arriving:
            writer.feed(chunk)
    writer.finish()
    return _settled(arrays, target)


async def _from_socket(head: Head, exchange: Exchange, target: Array | None) -> list[Array]:
    arrays = _dense_arrays(head, target)
    await exchange.receive_raw([raw_bytes(array).data for array in arrays], head.stripes)
    await exchange.receive()  # the end of the call
    return _settled(arrays, target)


def _dense_arrays(head: Head, target: Array | None) -> list[Array]:
    if target is not None and target.flags.c_contiguous:
        return [target]
    return [np.empty(spec.shape, spec.dtype) for spec in head.specs]


def _settled(arrays: list[Array], target: Array | None) -> list[Array]:
    """Copies to a target that was not dense enough to be filled directly."""
    if target is not None and arrays[0] is not target:
        parallel.copy(target, arrays[0])
    return arrays


def _write(array: Array, start: int, piece: memoryview) -> None:
    parallel.copy_bytes(raw_bytes(array)[start : start + len(piece)], piece)
