"""The `opencl:N` device: the shared kernels, on any vendor's driver. Its memory cannot be lent."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.sizes import format_size, round_up
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.base import ALIGNMENT, Device, DeviceLostError, DeviceSlab
from tensorhold_server.devices.cpu.capacity import usable_memory
from tensorhold_server.devices.gpu.device import Address, CommandQueue, GpuDevice, GpuSlab
from tensorhold_server.devices.gpu.program import THREADS, Launch, Program

_INT64 = struct.Struct("q")
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def find_device(ordinal: int) -> Any:
    """The pyopencl device that `opencl:N` stands for. The numbers run on from one platform to the next."""
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise FailedPreconditionError(f"no OpenCL driver is installed ({error})") from error
    if ordinal >= len(devices):
        found = ", ".join(f"opencl:{n} ({device.name.strip()})" for n, device in enumerate(devices))
        raise FailedPreconditionError(f"there is no such OpenCL device. This machine has {found or 'none'}")
    return devices[ordinal]


class _OpenClFunction(NamedTuple):
    kernel: Any
    lock: threading.Lock  # a kernel object holds its arguments until it is enqueued


class _OpenClQueue(CommandQueue):
    def __init__(self, context: Any) -> None:
        self._context = context
        self.commands = cl.CommandQueue(context)

    def scratch(self, nbytes: int) -> Any:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def write(self, dst: Address, data: Array) -> None:
        cl.enqueue_copy(self.commands, dst.buffer, data, dst_offset=dst.start)

    def read(self, src: Address, out: Array) -> None:
        cl.enqueue_copy(self.commands, out, src.buffer, src_offset=src.start)

    def launch(self, function: _OpenClFunction, launch: Launch, src: Address, dst: Address, tables: Any) -> None:
        values = src.buffer, _INT64.pack(src.start), dst.buffer, _INT64.pack(dst.start), tables, launch.plan
        with function.lock:
            for position, value in enumerate(values):
                function.kernel.set_arg(position, value)
            cl.enqueue_nd_range_kernel(self.commands, function.kernel, (launch.blocks * THREADS,), (THREADS,))

    def finish(self) -> None:
        self.commands.finish()


class OpenClDevice(GpuDevice):
    def __init__(self, ordinal: int) -> None:
        device = find_device(ordinal)
        self.name, self.description = f"opencl:{ordinal}", device.name.strip()
        needs = {
            "float64 arithmetic (cl_khr_fp64)": device.double_fp_config,
            "subnormal float32 numbers": device.single_fp_config & cl.device_fp_config.DENORM,
            f"work groups of {THREADS}": device.max_work_group_size >= THREADS,
        }
        if lacking := [need for need, present in needs.items() if not present]:
            raise FailedPreconditionError(f"{self.description} lacks {' and '.join(lacking)}")
        super().__init__(device.global_mem_size)
        if device.host_unified_memory:
            self.capacity = min(self.capacity, usable_memory())
            self.slab_bytes = 16 << 20  # reserving one means touching all of its pages
        self.largest_slab = device.max_mem_alloc_size
        self.slab_bytes = min(self.slab_bytes, self.largest_slab)
        try:
            self._context = cl.Context([device])
        except cl.Error as error:
            raise FailedPreconditionError(f"{self.description} is not usable ({error})") from error

    def allocate(self, nbytes: int) -> DeviceSlab:
        nbytes = round_up(max(nbytes, 1), ALIGNMENT)
        if nbytes > self.largest_slab:
            raise MemoryError(f"its driver allocates at most {format_size(int(self.largest_slab))} in one piece")
        with self._queue() as queue:
            assert isinstance(queue, _OpenClQueue)
            buffer = queue.scratch(nbytes)
            try:  # drivers find the memory only at a buffer's first use
                cl.enqueue_fill_buffer(queue.commands, buffer, np.zeros(16, np.uint64), 0, nbytes).wait()
            except cl.Error as error:
                raise MemoryError(str(error)) from error
        return GpuSlab(nbytes=nbytes, buffer=buffer)

    def free(self, slab: DeviceSlab) -> None:
        assert isinstance(slab, GpuSlab)
        slab.buffer.release()

    @contextmanager
    def _driver(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.routine == "clFinish":  # where a fault on the device shows, under any code
                raise DeviceLostError(f"{self.name} failed: {error}") from error
            if error.code in _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from error
            raise

    def _new_queue(self) -> CommandQueue:
        return _OpenClQueue(self._context)

    def _compile(self, program: Program) -> _OpenClFunction:
        built = cl.Program(self._context, program.source("opencl")).build(["-w"])
        return _OpenClFunction(cl.Kernel(built, program.kernel.name), threading.Lock())


def open_device(ordinal: int) -> Device:
    return OpenClDevice(ordinal)
