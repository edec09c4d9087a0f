"""The `cuda:N` device: CuPy for streams, launches and staging, and memory that other processes can map."""

import itertools
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
import numpy as np

from tensorhold._common.errors import FailedPreconditionError, KernelError
from tensorhold._common.sizes import round_up
from tensorhold._common.system import cuda, libc, parallel
from tensorhold._common.tensor.dtypes import UINT8, Array
from tensorhold_server.devices.base import ALIGNMENT, Device, DeviceLostError, DeviceSlab, Span
from tensorhold_server.devices.gpu import cuda_runtime, nvrtc
from tensorhold_server.devices.gpu.device import Address, CommandQueue, GpuDevice, GpuSlab
from tensorhold_server.devices.gpu.program import THREADS, Launch, Program
from tensorhold_server.plan.map import plan_bytes

log = logging.getLogger(__name__)

# Faults in memory, links, kernels or MPS, after which every call in the process fails.
FATAL = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999})
_LEAST_STAGE, _MOST_STAGE = 1 << 20, 16 << 20
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable
_locking = threading.Lock()


@dataclass(eq=False, slots=True, kw_only=True)
class _CudaSlab(GpuSlab):
    memory: Any  # a Mapping if it can be lent, else CuPy's own


class _PinnedBuffer(NamedTuple):
    """A pinned buffer, and the end of the last copy that used it."""

    host: Array
    done: Any


def kernel_arguments(launch: Launch, src: Address, dst: Address, tables: int) -> tuple[Any, ...]:
    """CuPy passes NumPy scalars, and NumPy arrays of one element, by value and unchecked."""
    pointers = np.uint64(src.buffer), np.int64(src.start), np.uint64(dst.buffer), np.int64(dst.start)
    return *pointers, np.uint64(tables), np.frombuffer(launch.plan, f"V{len(launch.plan)}")


