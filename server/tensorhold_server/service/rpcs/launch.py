"""Launch: run a user's kernel on stored tensors, in a worker process."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, attempt
from tensorhold._common.protocol import launches
from tensorhold._common.protocol.launches import IN, LOCAL, OUT, SCALAR
from tensorhold._common.protocol.messages import parse_dtype
from tensorhold._common.tensor.dtypes import BOOL, UINT8
from tensorhold.v1 import kernel_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.engine.element_writer import ElementWriter
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Buffer, Pool, References
from tensorhold_server.persistence import Overwrite
from tensorhold_server.plan.map import plan_reorder
from tensorhold_server.service import reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref, first_page, parse_ref
from tensorhold_server.store.registry import WriteLock, require
from tensorhold_server.store.value import Value
from tensorhold_server.user_kernels.job import Argument, Definition, Job, Outcome
from tensorhold_server.user_kernels.staging import Slot, staged


class _TensorPart(NamedTuple):
    """A tensor's data or its diff, to read or to write. Mentions of the same part share one pointer."""

    name: str
    diff: bool
    written: bool


class _Arguments:
    def __init__(self, request: pb.LaunchRequest) -> None:
        self.mentions: list[tuple[int, Ref]] = []  # each tensor argument, with its parameter's position
        self.parts: dict[_TensorPart, int] = {}  # each distinct part, with its region's number
        self.kept: set[_TensorPart] = set()  # the parts whose present contents the kernel sees
        parameters = request.kernel.parameters
        if len(request.arguments) != len(parameters):
            raise InvalidArgumentError(f"it takes {len(parameters)} arguments, not {len(request.arguments)}")
        launches.check_count(sum(len(each.list.tensors) + each.HasField("tensor") for each in request.arguments))
        self.values = list(map(self._parse, range(len(parameters)), parameters, request.arguments))

    def _parse(self, position: int, parameter: pb.Kernel.Parameter, argument: pb.LaunchRequest.Argument) -> Argument:
        kind, given = parameter.kind, argument.WhichOneof("value")
        if kind == LOCAL:
            if 0 < argument.local_bytes < 1 << 32:
                return argument.local_bytes
            wanted = "from 1 to 2^32 bytes of local memory"
        elif kind == SCALAR:
            if len(argument.scalar) == (dtype := parse_dtype(parameter.dtype)).itemsize:
                return argument.scalar.hex()
            wanted = f"the {dtype.itemsize} bytes of one {dtype}"
        elif given == "tensor":
            return self._region(position, kind, parse_ref(argument.tensor))
        elif given == "list":
            return [self._region(position, kind, parse_ref(each)) for each in argument.list.tensors]
        else:
            wanted = "a tensor, or a list of them"
        raise InvalidArgumentError(f"parameter {position + 1} takes {wanted}")

    def _region(self, position: int, kind: int, ref: Ref) -> int:
        self.mentions.append((position, ref))
        part = _TensorPart(ref.name, ref.diff, kind != IN)
        if kind != OUT:
            self.kept.add(part)
        return self.parts.setdefault(part, len(self.parts))


def launch(store: ServerState, call: Call, request: pb.LaunchRequest) -> bytes:
    kernel, only_compile = request.kernel, not request.global_size and not request.arguments
    with attempt("compile" if only_compile else "launch", kernel.name):
        if store.workers is None:
            raise FailedPreconditionError(
                "kernels are off. Start the server with --allow-kernels, or embedded(allow_kernels=True), "
                "which lets every authenticated client run code as the server's user"
            )
        launches.check_kernel(kernel)
        if only_compile:
            outcome = _compile(store, call, kernel, _likely_pool(store.memory, kernel))
            return pb.LaunchResponse(lists=outcome.lists).SerializeToString()
        launches.check_range(request)
        arguments = _Arguments(request)
        with store.registry.write_lock({part.name for part in arguments.parts if part.written}, None, call) as lock:
            values, pool = _resolve(store, call, request, arguments)
            if 0 in request.global_size:
                outcome = _compile(store, call, kernel, pool)
            else:
                slots = _slots(call.references, arguments, values, pool)
                outcome = _run(store, call, request, arguments, list(slots.values()), pool)
                values |= _commit(store, call, lock, values, slots)
    tensors = b"".join(first_page(pb.LaunchResponse.TENSORS_FIELD_NUMBER, values))
    return tensors + pb.LaunchResponse(elapsed_seconds=outcome.elapsed, lists=outcome.lists).SerializeToString()


