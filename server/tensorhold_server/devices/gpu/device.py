"""A GPU device, apart from the calls that differ between CUDA and OpenCL."""

import atexit
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import Device, DeviceSlab, Span
from tensorhold_server.devices.compiling import CompileQueue
from tensorhold_server.devices.gpu.maps import STRIDED_MAP, TILED_TRANSPOSE, map_launches
from tensorhold_server.devices.gpu.program import Launch, Program
from tensorhold_server.devices.gpu.reduce_passes import COLUMN_REDUCE, ROW_REDUCE
from tensorhold_server.devices.gpu.reductions import MERGE_STATES, SOURCE, reduce_rounds
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.plan.reduce import ReducePlan

_WORKING_BYTES = 512 << 20  # left out of the quota, for programs and the states of reductions
_KERNELS = STRIDED_MAP, ROW_REDUCE, MERGE_STATES, TILED_TRANSPOSE, COLUMN_REDUCE
_EXIT_SECONDS = 10  # for a compiler to finish


@dataclass(eq=False, slots=True, kw_only=True)
class GpuSlab(DeviceSlab):
    buffer: Any  # what a kernel takes as a pointer to its start


class Address(NamedTuple):
    buffer: Any
    start: int = 0  # in bytes


class CommandQueue(ABC):
    """Runs commands in order, for one thread at a time."""

    @abstractmethod
    def scratch(self, nbytes: int) -> Any:
        """A buffer that lasts until `finish`."""

    @abstractmethod
    def write(self, dst: Address, data: Array) -> None:
        """`data` must last until `finish`."""

    @abstractmethod
    def read(self, src: Address, out: Array) -> None:
        """`out` is filled by `finish`."""

    @abstractmethod
    def launch(self, function: Any, launch: Launch, src: Address, dst: Address, tables: Any) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class GpuDevice(Device):
    slab_bytes = 256 << 20
    specialise_from = 32 << 20  # bytes moved; less work than this shares the general programs

    def __init__(self, memory_bytes: int) -> None:
        self.capacity = max(memory_bytes * 15 // 16 - _WORKING_BYTES, memory_bytes // 2)
        self._idle: list[CommandQueue] = []
        self._functions: dict[Program, Any] = {}
        self._compiling: dict[Program, threading.Lock] = {}
        self.programs = CompileQueue(self.name, self._compiled)
        atexit.register(_stop_compiling, self.programs)

    def warm(self) -> None:
        self.programs.order(list(map(Program, _KERNELS)))

    @abstractmethod
    def _driver(self) -> AbstractContextManager[None]:
        """Lets this thread call the driver, and turns its errors into MemoryError or DeviceLostError."""

    @abstractmethod
    def _new_queue(self) -> CommandQueue: ...

    @abstractmethod
    def _compile(self, program: Program) -> Any:
        """What `Queue.launch` takes as its function."""

    def write(self, dst: Span, start: int, data: Array) -> None:
        if len(data):
            with self._queue() as queue:
                queue.write(_address(dst, start), data)

    def read(self, src: Span, start: int, out: Array) -> None:
        if len(out):
            with self._queue() as queue:
                queue.read(_address(src, start), out)

    def map(self, plan: MapPlan, src: Span, dst: Span) -> None:
        launches, tables = map_launches(plan)
        if not launches:
            return
        elements = sum(math.prod(box.shape) for box in plan.boxes) * (len(plan.rows.src) if plan.rows else 1)
        large = elements * (plan.src_dtype.itemsize + plan.dst_dtype.itemsize) >= self.specialise_from
        minor = max(launch.blocks for launch in launches) // 256  # such as a long run's odd end
        functions = [self._function(launch, large and launch.blocks > minor) for launch in launches]
        source, target = _address(src), _address(dst)
        with self._queue() as queue:
            table_buffer = source.buffer  # any buffer will do where none is read
            if len(tables):
                table_buffer = queue.scratch(len(tables))
                queue.write(Address(table_buffer), tables)
            for function, launch in zip(functions, launches, strict=True):
                queue.launch(function, launch, source, target, table_buffer)

    def reduce(self, plan: ReducePlan, src: Span, results: Sequence[Span]) -> None:
        large = plan.src.nbytes >= self.specialise_from
        source, targets = _address(src), list(map(_address, results))
        for stages, scratch_bytes in reduce_rounds(plan):
            with self._queue() as queue:
                buffers = source, Address(queue.scratch(scratch_bytes)) if scratch_bytes else source, *targets
                for launch, read, written in stages:
                    function = self._function(launch, large and read == SOURCE)
                    queue.launch(function, launch, buffers[read], buffers[written], source.buffer)

    @contextmanager
    def _queue(self) -> Iterator[CommandQueue]:
        """Borrow a queue, and wait for its work on exit. They are pooled, since threads may be many and short-lived."""
        with self._driver():
            try:
                queue = self._idle.pop()
            except IndexError:
                queue = self._new_queue()
            try:
                yield queue
            finally:
                queue.finish()  # after an error too, since the caller will free what is being written
                self._idle.append(queue)

    def _function(self, launch: Launch, large: bool) -> Any:
        """Large work runs the general program too, with the same bits, until its specialised one is compiled."""
        if large and (function := self.programs.get_if_ready(Program(launch.kernel, launch.settings))):
            return function
        return self._compiled(Program(launch.kernel))

    def _compiled(self, program: Program) -> Any:
        if program not in self._functions:
            # Only the callers of this very program wait for it.
            with self._compiling.setdefault(program, threading.Lock()), self._driver():
                if program not in self._functions:
                    self._functions[program] = self._compile(program)
        return self._functions[program]


def _stop_compiling(programs: CompileQueue[Program, Any]) -> None:
    """A driver's compiler runs in this process, and crashes if its library is torn down under it."""
    programs.cancel()
    programs.wait(_EXIT_SECONDS)


def _address(span: Span, start: int = 0) -> Address:
    assert isinstance(span.slab, GpuSlab)
    return Address(span.slab.buffer, span.offset + start)
