"""Random arrays, made and compared quickly at any size."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the names of bfloat16 and float8
import numpy as np

from tensorhold._common.sizes import format_size

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_rng = np.random.default_rng(0)


def noise(shape: Shape, dtype: Any = np.uint8) -> Array:
    """Random bits, for work that only moves them."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = _rng.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)[:nbytes]
    return (raw & 1 if np.dtype(dtype).kind == "b" else raw).view(dtype).reshape(shape)


def numbers(shape: Shape, dtype: Any = np.float32) -> Array:
    """Random values to compute on: any integer, or floats from -1 to 3."""
    if np.dtype(dtype).kind in "biu":
        return noise(shape, dtype)
    values = _rng.random(shape, np.float32)
    values *= 4
    values -= 1
    return values.astype(dtype, copy=False)


def factors(shape: Shape, dtype: Any) -> Array:
    """Random values whose products neither vanish nor overflow, however many there are."""
    if np.dtype(dtype).kind in "biu":
        return noise(shape, dtype) | np.ones((), dtype)
    values = np.array([-1, 1], dtype)[noise(shape, bool).view(np.uint8)]
    values.flat[_rng.integers(values.size, size=2)] = 2, 0.5
    return values


def resnet50() -> dict[str, Array]:
    """Random weights with the names and shapes of ResNet-50's 320 tensors, 98 MiB in all."""
    weights = {"fc.weight": numbers((1000, 2048)), "fc.bias": numbers((1000,))}

    def convolution(name: str, norm: str, outputs: int, inputs: int, side: int) -> None:
        weights[f"{name}.weight"] = numbers((outputs, inputs, side, side))
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = numbers((outputs,))
        weights[f"{norm}.num_batches_tracked"] = numbers((), np.int64)

    convolution("conv1", "bn1", inputs := 64, 3, 7)
    for layer, (blocks, width) in enumerate([(3, 64), (4, 128), (6, 256), (3, 512)], 1):
        convolution(f"layer{layer}.0.downsample.0", f"layer{layer}.0.downsample.1", 4 * width, inputs, 1)
        for block in range(blocks):
            for i, sizes in enumerate([(width, inputs, 1), (width, width, 3), (4 * width, width, 1)], 1):
                convolution(f"layer{layer}.{block}.conv{i}", f"layer{layer}.{block}.bn{i}", *sizes)
            inputs = 4 * width
    return weights


def size(nbytes: int) -> str:
    return format_size(nbytes).replace(".0 ", " ")


def prime(nbytes: int) -> None:
    """Use and free so much memory. A virtual machine is slow to hand over any that it has not used lately."""
    np.ones(nbytes, np.uint8)


def raw(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def stamp(*arrays: Array) -> None:
    """Change the first and last bytes, so that an earlier call's result cannot pass for this one's."""
    for array in arrays:
        raw(array)[:: max(array.nbytes - 1, 1)] ^= 1


def same(actual: Array, expected: Array) -> bool:
    """Whether they have the same spec and bits."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return all((a == b).all() for a, b in _in_parts(raw(actual), raw(expected)))


def all_same(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    return actual.keys() == expected.keys() and all(same(actual[key], expected[key]) for key in expected)


def close(actual: Any, expected: Any, tolerance: float) -> bool:
    """Whether each value is within `tolerance` of the expected one, or of 1 where that is smaller."""
    if np.size(actual) != np.size(expected):
        return False
    pairs = ((a.astype(float), b.astype(float)) for a, b in _in_parts(np.ravel(actual), np.ravel(expected)))
    return all((abs(a - b) <= tolerance * abs(b).clip(1, None)).all() for a, b in pairs)


def _in_parts(left: Array, right: Array) -> Iterator[tuple[Array, Array]]:
    """Parts that fit a CPU's cache, or that keep a GPU busy."""
    step = 1 << 16 if isinstance(right, np.ndarray) else 1 << 27
    return ((left[i : i + step], right[i : i + step]) for i in range(0, len(right), step))


def touch(*arrays: Array) -> int:
    """Read a byte of each page, and sum them."""
    return sum(int(raw(array)[::4096].sum()) for array in arrays)
