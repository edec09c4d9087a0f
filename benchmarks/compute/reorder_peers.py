"""The ways in which NumPy, CuPy, PyTorch and OpenCV reorder into an output that is already there."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute.place import CPU, Cpu, as_torch
from benchmarks.data import Shape

Way = tuple[str, Callable[[], Any], Callable[[], Any]]  # a label, the work, and what selects its setting


class Job(NamedTuple):
    shape: Shape  # as NCHW, or NC
    source: Any
    source_layout: str
    out: Any
    out_layout: str
    scale: Any  # for each channel, or None
    bias: Any


def ways(bench: Bench, place: Cpu, job: Job) -> Iterator[Way]:
    xp = place.xp
    if job.scale is None:  # bits move as integers, which every library is quickest at
        job = job._replace(source=job.source.view(f"i{job.out.itemsize}"), out=job.out.view(f"i{job.out.itemsize}"))
        operands = [job.out, job.source]
    else:
        operands = [job.out, job.source, *(xp.asarray(x.astype(job.out.dtype)) for x in (job.scale, job.bias))]

    def strided(array: Any, offset: int, shape: Shape, strides: Shape) -> Any:
        return xp.lib.stride_tricks.as_strided(array.reshape(-1)[offset:], shape, [s * array.itemsize for s in strides])

    def each(step: Callable[..., Any], pieces: list[list[Any]]) -> None:
        for piece in pieces:
            step(*piece)

    def copy_first(copy: Callable[..., Any], out: Any, source: Any, scale: Any = None, bias: Any = None) -> None:
        copy(out, source)
        if scale is not None:
            out *= scale
            out += bias

    views = [[strided(array, *view) for array, view in zip(operands, piece, strict=False)] for piece in _pieces(job)]
    yield place.library, partial(each, partial(copy_first, xp.copyto), views), lambda: None
    if job.scale is not None:
        multiply = partial(each, lambda out, x, scale, bias: xp.add(xp.multiply(x, scale, out), bias, out), views)
        yield f"{place.library}, multiply", multiply, lambda: None

    if torch := place.torch(bench):
        flat = [as_torch(torch, array).reshape(-1) for array in operands]
        tensors = [
            [x.as_strided(shape, strides, offset) for x, (offset, shape, strides) in zip(flat, piece, strict=False)]
            for piece in _pieces(job)
        ]
        for threads, select in place.threads(torch.set_num_threads):
            yield f"PyTorch, {threads}", partial(each, partial(copy_first, torch.Tensor.copy_), tensors), select
            if job.scale is not None:
                fused = partial(each, lambda out, x, scale, bias: torch.addcmul(bias, x, scale, out=out), tensors)
                yield f"PyTorch, addcmul, {threads}", fused, select

    if place is CPU and (cv2 := bench.optional("cv2")):
        for name, run in _opencv(cv2, job):
            for threads, select in place.threads(cv2.setNumThreads):
                yield f"OpenCV, {name}, {threads}", run, select


def _block(layout: str) -> int:
    return int(layout[4:-1] or 0)


def _pieces(job: Job) -> Iterator[list[tuple[int, Shape, Shape]]]:
    """Strided views that cover the job, as (offset, shape, strides) of the output, source, scale and bias.

    The channels are split into whole large blocks, then whole small ones, then the rest.
    """
    blocks = [block for layout in (job.source_layout, job.out_layout) if (block := _block(layout))] or [1]
    small, large, channels = min(blocks), max(blocks), job.shape[1]
    others = [(letter, extent) for letter, extent in zip("NCHW", job.shape, strict=False) if letter != "C"]

    def view(array: Any, layout: str, first: int) -> tuple[int, list[int]]:
        stride = {letter: step // array.itemsize for letter, step in zip(layout[:4], array.strides, strict=False)}
        block = _block(layout) or 1
        offset, *steps = (c // block * stride["C"] + c % block for c in (first, large, small, 1))
        return offset, steps + [stride[letter] for letter, _ in others]

    first = 0
    for counts in (
        (channels // large, large // small, small),
        (1, channels % large // small, small),
        (1, 1, channels % small),
    ):
        if math.prod(counts):
            shape = [*counts, *(extent for _, extent in others)]
            by_channel = first, [large, small, 1] + [0] * len(others)
            views = [view(job.out, job.out_layout, first), view(job.source, job.source_layout, first), by_channel]
            axes = sorted((i for i, extent in enumerate(shape) if extent > 1), key=lambda i: -views[0][1][i])
            yield [
                (offset, tuple(shape[i] for i in axes), tuple(strides[i] for i in axes))
                for offset, strides in (*views, by_channel)
            ]
            first += math.prod(counts)


def _opencv(cv2: Any, job: Job) -> Iterator[tuple[str, Callable[[], Any]]]:
    """It does those reorders that transpose each of a batch of matrices."""
    channels, pixels, layouts = job.shape[1], math.prod(job.shape[2:]), (job.source_layout, job.out_layout)
    packed = job.out_layout if job.source_layout == "NCHW" else job.source_layout
    group = _block(packed) or channels
    if len(job.shape) == 2:
        rows, columns = job.source.shape
    elif "NCHW" in layouts and packed.startswith("N") and channels % group == 0:
        rows, columns = (group, pixels) if job.source_layout == "NCHW" else (pixels, group)
    else:
        return
    pairs = list(zip(job.source.reshape(-1, rows, columns), job.out.reshape(-1, columns, rows), strict=True))

    def each(step: Callable[[Any, Any], Any]) -> Callable[[], None]:
        def run() -> None:
            for pair in pairs:
                step(*pair)

        return run

    if job.scale is None:
        kind = np.float64 if job.out.itemsize == 8 else job.out.dtype
        pairs = [(source.view(kind), out.view(kind)) for source, out in pairs]
        yield "transpose", each(cv2.transpose)
        if columns <= 16:
            yield "split", each(lambda source, out: cv2.split(source[None], list(out[:, None])))
        if rows <= 16:
            yield "merge", each(lambda source, out: cv2.merge(list(source[:, None]), out[None]))
    elif layouts == ("NHWC", "NCHW") and channels <= 16:
        planes, depth = list(np.empty((channels, 1, pixels), job.source.dtype)), 8 * job.out.itemsize

        def normalise(source: Any, out: Any) -> None:
            cv2.split(source[None], planes)
            for plane, target, scale, bias in zip(planes, out, job.scale.tolist(), job.bias.tolist(), strict=True):
                cv2.addWeighted(plane, scale, plane, 0, bias, target[None], getattr(cv2, f"CV_{depth}F"))

        yield "split", each(normalise)
