"""CuPy and torch behind one small interface. Data moves as bytes, so that every dtype works."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from tensorhold._common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfMemoryError,
    TensorholdError,
    quote,
)
from tensorhold._common.system.cuda import gpus
from tensorhold._common.tensor.dtypes import UINT8, Array, DType, as_dtype, dtype_name, is_packed, is_text
from tensorhold._common.tensor.spec import Shape


class Framework(ABC):
    def __init__(self, module: Any) -> None:
        self.module = module

    @abstractmethod
    def device_count(self) -> int: ...

    @abstractmethod
    def current_ordinal(self) -> int: ...

    @abstractmethod
    def on(self, ordinal: int) -> AbstractContextManager[object]:
        """Makes a GPU current, as `synchronize`, `upload`, `download` and `copy` need."""

    @abstractmethod
    def ordinal(self, x: Any) -> int: ...

    @abstractmethod
    def placement(self, x: Any) -> Hashable:
        """Where the elements lie, and whatever else decides their values apart from dtype and shape."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def borrow(self, address: int, nbytes: int, ordinal: int, owner: object) -> Any:
        """Flat bytes that keep `owner` alive."""

    @abstractmethod
    def upload(self, data: Array) -> Any:
        """A copy of flat bytes."""

    @abstractmethod
    def typed(self, data: Any, dtype: DType, shape: Shape) -> Any:
        """A view of flat bytes."""

    @abstractmethod
    def download(self, x: Any) -> Array: ...

    @abstractmethod
    def copy(self, dst: Any, src: Any) -> None:
        """Queue a copy between arrays of one dtype, shape and GPU."""


class CuPy(Framework):
    def device_count(self) -> int:
        return int(self.module.cuda.runtime.getDeviceCount())

    def current_ordinal(self) -> int:
        return int(self.module.cuda.runtime.getDevice())

    def on(self, ordinal: int) -> AbstractContextManager[object]:
        if ordinal == self.current_ordinal():
            # CuPy gives a thread its context only once, so one that was pushed and popped would leave it with none.
            self.module.cuda.runtime.setDevice(ordinal)
            return nullcontext()
        # CuPy's own way ends by selecting the thread's earlier GPU, by default 0, which makes a context there.
        with suppress(FailedPreconditionError):  # the driver's bindings are missing
            return gpus()[ordinal].current()
        device: AbstractContextManager[object] = self.module.cuda.Device(ordinal)
        return device

    def ordinal(self, x: Any) -> int:
        return int(x.data.device_id)

    def placement(self, x: Any) -> Hashable:
        return x.data.ptr, x.strides

    def synchronize(self) -> None:
        self.module.cuda.runtime.deviceSynchronize()

    def borrow(self, address: int, nbytes: int, ordinal: int, owner: object) -> Any:
        cuda = self.module.cuda
        memory = cuda.UnownedMemory(address, nbytes, owner, ordinal)
        return self.module.ndarray((nbytes,), UINT8, cuda.MemoryPointer(memory, 0))

    def upload(self, data: Array) -> Any:
        copy = self.module.empty(len(data), UINT8)
        copy.set(data)
        return copy

    def typed(self, data: Any, dtype: DType, shape: Shape) -> Any:
        if is_text(dtype):
            raise _cannot_hold("CuPy", dtype)
        return self.module.ndarray(shape, dtype, data.data)

    def download(self, x: Any) -> Array:
        array: Array = self._as_words(x).get(order="C").view(x.dtype).reshape(x.shape)
        return array

    def copy(self, dst: Any, src: Any) -> None:
        self.module.copyto(self._as_words(dst), self._as_words(src))

    @staticmethod
    def _as_words(x: Any) -> Any:
        """CuPy holds float8 and the packed floats, but has no kernels for them."""
        if is_packed(x.dtype):
            return x[..., None].view(UINT8)
        return x.view(f"u{x.itemsize}") if x.itemsize <= 2 else x


class _Bytes:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        # torch refuses memory that says it is read-only. The mapping's protection holds all the same.
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


