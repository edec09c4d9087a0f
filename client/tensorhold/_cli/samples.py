"""A look at a tensor of any size, for which only a bounded part of it travels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorhold._api.blocking.tensor import Tensor
from tensorhold._calls.results import Stats
from tensorhold._common.tensor.dtypes import Array, is_float, is_number

_SAMPLE = 1 << 16  # values
_FIRST = 8  # values


class Histogram(NamedTuple):
    """Bin i counts the sample's values from `edges[i]` to below `edges[i + 1]`. For floats the last includes it."""

    edges: list[float]
    counts: list[int]
    sampled: int


class Look(NamedTuple):
    first: Array  # its first few values
    stats: Stats | None  # None unless it has real numbers
    histogram: Histogram | None  # None unless some of them are finite


def look_at(tensor: Tensor, bins: int) -> Look:
    stats = tensor.stats() if is_number(tensor.dtype) and tensor.size else None
    histogram = _histogram(tensor, stats, bins) if stats and stats.nans + stats.infs < tensor.size else None
    return Look(tensor.read(_leading(tensor.shape)).ravel()[:_FIRST], stats, histogram)


def brief(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float | complex) else repr(value)


def _leading(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(-(-_FIRST // max(math.prod(shape[axis + 1 :]), 1))) for axis in range(len(shape)))


def _thinned(shape: Sequence[int]) -> tuple[slice, ...]:
    """Even steps along the longest axes, so that a short one, such as the channels, is sampled whole."""
    steps, extents = [1] * len(shape), list(shape)
    while math.prod(extents) > _SAMPLE:
        axis = extents.index(max(extents))
        steps[axis] = steps[axis] * 3 // 2 + 1 | 1  # odd, to fall out of step with powers of two
        extents[axis] = -(-shape[axis] // steps[axis])
    return tuple(slice(None, None, step) for step in steps)


def _histogram(tensor: Tensor, stats: Stats, bins: int) -> Histogram:
    sample = tensor.read(_thinned(tensor.shape)).ravel()
    if is_float(sample.dtype):
        values = sample.astype(np.float64)
        return Histogram(
            *_float_bins(values[np.isfinite(values)], float(stats.min), float(stats.max), bins), sample.size
        )
    integers = sample.astype(object)  # beyond 2^53, floats would blur them
    low, high = int(min(int(stats.min), integers.min())), int(max(int(stats.max), integers.max()))
    step = (high - low) // bins + 1
    edges = list(range(low, high + step + 1, step))
    counts = np.bincount(((integers - low) // step).astype(np.int64), minlength=len(edges) - 1)
    return Histogram([*edges], counts.tolist(), sample.size)


def _float_bins(values: Array, low: float, high: float, bins: int) -> tuple[list[float], list[int]]:
    low, high = values.min(initial=low), values.max(initial=high)  # it may have been written since the statistics
    shares = np.linspace(0, 1, bins + 1)
    edges = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))  # high - low could overflow
    edges = edges if len(edges) > 1 else np.array([low, high])
    return edges.tolist(), np.bincount(np.digitize(values, edges[1:-1]), minlength=len(edges) - 1).tolist()
