"""DLPack: a view, exported on a device that the consumer can use."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from tensorhold._arrays import gpu as _gpu
from tensorhold._arrays.gpu_frameworks import framework, translating_errors
from tensorhold._arrays.kinds import on_gpu
from tensorhold._calls.handle import Handle
from tensorhold._common.errors import TensorholdError
from tensorhold._common.tensor.dtypes import is_extended, is_packed
from tensorhold._drivers.blocking import run

_HOST = (1, 0)


class _OnGpu(NamedTuple):
    kind: str
    ordinal: int


def device(tensor: Handle, caller: FrameType) -> tuple[int, int]:
    place = _place(tensor, caller)
    return _HOST if place is None else (_gpu.DLPACK_CUDA, place.ordinal)


def export(
    tensor: Handle, view: Callable[..., Any], caller: FrameType, copy: bool | None, options: dict[str, Any]
) -> Any:
    """A DLPack capsule. `options` are the consumer's keywords. Which ones it passes hints at which library it is."""
    wanted, version = options.get("dl_device"), options.get("max_version")
    if wanted is None:
        # NumPy never asks for the device. It is known by leaving out the stream, which a consumer on a GPU names.
        place = None if "dl_device" in options and "stream" not in options else _place(tensor, caller)
    elif wanted[0] == _gpu.DLPACK_CUDA:
        place = _OnGpu("torch" if _has_cuda_torch() else "cupy", wanted[1])
    elif tuple(wanted) == _HOST:
        place = None
    else:
        raise BufferError(f"a tensor is exported to the host or to a CUDA GPU, not to DLPack device {wanted}")
    versioned = {"max_version": version} if version else {}
    if place is not None:
        array = view(place.kind, device=f"cuda:{place.ordinal}", copy=copy)
        # A view is ready on every stream, so the consumer's need not wait. torch exports only from its current GPU.
        with translating_errors(BufferError), framework(place.kind).on(place.ordinal):
            return array.__dlpack__(stream=-1, **versioned)
    # Only torch's own array can say bfloat16 or float8, or be writable for a consumer that insists.
    if "torch" in sys.modules and (is_extended(tensor.dtype) or is_packed(tensor.dtype) or not version):
        return view("torch", device="cpu", copy=copy).__dlpack__(**versioned)
    return view("numpy", copy=copy if version or copy is False else True).__dlpack__(**versioned)


def _place(tensor: Handle, caller: FrameType) -> _OnGpu | None:
    """Where the tensor is offered. None is the host.

    The protocol does not say who asks, and one answer will not do: CuPy refuses host memory, and a CPU-only torch
    refuses a GPU's. Both may be in one process, so torch is known by the module that calls.
    """
    if not on_gpu(tensor.device):
        return None
    by_torch = caller.f_globals.get("__name__", "").startswith("torch.")
    connection = tensor._connection
    if run(connection.transport()).lends:
        kind = "torch" if by_torch or _has_cuda_torch() else "cupy"
        uuid = next((each.gpu_uuid for each in connection.server.devices if each.name == tensor.device), b"")
        if gpu := _gpu.mappable(uuid, kind):
            return _OnGpu(kind, gpu.ordinal)
    if "cupy" in sys.modules and not by_torch:  # it can have a mirror or a copy, if it has any GPU to work on
        with suppress(TensorholdError), translating_errors():
            cupy = framework("cupy")
            with cupy.on(ordinal := cupy.current_ordinal()):
                return _OnGpu("cupy", ordinal)
    return None


def _has_cuda_torch() -> bool:
    return bool((torch := sys.modules.get("torch")) and torch.cuda.is_available())
