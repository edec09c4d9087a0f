"""The ways in which NumPy, CuPy, PyTorch and OpenCV reduce. Each gives its result on the host."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute.place import CPU, Cpu, as_torch
from benchmarks.compute.reorder_peers import Way
from benchmarks.data import Shape

Forms = Iterator[tuple[str, Callable[[], Any]]]


def ways(bench: Bench, place: Cpu, x: Any, op: str, axes: Shape) -> Iterator[Way]:
    for name, run in _numpy(place.xp, x, op, axes):
        yield f"{place.library}, {name}", lambda run=run: place.to_host(run()), lambda: None
    if torch := place.torch(bench):

        def on_host(run: Callable[[], Any]) -> Any:
            result = run()
            return (result.float() if result.dtype == torch.bfloat16 else result).cpu().numpy()

        for name, run in _torch(torch, as_torch(torch, x), op, axes):
            for threads, select in place.threads(torch.set_num_threads):
                yield f"PyTorch, {name}, {threads}", partial(on_host, run), select
    if place is CPU and x.dtype.char in "BbHhifd" and (cv2 := bench.optional("cv2")):
        for name, run in _opencv(cv2, x, op, axes):
            for threads, select in place.threads(cv2.setNumThreads):
                yield f"OpenCV, {name}, {threads}", run, select


def _along_one(move: Callable[..., Any], x: Any, axes: Shape) -> tuple[Any, int]:
    """For an op that takes a single axis. It copies only if the axes are apart."""
    first, count = axes[0], len(axes)
    if axes != tuple(range(first, first + count)):
        first = x.ndim - count
        x = move(x, axes, tuple(range(first, x.ndim)))
    return x.reshape(*x.shape[:first], -1, *x.shape[first + count :]), first


def _numpy(xp: Any, x: Any, op: str, axes: Shape) -> Forms:
    narrow = x.dtype.kind not in "biu" and x.itemsize < 4
    total = np.float32 if narrow else np.float64 if x.dtype.kind in "biu" else x.dtype

    def reduce(x: Any) -> Any:
        if op.startswith("arg"):
            return getattr(xp, op)(*_along_one(xp.moveaxis, x, axes))
        if op == "asum" and x.dtype.kind == "i":
            return abs(x).view(f"u{x.itemsize}").sum(axes, total)  # the least integer's magnitude fits only there
        if op == "asum":
            return (x if x.dtype.kind in "bu" else abs(x)).sum(axes, total)
        if op == "sumsq" and xp is np:
            every = list(range(x.ndim))
            return np.einsum(x, every, x, every, [i for i in every if i not in axes], dtype=total, casting="unsafe")
        if op == "sumsq":
            return xp.square(x, dtype=np.float32).sum(axes)
        return getattr(x, op)(axes)

    # Sums in a narrow float overflow or stall, and its arithmetic is slower on a CPU than a cast is.
    if narrow:
        yield "as float32", lambda: reduce(x.astype(np.float32))
    if not narrow or (xp is not np and op in ("min", "max", "argmin", "argmax")):
        yield op, partial(reduce, x)
    if narrow and xp is not np and op in ("sum", "mean", "prod", "var", "std"):
        yield op, partial(getattr(x, op), axes, total)
    if op == "sumsq" and xp is np and x.dtype.char in "fd" and axes == tuple(range(axes[0], x.ndim)):
        rows = x.reshape(*x.shape[: axes[0]], -1)
        yield "vecdot", partial(np.vecdot, rows, rows)


def _torch(torch: Any, x: Any, op: str, axes: Shape) -> Forms:
    def reduce(x: Any) -> Any:
        if op in ("argmin", "argmax", "prod"):
            return getattr(torch, op)(*_along_one(torch.movedim, x, axes))
        if op in ("var", "std"):
            return getattr(torch, op)(x, axes, correction=0)
        if op in ("asum", "sumsq"):
            return torch.linalg.vector_norm(x, 1, axes) if op == "asum" else torch.linalg.vector_norm(x, 2, axes) ** 2
        return getattr(torch, {"min": "amin", "max": "amax"}.get(op, op))(x, axes)

    is_float, compares = x.is_floating_point(), op.endswith(("min", "max"))
    if is_float or compares or op in ("sum", "prod"):
        yield op, partial(reduce, x)
    elif op == "mean" or (op == "asum" and not x.dtype.is_signed):
        yield "sum", lambda: x.sum(axes).double() / (math.prod(x.shape[i] for i in axes) if op == "mean" else 1)
    if x.itemsize < 4 if is_float else not compares and op not in ("sum", "prod"):
        yield "as float32", lambda: reduce(x.float())
        if op in ("sum", "mean"):
            yield "into float32", partial(getattr(x, op), axes, dtype=torch.float32)
    if is_float and op in ("asum", "sumsq"):
        scratch, step = torch.empty_like(x), torch.abs if op == "asum" else torch.square
        yield "two passes", lambda: step(x, out=scratch).sum(axes, dtype=torch.promote_types(x.dtype, torch.float32))
    if op.startswith("arg") and len(axes) < x.ndim:
        yield op[3:], lambda: getattr(torch, op[3:])(*_along_one(torch.movedim, x, axes)).indices


def _opencv(cv2: Any, x: Any, op: str, axes: Shape) -> Forms:
    """It takes a whole image of up to four channels, or a matrix's rows or columns."""
    kept = math.prod(extent for i, extent in enumerate(x.shape) if i not in axes)
    outer, inner = axes == tuple(range(len(axes))), axes == tuple(range(axes[0], x.ndim))
    if outer and kept <= 4:
        image = x.reshape(len(x), -1, kept)
        whole = {
            "sum": lambda: cv2.sumElems(image)[:kept],
            "mean": lambda: cv2.mean(image)[:kept],
            "std": lambda: cv2.meanStdDev(image)[1],
            "var": lambda: cv2.meanStdDev(image)[1] ** 2,
        }
        if kept == 1:
            whole |= {
                "asum": lambda: cv2.norm(image, cv2.NORM_L1),
                "sumsq": lambda: cv2.norm(image, cv2.NORM_L2SQR),
                "min": lambda: cv2.minMaxLoc(image)[0],
                "max": lambda: cv2.minMaxLoc(image)[1],
            }
        if op in whole:
            yield op, whole[op]
    elif outer or inner:
        matrix, axis = (x.reshape(-1, kept), 0) if outer else (x.reshape(kept, -1), 1)
        if op.startswith("arg"):
            yield op, partial(cv2.reduceArgMax if op == "argmax" else cv2.reduceArgMin, matrix, axis)
        elif name := {"sum": "SUM", "mean": "AVG", "sumsq": "SUM2", "min": "MIN", "max": "MAX"}.get(op):
            depths = [None] if op in ("min", "max") else ["32S" if x.itemsize == 1 and op == "sum" else "32F", "64F"]
            for depth in depths:
                dtype = getattr(cv2, f"CV_{depth}") if depth else -1
                reduce = partial(cv2.reduce, matrix, axis, getattr(cv2, f"REDUCE_{name}"), dtype=dtype)
                yield f"reduce {depth or op}", reduce
