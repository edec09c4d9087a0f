"""Running CUDA C, through CuPy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import cupy
import numpy as np

from tensorhold._shared import cuda
from tensorhold._shared.dtypes import Array
from tensorhold._shared.errors import InvalidArgumentError, OutOfMemoryError
from tensorhold._shared.launches import LOCAL
from tensorhold._shared.sizes import format_size, round_up
from tensorhold_server.kernels import cuda_compiler
from tensorhold_server.kernels.guards import guarded
from tensorhold_server.kernels.job import Definition, Job
from tensorhold_server.kernels.runner import Built, Fault, Runner

_ERRORS = (cuda.DriverError, cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
_INVALID_VALUE, _TOO_MANY_RESOURCES = 1, 701  # a launch that never began
_MAX_DYNAMIC_SHARED = 8  # a function's attribute
_PLAIN_SHARED_BYTES = 16 << 10  # with more, the function's static share may take it past the default limit
_LOCAL_ALIGNMENT = 16
_BLOCK_THREADS, _BLOCK_LIMITS, _GRID_LIMITS = 256, (1024, 1024, 64), ((1 << 31) - 1, 65535, 65535)


def grid_and_block(items: Sequence[int], group: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Exactly that many threads, as in OpenCL, so a kernel needs no check of its ids."""
    block = list(group)
    for count, limit in zip(items[len(block) :], _BLOCK_LIMITS, strict=False):
        most = min(_BLOCK_THREADS // math.prod(block), limit)
        block.append(next(size for size in range(most, 0, -1) if count % size == 0))
    grid = tuple(count // size for count, size in zip(items, block, strict=True))
    if any(blocks > limit for blocks, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise InvalidArgumentError(f"it needs a grid of {grid} blocks, and CUDA's limit is {_GRID_LIMITS}")
    return grid, tuple(block)


class CudaRunner(Runner):
    def __init__(self, ordinal: int) -> None:
        self._gpu = cuda.gpus()[ordinal]
        with self._driver():
            self._capability = cupy.cuda.Device(ordinal).compute_capability
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def build(self, definition: Definition) -> Built:
        compiled = cuda_compiler.build(definition, self._capability)
        with self._driver():
            module = cupy.cuda.Module()
            module.load(compiled.cubin)
            return Built(module.get_function(compiled.symbol), compiled.lists)

    def run(self, built: Built, job: Job, fds: Sequence[int]) -> float:
        grid, block = grid_and_block(job.global_size, job.local_size)
        shared = sum(round_up(nbytes, _LOCAL_ALIGNMENT) for nbytes in job.local_bytes)
        with self._driver(), ExitStack() as stack:
            arguments = self._bind(job, stack.enter_context(self._addresses(job, fds)), stack)
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record(self._stream)
            try:
                if shared > _PLAIN_SHARED_BYTES:
                    cupy.cuda.driver.funcSetAttribute(built.function.ptr, _MAX_DYNAMIC_SHARED, min(shared, 1 << 30))
                built.function(grid, block, arguments, shared_mem=shared, stream=self._stream)
            except _ERRORS as error:
                if error.status not in (_INVALID_VALUE, _TOO_MANY_RESOURCES):
                    raise
                raise InvalidArgumentError(
                    f"{self._gpu.name} refuses blocks of {block} with {format_size(shared)} of local memory: {error}"
                ) from None
            end.record(self._stream)
            self._stream.synchronize()
            return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    def _bind(self, job: Job, addresses: Sequence[int], stack: ExitStack) -> tuple[Any, ...]:
        arguments: list[Any] = []
        for (kind, _), argument in zip(job.definition.signature, job.arguments, strict=True):
            if isinstance(argument, str):  # CuPy passes a NumPy array of one element by value
                arguments.append(np.frombuffer(bytes.fromhex(argument), f"V{len(argument) // 2}"))
            elif isinstance(argument, list):
                table = np.array([addresses[number] for number in argument] or [0], np.uint64)
                arguments.append(np.uint64(self._upload(table, stack)))
            elif kind != LOCAL:
                arguments.append(np.uint64(addresses[argument]))
        return tuple(arguments)

    @contextmanager
    def _addresses(self, job: Job, fds: Sequence[int]) -> Iterator[list[int]]:
        """Of the regions on the GPU. They come in host memory if the server's GPU memory cannot be lent."""
        with ExitStack() as stack:
            if all(region.slab_bytes for region in job.regions):
                bases = {}
                for number, region in {region.descriptor: region for region in job.regions}.items():
                    mapping = self._gpu.attach(fds[number], region.slab_bytes, writable=region.writable)
                    bases[number] = stack.enter_context(closing(mapping)).address
                yield [bases[region.descriptor] + region.offset for region in job.regions]
                return
            arrays = stack.enter_context(guarded(job.regions, fds))
            addresses = [self._upload(array, stack) for array in arrays]
            yield addresses
            runtime = cupy.cuda.runtime
            for array, address in zip(arrays, addresses, strict=True):
                if array.flags.writeable:
                    runtime.memcpyAsync(array.ctypes.data, address, len(array), runtime.memcpyDefault, self._stream.ptr)
            self._stream.synchronize()

    def _upload(self, array: Array, stack: ExitStack) -> int:
        """Outside CuPy's pool, which would keep the memory from the server."""
        address: int = cupy.cuda.runtime.malloc(array.nbytes)
        stack.callback(cupy.cuda.runtime.free, address)
        self._gpu.upload(address, array.ctypes.data, array.nbytes)
        return address

    @contextmanager
    def _driver(self) -> Iterator[None]:
        try:
            cupy.cuda.runtime.setDevice(self._gpu.ordinal)
            yield
        except _ERRORS as error:
            if error.status == cuda.OUT_OF_MEMORY:
                raise OutOfMemoryError(f"{self._gpu.name} has no room for its worker: {error}") from None
            raise Fault(f"it faulted on {self._gpu.name}: {error}") from None
