"""A GPU device, apart from the calls that differ between CUDA and OpenCL."""

import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorhold._shared.dtypes import Array, raw_bytes
from tensorhold._shared.sizes import round_up
from tensorhold_server.devices.base import ALIGNMENT, Device, Slab, Span
from tensorhold_server.devices.gpu.maps import map_launches
from tensorhold_server.devices.gpu.program import Launch, Program
from tensorhold_server.devices.gpu.sweeps import state_types, sweep_stages
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.plan.reduce import Sweep
from tensorhold_server.plan.states import State

_WORKING_BYTES = 512 << 20  # left out of the quota, for programs and the states of reductions


@dataclass(eq=False, slots=True, kw_only=True)
class GpuSlab(Slab):
    buffer: Any  # what a kernel takes as a pointer to its start


class Address(NamedTuple):
    buffer: Any
    start: int = 0  # in bytes


class Queue(ABC):
    """Runs commands in order, for one thread at a time."""

    @abstractmethod
    def scratch(self, nbytes: int) -> Any:
        """A buffer that lasts until `finish`."""

    @abstractmethod
    def write(self, dst: Address, data: Array) -> None: ...

    @abstractmethod
    def read(self, src: Address, out: Array) -> None:
        """`out` is filled on return."""

    @abstractmethod
    def launch(self, function: Any, launch: Launch, src: Address, dst: Address, tables: Any) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class GpuDevice(Device):
    slab_bytes = 256 << 20
    reduce_states = 1 << 20
    specialise_from = 32 << 20  # bytes moved; less work than this shares the general programs

    def __init__(self, memory_bytes: int) -> None:
        self.capacity = max(memory_bytes * 15 // 16 - _WORKING_BYTES, memory_bytes // 2)
        self._idle: list[Queue] = []
        self._functions: dict[Program, Any] = {}
        self._compiling: dict[Program, threading.Lock] = {}

    @abstractmethod
    def _driver(self) -> AbstractContextManager[None]:
        """Lets this thread call the driver, and turns its errors into MemoryError or DeviceLostError."""

    @abstractmethod
    def _new_queue(self) -> Queue: ...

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

    def reduce(self, sweep: Sweep, src: Span) -> State:
        stages, types, outputs = sweep_stages(sweep), state_types(sweep), math.prod(sweep.shape)
        large = outputs * sweep.length * sweep.dtype.itemsize >= self.specialise_from
        functions = [self._function(stage.launch, large and stage is stages[0]) for stage in stages]
        sizes = (round_up(8 * len(types) * stage.chunks * outputs, ALIGNMENT) for stage in stages)
        *starts, total = itertools.accumulate(sizes, initial=0)
        fields = np.empty((len(types), stages[-1].chunks, *sweep.shape), np.uint64)
        source = _address(src)
        with self._queue() as queue:
            states = queue.scratch(total)
            for function, stage, start in zip(functions, stages, starts, strict=True):
                queue.launch(function, stage.launch, source, Address(states, start), states)
                source = Address(states, start)
            queue.read(source, raw_bytes(fields))
        return tuple(field.view(dtype) for field, dtype in zip(fields, types, strict=True))

    @contextmanager
    def _queue(self) -> Iterator[Queue]:
        """Queues belong to calls and not to threads, which may be many and short-lived."""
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

    def _function(self, launch: Launch, specialised: bool) -> Any:
        program = Program(launch.kernel, launch.settings if specialised else None)
        if program not in self._functions:
            # Only the callers of this very program wait for it.
            with self._compiling.setdefault(program, threading.Lock()), self._driver():
                if program not in self._functions:
                    self._functions[program] = self._compile(program)
        return self._functions[program]


def _address(span: Span, start: int = 0) -> Address:
    assert isinstance(span.slab, GpuSlab)
    return Address(span.slab.buffer, span.offset + start)
