"""Arrays on their way in, from any framework. None is imported that the user has not imported."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tensorhold._arrays import gpu as _gpu
from tensorhold._common.errors import InvalidArgumentError, TensorholdError
from tensorhold._common.protocol.wire import CHUNK_BYTES
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import (
    FLOAT64,
    UINT64,
    Array,
    DType,
    as_dtype,
    is_float,
    is_native,
    is_text,
    raw_bytes,
)
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold._common.tensor.tiles import tiles

_GPU_PART_BYTES = 16 << 20
_FLAT = (str, bytes, bytearray, memoryview, range)  # sequences that hold no arrays

_torch_dtype = cache(as_dtype)


class Source(ABC):
    """An array that can be read, perhaps more than once, without being held whole a second time."""

    __slots__ = ()

    spec: Spec  # its dtype and shape, with no layout
    is_dense = False  # whether it lies in host memory just as it is sent, so that its pieces cost nothing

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
    __slots__ = ("array", "is_dense", "spec")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.spec, as_stored = _host_spec(array.dtype, array.shape)
        self.is_dense = as_stored and array.flags.c_contiguous

    def pieces(self) -> Iterable[memoryview]:
        if self.is_dense:
            return (raw_bytes(self.array).data,)
        array, dtype = self.array, self.spec.dtype
        cuts = tiles(array.shape, max(CHUNK_BYTES // dtype.itemsize, 1))
        return (raw_bytes(np.ascontiguousarray(array[cut or ...], dtype)).data for cut in cuts)

    def fill(self, out: Array) -> None:
        parallel.copy(out, self.array)

    def identity(self) -> Hashable:
        array = self.array
        return array.ctypes.data, array.dtype, array.shape, array.strides


@lru_cache(maxsize=4096)
def _host_spec(dtype: DType, shape: Shape) -> tuple[Spec, bool]:
    """The spec that such an array is stored as, and whether its elements need no conversion for that."""
    spec = make_spec(as_dtype(dtype), shape)
    return spec, spec.dtype == dtype


class GpuSource(Source):
    """Whoever reads it calls `_gpu.synchronize` first, so that a batch waits once."""

    __slots__ = ("array", "spec")

    def __init__(self, array: Any) -> None:
        self.array = _gpu.GpuArray(array)
        self.spec = make_spec(self.array.dtype, self.array.shape)

    def pieces(self) -> Iterable[memoryview]:
        return (piece for _, part in self._parts() for piece in HostSource(part).pieces())

    def fill(self, out: Array) -> None:
        for cut, part in self._parts():
            parallel.copy(out[cut], part)

    def identity(self) -> Hashable:
        return self.array.identity()

    def _parts(self) -> Iterable[tuple[Any, Array]]:
        """On the host, a bounded part at a time."""
        for tile in tiles(self.spec.shape, _GPU_PART_BYTES // self.spec.dtype.itemsize):
            yield tile or ..., self.array.to_host(tile or ...)


def as_source(x: Any) -> Source:
    if type(x) is np.ndarray:
        return HostSource(x)
    if isinstance(x, Source):
        return x
    if type(x) is bytes:
        return HostSource(np.frombuffer(x, np.uint8))
    return GpuSource(x) if not hasattr(x, "copy_to_host") and _gpu.is_gpu_array(x) else HostSource(as_numpy(x))


def holds_floats(x: Any) -> bool:
    """False too for a dtype that cannot be stored, which `as_source` then refuses with the array's name."""
    try:
        return is_float(as_dtype(x.dtype) if hasattr(x, "dtype") else as_source(x).spec.dtype)
    except InvalidArgumentError:
        return False


def on_host(x: Any) -> Array:
    """As `as_numpy`, but an array on a GPU is copied."""
    source = as_source(x)
    if isinstance(source, HostSource):
        return source.array
    if isinstance(source, GpuSource):
        _gpu.synchronize([source.array])
    source.fill(array := np.empty(source.spec.shape, source.spec.dtype))
    return array


def as_literal(values: bytes | Sequence[Any], dtype: DType) -> Any:
    """Python's own values, read as suits a tensor of that dtype."""
    if isinstance(values, bytes):
        return np.asarray(values) if is_text(dtype) else values
    array = as_numpy(values)
    if dtype == UINT64 and array.dtype == FLOAT64:  # as NumPy reads integers from 2^63 beside smaller ones
        exact = np.array(values, object)
        if all(type(value) is int and value >= 0 for value in exact.flat):
            return exact.astype(UINT64)
    return array


def as_numpy(x: Any) -> Array:
    """The same memory, where `x` is an array on the host."""
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            if not is_native(dtype := _torch_dtype(x.dtype)):
                return as_numpy(x.detach().view(torch.uint8 if dtype.itemsize == 1 else torch.int16)).view(dtype)
            return np.asarray(x.numpy(force=True))
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        if isinstance(x, Mapping):  # NumPy would read some as an array of their keys
            raise InvalidArgumentError(f"a {type(x).__name__} is not an array")
        refuse_masked(x)
        array = np.asanyarray(x)
        refuse_masked(array)  # a netCDF variable, for one, becomes a masked array only now
        return np.asarray(array)
    except TensorholdError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"this {type(x).__name__} is not a dense array: {error}") from None


def refuse_masked(x: Any) -> None:
    """NumPy drops a mask without a word, also from an array in a list, and the hidden values would be stored."""
    if not (ma := sys.modules.get("numpy.ma")):
        return
    if isinstance(x, ma.MaskedArray):
        if ma.is_masked(x):
            raise InvalidArgumentError("some elements are masked, and a tensor has no mask: use filled() first")
    elif isinstance(x, Sequence) and not isinstance(x, _FLAT):
        kinds = set(map(type, x))  # so that a long list of numbers is not walked in Python
        for item in x if any(issubclass(kind, (ma.MaskedArray, Sequence)) for kind in kinds - {*_FLAT}) else ():
            refuse_masked(item)
