"""Host arrays on their way out, as the kind of array that the caller asked for."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Literal, TypeAlias

from tensorhold._arrays import gpu as _gpu
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError
from tensorhold._common.tensor.dtypes import Array, dtype_name, is_native
from tensorhold._drivers.effects import Offload, in_slices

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


@cache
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
    if is_native(dtype):
        return torch.from_numpy(array)
    if (own := getattr(torch, dtype_name(dtype), None)) is None:
        raise InvalidArgumentError(f"{kind} has no type for {dtype_name(dtype)}: view it as numpy")
    return torch.from_numpy(array.view("int16" if array.itemsize == 2 else "uint8")).view(own)


async def copied_as_kind(arrays: Sequence[Array], kind: str, ordinal: int | None, homes: Sequence[str]) -> list[Any]:
    """The caller's own arrays, on GPU `ordinal` if there is one.

    Otherwise a torch array goes to the current GPU if its home is a GPU, and this process can use one.
    """
    if ordinal is not None or kind == "cupy":
        return await _on_a_gpu(arrays, kind, ordinal)
    moved: dict[int, Any] = {}
    if kind == "torch" and (places := [place for place, home in enumerate(homes) if on_gpu(home)]):
        with suppress(FailedPreconditionError):
            moved = dict(zip(places, await _on_a_gpu([arrays[place] for place in places], kind, None), strict=True))
    return await in_slices(moved[at] if at in moved else as_kind(array, kind) for at, array in enumerate(arrays))


async def _on_a_gpu(arrays: Sequence[Array], kind: str, ordinal: int | None) -> list[Any]:
    """Each thread has a current GPU of its own, so the caller's is looked up before the copy is offloaded."""
    return await Offload(partial(_gpu.from_host, arrays, kind, _gpu.checked_ordinal(kind, ordinal)))