def _likely_pool(memory: Allocator, kernel: pb.Kernel) -> Pool:
    """The device to compile for when the launch has no tensors, guessed from the source's dialect."""
    is_cuda = "__global__" in kernel.source
    return next((pool for name, pool in memory.pools.items() if name.startswith("cuda") == is_cuda), memory.default)


def _resolve(
    store: ServerState, call: Call, request: pb.LaunchRequest, arguments: _Arguments
) -> tuple[dict[str, Value], Pool]:
    """The tensors at one moment, referenced and checked, and their device."""
    values = store.registry.snapshot(call.references, dict.fromkeys(part.name for part in arguments.parts))
    for position, ref in arguments.mentions:
        value = require(values.get(ref.name), ref.name, ref.if_version)
        wanted = parse_dtype(request.kernel.parameters[position].dtype)
        launches.check_dtype(position, wanted, ref.name, value.spec.dtype)
    pools = {value.data.pool for value in values.values()} or {_likely_pool(store.memory, request.kernel)}
    launches.check_devices([pool.device.name for pool in pools], request.offset)
    return values, pools.pop()


def _compile(store: ServerState, call: Call, kernel: pb.Kernel, pool: Pool) -> Outcome:
    assert store.workers is not None
    check = _watch(store, call)
    with store.workers.acquire(pool.device.name, check) as worker:
        return worker.run(Job(_definition(kernel), [], [], [], [], []), (), check)


def _slots(
    references: References, arguments: _Arguments, values: Mapping[str, Value], pool: Pool
) -> dict[_TensorPart, Slot]:
    slots: dict[_TensorPart, Slot] = {}
    for part in arguments.parts:
        value = values[part.name]
        buffer, nbytes, result = value.buffer(part.diff), value.spec.nbytes, None
        start = buffer if part in arguments.kept else None
        if part.written:
            result = references.allocate(pool, nbytes, temporary=value.live and bool(buffer))
            if value.live and start:  # Its views go on writing, so only a copy can show what the kernel has changed.
                start = moves.clone(references, start, references.memory.host, temporary=True)
        slots[part] = Slot(nbytes, start, result)
    return slots


def _run(
    store: ServerState, call: Call, request: pb.LaunchRequest, arguments: _Arguments, slots: list[Slot], pool: Pool
) -> Outcome:
    assert store.workers is not None
    sizes = map(list, (request.global_size, request.local_size, request.offset))
    check = _watch(store, call)
    with (
        store.workers.acquire(pool.device.name, check) as worker,
        staged(call.references, pool, slots, worker.staging_slabs) as (regions, fds),
    ):
        return worker.run(Job(_definition(request.kernel), arguments.values, regions, *sizes), fds, check)


def _commit(
    store: ServerState, call: Call, lock: WriteLock, values: Mapping[str, Value], slots: Mapping[_TensorPart, Slot]
) -> dict[str, Value]:
    """Commit the written tensors' next values, and return them."""
    references = call.references
    changes: dict[str, Value] = {}
    live: dict[Buffer, Callable[[], None]] = {}  # the buffers that keep their place, each with how to write it
    for part, (_, start, result) in slots.items():
        if result is None:
            continue
        value = changes.get(part.name, values[part.name])
        if (spec := value.spec).dtype == BOOL:  # a kernel may store any byte for true
            result.device.map(plan_reorder(spec.with_dtype(UINT8), spec, None, None, None), result, result)
        moves.clear_padding(references, Operand(spec, result))
        if not (value.live and (buffer := value.buffer(part.diff))):
            buffer = result
        elif start:
            live[buffer] = partial(ElementWriter(references, Operand(spec, buffer)).write_differences, start, result)
        else:
            live[buffer] = partial(moves.copy_bytes, result, buffer)
        changes[part.name] = writes.with_buffer(value, part.diff, buffer)

    def write_live() -> None:
        lock.confirm()
        for buffer, write in live.items():
            write()
            references.memory.written(buffer)

    writes.commit(store, call, lock, changes, overwrite=Overwrite(live, write_live) if live else None)
    return changes


@cache
def _dtype_name(code: int) -> str:
    return parse_dtype(code).name


def _definition(kernel: pb.Kernel) -> Definition:
    signature = tuple((each.kind, "" if each.kind == LOCAL else _dtype_name(each.dtype)) for each in kernel.parameters)
    return Definition(kernel.source.removeprefix("\N{BYTE ORDER MARK}"), kernel.name, signature)


def _watch(store: ServerState, call: Call) -> Callable[[], None]:
    """A check that raises once the client has gone or the server is stopping."""
    armed = False

    def check() -> None:
        nonlocal armed
        if not armed:  # most launches end before the first check
            call.waker()
            armed = True
        reads.sleep(store, call, 0)

    return check
