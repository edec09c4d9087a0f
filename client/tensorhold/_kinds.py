"""Host arrays on their way out, as the kind of array that the caller asked for."""

from typing import Any, Literal, TypeAlias

from tensorhold import _gpu
from tensorhold._shared.dtypes import Array, dtype_name, is_extended, is_packed, is_text
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError

Kind: TypeAlias = Literal["numpy", "torch", "cupy"]

_DEVICES = {"numpy": ("cpu",), "torch": ("cpu", "cuda"), "cupy": ("cuda",)}


def check_kind(kind: str, device: str | None = None) -> str:
    name = str(kind).lower()
    if name not in _DEVICES:
        raise InvalidArgumentError(f"kind is 'numpy', 'torch' or 'cupy', not {kind!r}")
    if device is not None and device.partition(":")[0] not in _DEVICES[name]:
        raise InvalidArgumentError(f"a {name} array cannot lie on {device}")
    return name


def on_gpu(device: str) -> bool:
    return device.startswith("cuda")


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise FailedPreconditionError("a torch view needs PyTorch: pip install torch") from None
    return torch


def as_kind(array: Array, kind: str) -> Any:
    """The same memory."""
    if kind == "numpy":
        return array
    torch, dtype = _torch(), array.dtype
    if not (is_extended(dtype) or is_packed(dtype) or is_text(dtype)):
        return torch.from_numpy(array)
    if (own := getattr(torch, dtype_name(dtype), None)) is None:
        raise InvalidArgumentError(f"{kind} has no type for {dtype_name(dtype)}: view it as numpy")
    return torch.from_numpy(array.view("int16" if array.itemsize == 2 else "uint8")).view(own)


def copied_as_kind(array: Array, kind: str, device: str | None, home: str) -> Any:
    """The caller's own array, on the device asked for, or else on the same sort as the tensor's `home`."""
    if device is not None and on_gpu(device):
        return _gpu.from_host(array, kind, int(device.partition(":")[2]))
    if device is None and (kind == "cupy" or (kind == "torch" and on_gpu(home) and _torch().cuda.is_available())):
        return _gpu.from_host(array, kind)
    return as_kind(array, kind)
