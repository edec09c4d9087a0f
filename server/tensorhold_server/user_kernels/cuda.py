"""Running CUDA C, through CuPy."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import cupy
import numpy as np

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol.launches import LOCAL, MOST_TENSORS
from tensorhold._common.sizes import ceil_div, format_size, round_up
from tensorhold._common.system import cuda
from tensorhold._common.tensor.dtypes import Array
from tensorhold_server.devices.gpu import cuda_runtime
from tensorhold_server.user_kernels import cuda_compiler
from tensorhold_server.user_kernels.guards import guarded
from tensorhold_server.user_kernels.job import Definition, Job
from tensorhold_server.user_kernels.runner import Built, Fault, Runner

_INVALID_VALUE, _TOO_MANY_RESOURCES = 1, 701  # a launch that never began
_MAX_DYNAMIC_SHARED = 8  # a function's attribute
_PLAIN_SHARED_BYTES = 16 << 10  # with more, the function's static share may take it past the default limit
_LOCAL_ALIGNMENT = 16
_USUAL_THREADS, _MOST_THREADS = 256, 1024  # in a block
_BLOCK_LIMITS, _GRID_LIMITS = (1024, 1024, 64), ((1 << 31) - 1, 65535, 65535)


def grid_and_block(items: Sequence[int], group: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Exactly that many threads, as in OpenCL, so a kernel needs no check of its ids."""
    block = tuple(group) or _choose_block(items)
    grid = tuple(count // size for count, size in zip(items, block, strict=True))
    if any(blocks > limit for blocks, limit in zip(grid, _GRID_LIMITS, strict=False)):
        raise InvalidArgumentError(f"it needs a grid of {grid} blocks, and CUDA's limit is {_GRID_LIMITS}")
    return grid, block


def _choose_block(items: Sequence[int]) -> tuple[int, ...]:
    """Each dimension gets the least that keeps the grid within its limit. The first then take what is left."""
    divisors = [
        [size for size in range(ceil_div(count, most_blocks), min(count, limit) + 1) if count % size == 0]
        for count, limit, most_blocks in zip(items, _BLOCK_LIMITS, _GRID_LIMITS, strict=False)
    ]
    if not all(divisors) or math.prod(sizes[0] for sizes in divisors) > _MOST_THREADS:
        raise InvalidArgumentError(
            f"no block that divides global_size {tuple(items)} keeps the grid within CUDA's limit of {_GRID_LIMITS} "
            "blocks. Round the size up, or put its longest dimension first"
        )
    block = [sizes[0] for sizes in divisors]
    for axis, sizes in enumerate(divisors):
        room = _USUAL_THREADS * block[axis] // math.prod(block)
        block[axis] = max((size for size in sizes if size <= room), default=block[axis])
    return tuple(block)


class CudaRunner(Runner):
    """Keeps GPU memory between launches, since allocating or mapping it takes longer than a small kernel."""

    def __init__(self, ordinal: int) -> None:
        self._gpu = cuda.gpus()[ordinal]
        self._slabs: dict[int, cuda.Mapping] = {}  # of the last job, by their numbers
        with cuda_runtime.using(self._gpu, self._translate):
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._start, self._end = cupy.cuda.Event(), cupy.cuda.Event()
            self._table: int = cupy.cuda.runtime.malloc(8 * MOST_TENSORS)  # the pointers of all of a job's lists

    def build(self, definition: Definition) -> Built:
        compiled = cuda_compiler.build(definition, str(self._gpu.capability))
        with cuda_runtime.using(self._gpu, self._translate):
            module = cupy.cuda.Module()
            module.load(compiled.cubin)
            return Built(module.get_function(compiled.symbol), compiled.lists)

    def run(self, built: Built, job: Job, fds: Sequence[int]) -> float:
        grid, block = grid_and_block(job.global_size, job.local_size)
        shared = sum(round_up(nbytes, _LOCAL_ALIGNMENT) for nbytes in job.local_bytes)
        with cuda_runtime.using(self._gpu, self._translate), self._addresses(job, fds) as addresses:
            arguments = self._bind(job, addresses)
            self._start.record(self._stream)
            try:
                if shared > _PLAIN_SHARED_BYTES:
                    cupy.cuda.driver.funcSetAttribute(built.function.ptr, _MAX_DYNAMIC_SHARED, min(shared, 1 << 30))
                built.function(grid, block, arguments, shared_mem=shared, stream=self._stream)
            except cuda_runtime.ERRORS as error:
                if error.status not in (_INVALID_VALUE, _TOO_MANY_RESOURCES):
                    raise
                raise InvalidArgumentError(
                    f"{self._gpu.name} refuses blocks of {block} with {format_size(shared)} of local memory: {error}"
                ) from None
            self._end.record(self._stream)
            self._stream.synchronize()
            return float(cupy.cuda.get_elapsed_time(self._start, self._end)) / 1000

    def _bind(self, job: Job, addresses: Sequence[int]) -> tuple[Any, ...]:
        arguments: list[Any] = []
        pointers: list[int] = []
        for (kind, _), argument in zip(job.definition.signature, job.arguments, strict=True):
            if isinstance(argument, str):  # CuPy passes a NumPy array of one element by value
                arguments.append(np.frombuffer(bytes.fromhex(argument), f"V{len(argument) // 2}"))
            elif isinstance(argument, list):
                arguments.append(np.uint64(self._table + 8 * len(pointers)))
                pointers += (addresses[number] for number in argument)
            elif kind != LOCAL:
                arguments.append(np.uint64(addresses[argument]))
        if pointers:
            table = np.array(pointers, np.uint64)  # pageable, so the driver has its own copy when the call returns
            cuda_runtime.start_copy(self._table, table.ctypes.data, table.nbytes, self._stream)
        return tuple(arguments)

    @contextmanager
    def _addresses(self, job: Job, fds: Sequence[int]) -> Iterator[list[int]]:
        """The regions' addresses on the GPU. They arrive in host memory if the server's GPU memory cannot be lent."""
        with ExitStack() as stack:
            if all(region.slab_bytes for region in job.regions):
                bases = self._map_slabs(job, fds, stack)
                yield [bases[region.descriptor] + region.offset for region in job.regions]
                return
            arrays = stack.enter_context(guarded(job.regions, fds))
            addresses = [self._upload(array, stack) for array in arrays]
            yield addresses
            for array, address in zip(arrays, addresses, strict=True):
                if array.flags.writeable:
                    cuda_runtime.start_copy(array.ctypes.data, address, len(array), self._stream)
            self._stream.synchronize()

    def _map_slabs(self, job: Job, fds: Sequence[int], stack: ExitStack) -> dict[int, int]:
        """Map the job's GPU slabs, and return their addresses by descriptor. Earlier jobs' other slabs are unmapped."""
        for number in self._slabs.keys() - {region.slab_number for region in job.regions}:
            self._slabs.pop(number).unmap()
        bases = {}
        for descriptor, region in {region.descriptor: region for region in job.regions}.items():
            if not (mapping := self._slabs.get(region.slab_number)):
                mapping = self._gpu.attach(fds[descriptor], region.slab_bytes, writable=region.writable)
                if region.slab_number:
                    self._slabs[region.slab_number] = mapping
                else:
                    stack.callback(mapping.unmap)  # by then the kernel has ended, or never began
            bases[descriptor] = mapping.address
        return bases

    def _upload(self, array: Array, stack: ExitStack) -> int:
        """Allocate outside CuPy's pool, which would keep the memory from the server after the launch."""
        address: int = cupy.cuda.runtime.malloc(array.nbytes)
        stack.callback(cupy.cuda.runtime.free, address)
        self._gpu.upload(address, array.ctypes.data, array.nbytes)
        return address

    def _translate(self, error: Any) -> None:
        if error.status == cuda.OUT_OF_MEMORY:
            raise OutOfMemoryError(f"{self._gpu.name} has no room for its worker: {error}") from None
        if error.status == cuda.UNAVAILABLE:
            raise FailedPreconditionError(
                f"kernels run in a process of their own, and {self._gpu.name} admits none besides the server. "
                "Take it out of exclusive-process mode (nvidia-smi -c DEFAULT), or move the tensors to cpu"
            ) from None
        raise Fault(f"it faulted on {self._gpu.name}: {error}") from None
