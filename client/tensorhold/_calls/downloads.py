"""CopyToHost and Reduce: arrays of the caller's own."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorhold._arrays import mappings as _mappings
from tensorhold._arrays.sources import as_numpy
from tensorhold._common.errors import DeadlineError, InvalidArgumentError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.spec import Spec
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan, TensorInfo

Result = TypeVar("Result")

COPY_TO_HOST, _REDUCE = wire.METHODS["CopyToHost"], wire.METHODS["Reduce"]


class Download(NamedTuple):
    tensors: Sequence[TensorInfo]
    arrays: list[Any]
    version: int  # of the group


class Head(NamedTuple):
    tensors: list[TensorInfo]
    specs: list[Spec]
    version: int  # of the group
    loan: Loan | None = None  # of the arrays themselves
    window: Loan | None = None
    data: wire.Bytes = b""


def waiting(request: Any) -> float:
    """How long the server may rightly hold the request."""
    if not request.HasField("wait"):
        return 0
    return request.wait.timeout_seconds if request.wait.HasField("timeout_seconds") else math.inf


def patiently(connection: Connection, request: Any, action: Callable[[Transport], Result]) -> Result:
    """Run a read. If it has a `wait`, carry on across restarts of the server until that times out."""
    if not request.HasField("wait"):
        return connection.run(action, repeatable=True)
    if not request.wait.HasField("timeout_seconds"):
        return connection.run(action, repeatable=True, patience=math.inf)
    timeout = request.wait.timeout_seconds
    deadline = time.monotonic() + timeout

    def in_the_time_left(transport: Transport) -> Result:
        request.wait.timeout_seconds = max(deadline - time.monotonic(), 0)
        return action(transport)

    while True:
        try:
            return connection.run(in_the_time_left, repeatable=True, patience=0)
        except UnavailableError as error:
            if (left := deadline - time.monotonic()) <= 0:
                raise DeadlineError(f"nothing came within {timeout} s, and {error}") from None
            time.sleep(min(left, 0.1))


def copies(connection: Connection, request: pb.CopyToHostRequest, out: Any = None) -> Download:
    def transfer(transport: Transport) -> Download:
        with transport.open(COPY_TO_HOST, request.SerializeToString(), waits=waiting(request)) as exchange:
            return copied(exchange, COPY_TO_HOST, read_head(exchange, COPY_TO_HOST), out)

    return patiently(connection, request, transfer)


def reduced(connection: Connection, request: pb.ReduceRequest) -> Download:
    def transfer(transport: Transport) -> Download:
        with transport.open(_REDUCE, request.SerializeToString(), owned=owned) as exchange:
            return copied(exchange, _REDUCE, read_head(exchange, _REDUCE))

    owned = bool(request.into.attributes.owner)
    return connection.run(transfer, repeatable=not request.HasField("into"))


def read_head(exchange: Exchange, method: wire.Method) -> Head:
    """The responses up to the first data or the loan."""
    tensors: list[TensorInfo] = []
    specs: list[Spec] = []
    data: wire.Bytes = b""
    version, loan = 0, None
    while not data and loan is None and (raw := exchange.receive()) is not None:
        response, data = wire.decode_with_data(method.response, raw)
        tensors += response.tensors
        specs += map(parse_spec, response.arrays)
        version = version or getattr(response, "version", 0)
        loan = response.loan if response.HasField("loan") else None
    version = version or max([tensor.version for tensor in tensors], default=0)  # an older server does not say
    if loan is not None and loan.HasField("window"):
        return Head(tensors, specs, version, window=loan)
    return Head(tensors, specs, version, loan, data=data)


def chunks(exchange: Exchange, method: wire.Method, head: Head) -> Generator[wire.Bytes, None, None]:
    """The bytes of arrays that are not lent, to the end of the call. Each chunk lasts until the next is asked for."""
    yield head.data
    if head.window is not None:
        with _mappings.borrowed(head.window, exchange.fds) as places:
            nbytes = wire.total_bytes(head.specs)
            for slot in _mappings.window_turns(head.window, places, exchange, nbytes, filling=False):
                yield slot.data
            exchange.receive()  # within the loan, so that no traceback holds a slot that has been unmapped
        return
    while (raw := exchange.receive()) is not None:
        yield wire.decode_with_data(method.response, raw)[1]


def copied(exchange: Exchange, method: wire.Method, head: Head, out: Any = None) -> Download:
    target = None if out is None else _checked_out(out, head.specs[0])
    if target is not None and (head.loan is not None or target.flags.c_contiguous):
        arrays = [target]
    else:
        arrays = [np.empty(spec.shape, spec.dtype) for spec in head.specs]
    if head.loan is not None:
        _copy_from_loan(head.loan, exchange.fds, arrays)
    else:
        writer = wire.ScatterWriter(arrays, _write)
        with closing(chunks(exchange, method, head)) as arriving:
            for chunk in arriving:
                writer.feed(chunk)
        writer.finish()
    if target is not None and arrays[0] is not target:
        parallel.copy(target, arrays[0])
    return Download(head.tensors, arrays if out is None else [out], head.version)


def _checked_out(out: Any, spec: Spec) -> Array:
    # Any other kind of array may well give NumPy a copy, which would be filled in vain.
    is_torch = type(out).__module__.startswith("torch") and out.is_cpu and not (out.is_conj() or out.is_neg())
    if not (isinstance(out, np.ndarray) or is_torch) or not (array := as_numpy(out)).flags.writeable:
        raise InvalidArgumentError("out must be a writable NumPy array, or a torch tensor on the CPU")
    if (array.dtype, array.shape) != (spec.dtype, spec.shape):
        raise InvalidArgumentError(f"out is {array.dtype} {array.shape}, and the result is {spec}")
    return array


def _copy_from_loan(loan: Loan, fds: list[int], arrays: list[Array]) -> None:
    def copy(position: int) -> None:
        array, (mapping, offset) = arrays[position], places[position]
        parallel.copy(array, mapping.array(offset, array.dtype, array.shape, "numpy"))

    with _mappings.borrowed(loan, fds) as places:
        parallel.run_by_size(copy, [array.nbytes for array in arrays])


def _write(array: Array, start: int, piece: memoryview) -> None:
    parallel.copy_bytes(raw_bytes(array)[start : start + len(piece)], piece)