class _CudaQueue(CommandQueue):
    """A large copy of unlocked memory takes turns on two pinned buffers: the host copies one, the GPU the other."""

    def __init__(self) -> None:
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._borrowed: list[Any] = []  # from CuPy's pools, which must not reuse them before `finish`

    def scratch(self, nbytes: int) -> int:
        self._borrowed.append(memory := cupy.cuda.alloc(nbytes))
        return int(memory.ptr)

    def write(self, dst: Address, data: Array) -> None:
        if _is_direct(data):
            self._copy(dst.buffer + dst.start, data.ctypes.data, len(data))
            return
        for start, piece, stage in self._staged(data):
            stage.done.synchronize()
            parallel.copy(stage.host[: len(piece)], piece)
            self._copy(dst.buffer + dst.start + start, stage.host.ctypes.data, len(piece), stage)

    def read(self, src: Address, out: Array) -> None:
        def drain(piece: Array, stage: _PinnedBuffer) -> None:
            stage.done.synchronize()
            parallel.copy(piece, stage.host[: len(piece)])

        if _is_direct(out):
            self._copy(out.ctypes.data, src.buffer + src.start, len(out))
            return
        previous = None
        for start, piece, stage in self._staged(out):
            self._copy(stage.host.ctypes.data, src.buffer + src.start + start, len(piece), stage)
            if previous:
                drain(*previous)
            previous = piece, stage
        if previous:
            drain(*previous)

    def launch(self, function: Any, launch: Launch, src: Address, dst: Address, tables: int) -> None:
        arguments = kernel_arguments(launch, src, dst, tables)
        function((launch.blocks,), (THREADS,), arguments, stream=self._stream)

    def finish(self) -> None:
        self._stream.synchronize()
        self._borrowed.clear()

    def _staged(self, array: Array) -> Iterator[tuple[int, Array, _PinnedBuffer]]:
        size = min(max(len(array) // 4, _LEAST_STAGE), _MOST_STAGE, len(array))
        starts = range(0, len(array), size)
        stages = [
            _PinnedBuffer(
                np.frombuffer(cupy.cuda.alloc_pinned_memory(size), UINT8, size),
                cupy.cuda.Event(disable_timing=True),
            )
            for _ in starts[:2]
        ]
        self._borrowed += stages
        for start, stage in zip(starts, itertools.cycle(stages)):
            yield start, array[start : start + size], stage

    def _copy(self, dst: int, src: int, nbytes: int, stage: _PinnedBuffer | None = None) -> None:
        cuda_runtime.start_copy(dst, src, nbytes, self._stream)
        if stage:
            stage.done.record(self._stream)


def _is_direct(host: Array) -> bool:
    """Whether to copy without our own staging: the memory is page-locked, or so small that the driver's is as fast."""
    return len(host) <= _LEAST_STAGE or bool(cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data).type)


class CudaDevice(GpuDevice):
    def __init__(self, gpu: cuda.Gpu) -> None:
        self._gpu = gpu
        self.name, self.description, self.uuid = f"cuda:{gpu.ordinal}", gpu.name, gpu.uuid
        nvrtc.check_capability(gpu.capability)
        self._arch = f"sm_{gpu.capability}"
        with self._driver():
            # Loans are locks on this empty file, at each slab's address.
            self._loan_file = libc.memfd("tensorhold-loans") if self._can_lend() else None
            free, _ = cupy.cuda.runtime.memGetInfo()
        super().__init__(free)
        self._probe()

    def allocate(self, nbytes: int) -> DeviceSlab:
        with self._driver():
            try:
                return self._allocate(nbytes)
            except MemoryError:
                cupy.get_default_memory_pool().free_all_blocks()
                return self._allocate(nbytes)

    def free(self, slab: DeviceSlab) -> None:
        assert isinstance(slab, _CudaSlab)
        with self._driver():
            if self._loan_file is not None:
                slab.memory.unmap()  # every method has waited for its own work
            slab.memory = None

    def export(self, slab: DeviceSlab) -> int | None:
        assert isinstance(slab, _CudaSlab)
        with self._driver():
            return None if self._loan_file is None else int(slab.memory.export())

    def expect_copies(self, host: DeviceSlab) -> None:
        assert host.host is not None
        runtime, address = cupy.cuda.runtime, host.host.ctypes.data

        def unlock() -> None:
            with suppress(DeviceLostError), self._driver():
                runtime.hostUnregister(address)

        with _locking, self._driver():
            try:
                if not host.unlock:
                    runtime.hostRegister(address, host.nbytes, _FOR_EVERY_GPU)
                    host.unlock = unlock
            except cuda_runtime.ERRORS as error:
                log.info("cannot lock host memory, so copies to and from %s are slower: %s", self.name, error)
                host.unlock = lambda: None  # so as not to ask again

    def _allocate(self, nbytes: int) -> DeviceSlab:
        if self._loan_file is None:
            memory = cupy.cuda.Memory(round_up(max(nbytes, 1), ALIGNMENT))
            return _CudaSlab(nbytes=memory.size, buffer=memory.ptr, memory=memory)
        mapping = self._gpu.create(nbytes)
        address = mapping.address
        return _CudaSlab(nbytes=mapping.nbytes, buffer=address, memory=mapping, file=self._loan_file)

    def _can_lend(self) -> bool:
        """Whether this GPU's memory can be exported. It tries, since a driver's capability bits may be wrong."""
        if self._gpu.is_exclusive:
            log.warning("%s is in exclusive-process mode, so views of it will be copies in host memory", self.name)
            return False
        try:
            with closing(self._gpu.create(1)) as mapping:
                fd = mapping.export()
                try:
                    self._gpu.attach(fd, mapping.nbytes, writable=False).close()
                finally:
                    os.close(fd)
        except cuda.DriverError as error:
            log.warning("%s cannot lend its memory, so views of it will be copies: %s", self.name, error)
            return False
        return True

    def _probe(self) -> None:
        """Run the commonest kernel, so that a compiler that does not suit this GPU or its driver shows now."""
        sent, received = np.arange(ALIGNMENT, dtype=UINT8), np.zeros(ALIGNMENT, UINT8)
        slab = self.allocate(2 * ALIGNMENT)
        try:
            src, dst = Span(slab, 0, ALIGNMENT), Span(slab, ALIGNMENT, ALIGNMENT)
            self.write(src, 0, sent)
            self.map(plan_bytes(ALIGNMENT), src, dst)
            self.read(dst, 0, received)
        finally:
            self.free(slab)
        if not np.array_equal(sent, received):
            raise KernelError("a kernel that copies bytes gave other bytes")

    def _driver(self) -> AbstractContextManager[None]:
        return cuda_runtime.using(self._gpu, self._translate)

    def _translate(self, error: Any) -> None:
        if error.status == cuda.OUT_OF_MEMORY:
            raise MemoryError(str(error)) from error
        if error.status in FATAL:
            raise DeviceLostError(f"{self.name} failed: {error}") from error

    def _new_queue(self) -> CommandQueue:
        return _CudaQueue()

    def _compile(self, program: Program) -> Any:
        module = cupy.cuda.Module()
        module.load(nvrtc.cached_cubin(program.source("cuda"), self._arch))
        return module.get_function(program.kernel.name)


def open_device(ordinal: int) -> Device:
    gpus = cuda.gpus()
    if ordinal >= len(gpus):
        found = ", ".join(f"cuda:{gpu.ordinal} ({gpu.name})" for gpu in gpus)
        raise FailedPreconditionError(f"there is no such GPU. This process sees {found}")
    try:
        return CudaDevice(gpus[ordinal])
    except (*cuda_runtime.ERRORS, FailedPreconditionError, KernelError, MemoryError, DeviceLostError) as error:
        raise FailedPreconditionError(f"{gpus[ordinal].name} is not usable: {error}") from error
