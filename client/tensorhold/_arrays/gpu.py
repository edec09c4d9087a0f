"""GPU arrays on their way in and out. CuPy, torch and the driver's bindings load only when they are needed."""

import sys
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorhold._arrays.gpu_frameworks import adopt, framework, translating_errors
from tensorhold._common.errors import FailedPreconditionError, TensorholdError
from tensorhold._common.system import cuda
from tensorhold._common.tensor.dtypes import Array, as_dtype, raw_bytes

DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


def is_gpu_array(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return False
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return bool(x.is_cuda)
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return True
    if hasattr(type(x), "__dlpack_device__"):
        with suppress(BufferError, TypeError, ValueError):  # sharded, or of a type that DLPack lacks
            return x.__dlpack_device__()[0] in (DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(x, "__cuda_array_interface__")


class GpuArray:
    """Any library's array on a GPU. Its producer may be on any stream, so `synchronize` comes before any read."""

    __slots__ = ("array", "dtype", "framework", "ordinal", "shape")

    @translating_errors()
    def __init__(self, x: Any) -> None:
        self.framework, self.array = adopt(x)
        self.ordinal = self.framework.ordinal(self.array)
        self.dtype, self.shape = as_dtype(self.array.dtype), tuple(self.array.shape)

    def identity(self) -> Hashable:
        """Equal for tied tensors, for as long as both are alive."""
        return self.ordinal, self.framework.placement(self.array), self.dtype, self.shape

    @translating_errors()
    def to_host(self, index: Any = ...) -> Array:
        with self.framework.on(self.ordinal):
            return self.framework.download(self.array if index is ... else self.array[index])


@translating_errors()
def synchronize(arrays: Iterable[GpuArray]) -> None:
    """Wait for the work on their GPUs, once for each GPU."""
    for ordinal, owner in {array.ordinal: array.framework for array in arrays}.items():
        with owner.on(ordinal):
            owner.synchronize()


@translating_errors()
def from_host(arrays: Iterable[Array], kind: str, ordinal: int) -> list[Any]:
    """Copies, ready for use on any stream."""
    owner, copies = framework(kind), []
    with owner.on(ordinal):
        for array in arrays:
            dtype = as_dtype(array.dtype)
            copies.append(owner.typed(owner.upload(raw_bytes(np.ascontiguousarray(array, dtype))), dtype, array.shape))
        owner.synchronize()
    return copies


@translating_errors()
def checked_ordinal(kind: str, ordinal: int | None) -> int:
    """One of this process's own numbers for its GPUs. None stands for the framework's current one."""
    owner = framework(kind)
    if ordinal is not None and ordinal >= (count := owner.device_count()):
        raise FailedPreconditionError(
            f"this process has no cuda:{ordinal}: it numbers its GPUs from 0 to {count - 1}, whatever the server does"
        )
    return owner.current_ordinal() if ordinal is None else ordinal


def find(uuid: bytes) -> cuda.Gpu | None:
    """By UUID, since each process numbers the GPUs in its own way. Looking costs no context."""
    with suppress(FailedPreconditionError):  # no bindings, no driver or no GPU
        return next((gpu for gpu in cuda.gpus() if gpu.uuid == uuid), None) if uuid else None
    return None


def mappable(uuid: bytes, kind: str) -> cuda.Gpu | None:
    """That GPU, if this process can map its memory as arrays of this kind."""
    with suppress(TensorholdError):
        framework(kind)
        if gpu := find(uuid):
            with gpu.current():  # a GPU that is full, or in exclusive mode, refuses a context
                return gpu
    return None
