"""Arrays on their way in, from any framework. None is imported that the user has not imported."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from tensorhold import _gpu
from tensorhold._shared import parallel
from tensorhold._shared.dtypes import Array, as_dtype, is_extended, raw_bytes
from tensorhold._shared.errors import InvalidArgumentError, TensorholdError
from tensorhold._shared.spec import Spec, make_spec
from tensorhold._shared.tiles import tiles
from tensorhold._shared.wire import CHUNK_BYTES


class Source(ABC):
    """An array that can be read, perhaps more than once, without being held whole a second time."""

    __slots__ = ()

    spec: Spec  # its dtype and shape, with no layout

    @abstractmethod
    def pieces(self) -> Iterable[memoryview]:
        """Its bytes, little-endian and row-major. Each piece must stay valid after the next is made."""

    @abstractmethod
    def fill(self, out: Array) -> None:
        """Write it to a dense array of its spec."""

    def identity(self) -> Hashable:
        """Equal for two sources that are the same memory."""
        return id(self)


class HostSource(Source):
    __slots__ = ("array", "spec")

    def __init__(self, array: Array) -> None:
        self.array, self.spec = array, make_spec(as_dtype(array.dtype), array.shape)

    def pieces(self) -> Iterable[memoryview]:
        array, dtype = self.array, self.spec.dtype
        if array.flags.c_contiguous and array.dtype == dtype:
            return (raw_bytes(array).data,)
        cuts = tiles(array.shape, max(CHUNK_BYTES // dtype.itemsize, 1))
        return (raw_bytes(np.ascontiguousarray(array[cut or ...], dtype)).data for cut in cuts)

    def fill(self, out: Array) -> None:
        parallel.copy(out, self.array)

    def identity(self) -> Hashable:
        array = self.array
        return array.ctypes.data, self.spec, array.dtype.isnative, array.strides


class GpuSource(Source):
    __slots__ = ("array", "spec")

    def __init__(self, array: Any) -> None:
        self.array, self.spec = array, make_spec(*_gpu.describe(array))

    def pieces(self) -> Iterable[memoryview]:
        return HostSource(_gpu.to_host(self.array)).pieces()

    def fill(self, out: Array) -> None:
        parallel.copy(out, _gpu.to_host(self.array))

    def identity(self) -> Hashable:
        return _gpu.identity(self.array)


def as_source(x: Any) -> Source:
    if type(x) is np.ndarray:
        return HostSource(x)
    if isinstance(x, Source):
        return x
    return GpuSource(x) if not hasattr(x, "copy_to_host") and _gpu.is_gpu_array(x) else HostSource(as_numpy(x))


def as_numpy(x: Any) -> Array:
    """The same memory, where `x` is an array on the host."""
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            dtype, x = as_dtype(x.dtype), x.detach()
            if is_extended(dtype):
                x = x.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
            return np.asarray(x.numpy(force=True)).view(dtype)
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        if (ma := sys.modules.get("numpy.ma")) and ma.is_masked(x):
            raise ValueError("a tensor has no mask, so fill the masked elements first")
        return np.asarray(x)
    except TensorholdError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"this {type(x).__name__} is not a dense array: {error}") from None
