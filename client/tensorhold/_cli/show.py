"""`show`: a look at a tensor of any size, for which only a bounded part of it travels."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from tensorhold._api import words
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._calls.results import Stats, parse_info
from tensorhold._cli import output
from tensorhold._cli.options import Json, Name, Server, option
from tensorhold._common.tensor.dtypes import Array, is_float, is_number
from tensorhold._files.paths import as_path

_SAMPLE = 1 << 16  # values
_BINS = 16
_FIRST = 8  # values
_EIGHTHS = " ▏▎▍▌▋▊▉"


class Histogram(NamedTuple):
    """Bin i counts the sample's values from `edges[i]` to below `edges[i + 1]`. For floats the last includes it."""

    edges: list[float]
    counts: list[int]
    sampled: int


def show(
    server: Server,
    name: Name,
    png: Annotated[str | None, option("--png", "FILE", "Also draw its channels, as a grid of grey images.")] = None,
    diff: Annotated[bool, option("--diff", None, "Show its gradient instead.")] = False,
    as_json: Json = False,
) -> None:
    """Print a tensor's spec, statistics and histogram."""
    with server.connect() as store:
        tensor = store[name].diff if diff else store[name]
        stats = tensor.stats() if is_number(tensor.dtype) and tensor.size else None
        histogram = _histogram(tensor, stats) if stats and stats.nans + stats.infs < tensor.size else None
        first = tensor.read(_leading(tensor.shape)).ravel()[:_FIRST]
        drawn = None
        if png is not None:
            from tensorhold._cli.grid import draw

            drawn = draw(tensor, as_path(png))
    info = parse_info(tensor._cached.info)
    if as_json:
        output.print_json({"tensor": info, "first": first, "stats": stats, "histogram": histogram})
        return
    output.say((info.name + ".diff" * diff, "bold cyan"))
    facts = [*words.tensor_facts(info), *(("metadata", f"{key}={text}") for key, text in sorted(info.metadata.items()))]
    if first.size:
        facts.append(("values", " ".join(map(_brief, first.tolist())) + " ..." * (tensor.size > first.size)))
    if stats:
        facts += [(label, _brief(np.asarray(value).item())) for label, value in stats._asdict().items()]
    output.facts(facts)
    if histogram:
        _print_histogram(histogram, tensor)
    if drawn:
        output.lines([[], [f"Drew {drawn} in {png}"]])


def _brief(value: object) -> str:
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


def _histogram(tensor: Tensor, stats: Stats) -> Histogram:
    sample = tensor.read(_thinned(tensor.shape)).ravel()
    if is_float(sample.dtype):
        values = sample.astype(np.float64)
        return Histogram(*_float_bins(values[np.isfinite(values)], float(stats.min), float(stats.max)), sample.size)
    integers = sample.astype(object)  # beyond 2^53, floats would blur them
    low, high = int(min(int(stats.min), integers.min())), int(max(int(stats.max), integers.max()))
    step = (high - low) // _BINS + 1
    edges = list(range(low, high + step + 1, step))
    counts = np.bincount(((integers - low) // step).astype(np.int64), minlength=len(edges) - 1)
    return Histogram([*edges], counts.tolist(), sample.size)


def _float_bins(values: Array, low: float, high: float) -> tuple[list[float], list[int]]:
    low, high = values.min(initial=low), values.max(initial=high)  # it may have been written since the statistics
    shares = np.linspace(0, 1, _BINS + 1)
    edges = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))  # high - low could overflow
    edges = edges if len(edges) > 1 else np.array([low, high])
    return edges.tolist(), np.bincount(np.digitize(values, edges[1:-1]), minlength=len(edges) - 1).tolist()


def _print_histogram(histogram: Histogram, tensor: Tensor) -> None:
    edges, counts, sampled = histogram
    labels = list(map(_brief, edges[:-1]))
    labels = labels if len(set(labels)) == len(labels) else list(map(repr, edges[:-1]))
    left, right = max(map(len, labels)), len(f"{max(counts):,}")
    room = int(max(min(output.width(), 72) - left - right - 4, 1))
    title = f"{sampled:,} of {tensor.size:,} values" if sampled < tensor.size else "all values"
    output.lines([[], [(f"Histogram of {title}", "dim")]])
    output.lines(
        [(label.rjust(left), "dim"), f"  {count:>{right},} ", (_bar(count / max(*counts, 1) * room), "cyan")]
        for label, count in zip(labels, counts, strict=True)
    )


def _bar(length: float) -> str:
    whole, eighths = divmod(math.ceil(length * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()
