"""Running OpenCL C, for tensors on `cpu` and `opencl:N`. Their regions are in host memory either way."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol.launches import LOCAL
from tensorhold._common.sizes import format_size, round_up
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import ALIGNMENT
from tensorhold_server.devices.opencl import find_device
from tensorhold_server.user_kernels import opencl_compiler
from tensorhold_server.user_kernels.guards import guarded
from tensorhold_server.user_kernels.job import SPECIALISING, Definition, Job
from tensorhold_server.user_kernels.runner import Built, Fault, Runner

_ReadBack: TypeAlias = Callable[[], None]  # waits for the kernel, then brings a result to its region

_MOST_RANGES = 4096  # remembered
_LOCAL_ALIGNMENT = 128  # that of the widest type


class _UserFunction(NamedTuple):
    kernel: Any
    most_items: int  # in a work group
    local_bytes: int  # that it declares itself


def _host_device() -> Any:
    """The first OpenCL device that is a CPU, or else the first of any kind."""
    first = find_device(0)
    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    return next((device for device in devices if device.type & cl.device_type.CPU), first)


class OpenClRunner(Runner):
    def __init__(self, ordinal: int | None, untimed: Callable[[int], AbstractContextManager[None]]) -> None:
        self._device = _host_device() if ordinal is None else find_device(ordinal)
        self._context = cl.Context([self._device])
        self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._untimed = untimed
        self._ranges: set[object] = set()  # that each kernel has run on
        self.on_host = bool(self._device.type & cl.device_type.CPU)

    def build(self, definition: Definition) -> Built:
        kernel, lists = opencl_compiler.build(self._context, definition)
        info = cl.kernel_work_group_info
        limits = (
            kernel.get_work_group_info(each, self._device) for each in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE)
        )
        return Built(_UserFunction(kernel, *limits), lists)

    def run(self, built: Built, job: Job, fds: Sequence[int]) -> float:
        self._check_limits(built.function, job)
        kernel = built.function.kernel
        with guarded(job.regions, fds) as arrays, ExitStack() as stack:
            try:
                read_backs = self._bind(kernel, job, arrays, stack)
                event = self._enqueue(kernel, job)
            except cl.MemoryError as error:
                raise OutOfMemoryError(f"{self._device.name} has no room for its tensors: {error}") from None
            except cl.Error as error:
                raise InvalidArgumentError(f"{self._device.name} refuses it: {error}") from None
            try:
                for read_back in read_backs:
                    read_back()
                event.wait()
            except cl.Error as error:
                raise Fault(f"it faulted on {self._device.name}: {error}") from None
            return float(event.profile.end - event.profile.start) * 1e-9

    def _bind(self, kernel: Any, job: Job, arrays: Sequence[Array], stack: ExitStack) -> list[_ReadBack]:
        """Set the arguments."""
        buffers: dict[int, Any] = {}
        read_backs: list[_ReadBack] = []
        if not self.on_host:
            _refuse_aliased_lists(job)
        for position, ((kind, _), argument) in enumerate(zip(job.definition.signature, job.arguments, strict=True)):
            if isinstance(argument, str):
                value: Any = bytes.fromhex(argument)
            elif isinstance(argument, list):
                members = {number: arrays[number] for number in argument}
                if self.on_host:
                    addresses = np.array([members[number].ctypes.data for number in argument] or [0], np.uintp)
                    value = self._buffer(addresses, stack)
                else:
                    value = self._shared_list(argument, members, stack, read_backs)
            elif kind == LOCAL:
                value = cl.LocalMemory(argument)
            elif (value := buffers.get(argument)) is None:
                value = buffers[argument] = self._buffer(arrays[argument], stack, read_backs)
            kernel.set_arg(position, value)
        return read_backs

    def _buffer(self, array: Array, stack: ExitStack, read_backs: list[_ReadBack] | None = None) -> Any:
        """A CPU works in the array itself. Any other device may keep a copy."""
        access = cl.mem_flags.READ_WRITE if array.flags.writeable else cl.mem_flags.READ_ONLY
        buffer = cl.Buffer(self._context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        stack.callback(buffer.release)
        if array.flags.writeable and read_backs is not None:
            read_backs.append(lambda: cl.enqueue_copy(self._queue, array, buffer))
        return buffer

    def _shared_list(
        self, numbers: list[int], members: dict[int, Array], stack: ExitStack, read_backs: list[_ReadBack]
    ) -> Any:
        """The pointers and their tensors in one block of shared virtual memory, so that all are resident."""
        if not self._device.svm_capabilities:
            raise FailedPreconditionError(f"lists need shared virtual memory, which {self._device.name} lacks")
        sizes = [8 * len(numbers) + 8, *map(len, members.values())]
        *starts, total = itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)
        places = dict(zip(members, starts, strict=True))
        block = cl.SVMAllocation(self._context, total, 0, cl.svm_mem_flags.READ_WRITE)
        stack.callback(block.release)
        with block.map_rw(self._queue) as mapped:
            memory = np.asarray(mapped).view(np.uint8)
            memory[: 8 * len(numbers)].view(np.uint64)[:] = [block.svm_ptr + places[number] for number in numbers]
            for number, array in members.items():
                memory[places[number] :][: len(array)] = array
        self._queue.finish()

        def read_back() -> None:
            with block.map_ro(self._queue) as mapped:
                for number, array in members.items():
                    if array.flags.writeable:
                        array[:] = np.asarray(mapped).view(np.uint8)[places[number] :][: len(array)]
            self._queue.finish()

        read_backs.append(read_back)
        return block

    def _check_limits(self, function: _UserFunction, job: Job) -> None:
        """Check the launch's sizes here, since some drivers abort the process and do not return an error."""
        if math.prod(job.local_size) > function.most_items:
            raise InvalidArgumentError(
                f"local_size {tuple(job.local_size)} is over the device's {function.most_items} work items"
            )
        needed = sum(round_up(nbytes, _LOCAL_ALIGNMENT) for nbytes in (function.local_bytes, *job.local_bytes))
        if needed > (present := self._device.local_mem_size):
            raise InvalidArgumentError(
                f"it needs {format_size(needed)} of local memory, and the device has {format_size(present)}"
            )

    def _enqueue(self, kernel: Any, job: Job) -> Any:
        sizes = tuple(job.global_size), tuple(job.local_size) or None, tuple(job.offset) or None
        if not self.on_host or (kernel.int_ptr, sizes) in self._ranges:
            return cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes)
        # A CPU's driver may compile again for a new range, between the enqueueing and the run.
        if len(self._ranges) >= _MOST_RANGES:
            self._ranges.clear()
        with self._untimed(SPECIALISING):
            event, pause = cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes), 1e-5
            self._queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(pause := min(2 * pause, 2e-3))
        self._ranges.add((kernel.int_ptr, sizes))
        return event


def _refuse_aliased_lists(job: Job) -> None:
    """Away from the host a list is a copy, which another argument's writes would not reach."""
    pairs = list(zip(job.definition.signature, job.arguments, strict=True))
    singles = {argument for (kind, _), argument in pairs if kind != LOCAL and isinstance(argument, int)}
    listed = [set(argument) for _, argument in pairs if isinstance(argument, list)]
    written = [number for group in (singles, *listed) for number in group if job.regions[number].writable]
    if len(written) != len(set(written)):
        raise InvalidArgumentError("on this device, a tensor that a list writes cannot be written by another argument")
