"""In-place operations on float32, with the call to the server."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute.place import CPU
from benchmarks.data import MIB, Array, numbers, same
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side

# Ours, PyTorch's and NumPy's, each of a tensor, another, and a number that changes with every call.
_OPERATIONS: dict[str, tuple[Callable[[Any, Any, float], Any], ...]] = {
    "fill_": (fill := lambda x, y, k: x.fill_(k), fill, lambda x, y, k: x.fill(k)),
    "scale_": (lambda x, y, k: x.scale_(k), lambda x, y, k: x.mul_(k), lambda x, y, k: np.multiply(x, k, x)),
    "add_ a number": (add := lambda x, y, k: x.add_(k), add, lambda x, y, k: np.add(x, k, x)),
    "add_ a tensor": (axpy := lambda x, y, k: x.add_(y, alpha=k), axpy, lambda x, y, k: np.add(x, k * y, x)),
    "update_": (
        lambda x, y, k: x.update_(k),
        lambda x, y, k: x.sub_(y, alpha=k),
        lambda x, y, k: np.subtract(x, k * y, x),
    ),
}


def rows(bench: Bench) -> Iterator[Row]:
    for mib in [64] if bench.quick else [64, 256]:
        for name in _OPERATIONS:
            yield Row(f"{name} {mib} MiB", partial(_measure, bench, name, mib * MIB), [Target(("PyTorch",), 0.9)])


def _measure(bench: Bench, name: str, nbytes: int) -> Figures:
    ours, theirs, model = _OPERATIONS[name]
    start, other = numbers((nbytes // 4,)), numbers((nbytes // 4,))

    def side(run: Callable[[float], Any], read: Callable[[], Array], select: Callable[[], Any] = lambda: None) -> Side:
        expected, k = start.copy(), 0.5  # powers of two, whose products round alike however they are fused

        def prepare() -> None:
            nonlocal k
            k = 1 / k
            model(expected, other, k)
            select()

        return Side(lambda: run(k), lambda _: same(read(), expected), prepare)

    store = bench.store()
    x, y = store.put("x", start), store.put("y", other)
    if name == "update_":
        x.diff.copy_from_host(other)
    sides = {OURS: side(partial(ours, x, y), x.view)}
    if torch := CPU.torch(bench):
        for threads, select in CPU.threads(torch.set_num_threads):
            own = start.copy()
            run = partial(theirs, torch.from_numpy(own), torch.from_numpy(other))
            sides[f"PyTorch, {threads}"] = side(run, own.view, select)
    return bench.race(sides)