class Torch(Framework):
    def device_count(self) -> int:
        return int(self.module.cuda.device_count())

    def current_ordinal(self) -> int:
        return int(self.module.cuda.current_device())

    def on(self, ordinal: int) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = self.module.cuda.device(ordinal)
        return device

    def ordinal(self, x: Any) -> int:
        return int(x.get_device())

    def placement(self, x: Any) -> Hashable:
        return x.data_ptr(), tuple(step * x.element_size() for step in x.stride()), x.is_conj(), x.is_neg()

    def synchronize(self) -> None:
        self.module.cuda.synchronize()

    def borrow(self, address: int, nbytes: int, ordinal: int, owner: object) -> Any:
        if not nbytes:
            return self.module.empty(0, dtype=self.module.uint8, device=f"cuda:{ordinal}")
        return self.module.as_tensor(_Bytes(address, nbytes, owner), device=f"cuda:{ordinal}")

    def upload(self, data: Array) -> Any:
        host = self.module.from_numpy(np.require(data, requirements="W"))
        return host.cuda()

    def typed(self, data: Any, dtype: DType, shape: Shape) -> Any:
        if (kind := getattr(self.module, dtype_name(dtype), None)) is None:
            raise _cannot_hold("torch", dtype)
        return data.view(kind).reshape(shape) if len(data) else data.new_empty(shape, dtype=kind)

    def download(self, x: Any) -> Array:
        dtype = as_dtype(x.dtype)
        host = x.detach().resolve_conj().resolve_neg().contiguous().cpu()
        same_size = host if dtype.itemsize > 2 else host.view(getattr(self.module, f"int{8 * dtype.itemsize}"))
        array: Array = same_size.numpy()
        return array.view(dtype)

    def copy(self, dst: Any, src: Any) -> None:
        dst.copy_(src.detach())


_KINDS: dict[str, tuple[type[Framework], str]] = {
    "cupy": (CuPy, "install tensorhold with the cuda12 or cuda13 extra"),
    "torch": (Torch, "install a CUDA build of torch"),
}


def framework(kind: str) -> Framework:
    if kind not in _KINDS:
        raise InvalidArgumentError(f"a GPU array's kind is 'cupy' or 'torch', not {quote(kind)}")
    adapter, remedy = _KINDS[kind]
    try:
        module = importlib.import_module(kind)
    except ImportError as error:
        raise FailedPreconditionError(f"{kind} cannot be imported ({error}): {remedy}") from error
    if not module.cuda.is_available():
        raise FailedPreconditionError(
            f"{kind} finds no CUDA GPU in this process. Ask for kind='numpy', or on a machine with a GPU "
            f"and its driver, {remedy}"
        )
    return adapter(module)


def adopt(x: Any) -> tuple[Framework, Any]:
    """A GPU array as its own framework's, or else as a CuPy or torch array over the same memory."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(x, torch.Tensor):
        if x.layout != torch.strided:
            raise InvalidArgumentError(f"a tensor of layout {x.layout} is not dense: call to_dense() first")
        return Torch(torch), x
    if cupy and isinstance(x, cupy.ndarray):
        return CuPy(cupy), x
    if not hasattr(x, "__dlpack__"):
        host = framework("cupy")
        return host, host.module.asarray(x)
    host = framework("torch" if torch and torch.cuda.is_available() else "cupy")
    return host, host.module.from_dlpack(x)


def is_capturing(ordinal: int) -> bool:
    """Whether this thread is recording a CUDA graph, which a wait for that whole GPU would ruin."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    with translating_errors():
        if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return True
        # The default stream cannot capture, and asking it would make a context on the current GPU.
        return bool(cupy and (stream := cupy.cuda.get_current_stream(ordinal)).ptr and stream.is_capturing())


@contextmanager
def translating_errors(*kept: type[Exception]) -> Iterator[None]:
    """Raise tensorhold's errors in place of CuPy's and torch's, which have no base of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (TensorholdError, *kept)):
            raise
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's is no MemoryError
            raise OutOfMemoryError(f"this process has no room for the GPU array: {error}") from error
        if isinstance(error, TypeError | ValueError | BufferError):
            raise InvalidArgumentError(f"the GPU array cannot be used: {error}") from error
        raise FailedPreconditionError(f"this process's work on the GPU failed: {error}") from error


def _cannot_hold(name: str, dtype: DType) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} has no dtype {dtype_name(dtype)}: ask for kind='numpy'")
