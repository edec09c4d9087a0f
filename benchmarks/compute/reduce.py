"""A reduction, as a row."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute import reduce_peers
from benchmarks.compute.place import CPU, Cpu
from benchmarks.data import Array, Shape, close, factors, numbers, raw
from benchmarks.rows import OURS, Figures, Row
from benchmarks.timing import Side
from tests import oracle


class Reduce(NamedTuple):
    op: str
    over: str  # words for the axes
    shape: Shape
    dtype: str
    axes: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def row(self, bench: Bench, place: Cpu = CPU) -> Row:
        shape = "x".join(map(str, (self.shape[0] * place.repeats(self.nbytes), *self.shape[1:])))
        name = f"{self.op} {self.over} {self.dtype} {shape}"
        return Row(name, partial(self._measure, bench, place), place.targets("reduce", self.nbytes))

    def _measure(self, bench: Bench, place: Cpu) -> Figures:
        repeats = place.repeats(self.nbytes)
        values = (factors if self.op == "prod" else numbers)(self.shape, self.dtype)
        source, expected = place.repeated(values, repeats), self._expected(values, repeats)

        def within(tolerance: float, actual: Any) -> bool:
            if expected.dtype.kind == "f":
                return close(actual, expected, 0 if self.op in ("min", "max") else tolerance)
            return np.array_equal(np.ravel(actual).astype(expected.dtype), expected.ravel())

        tensor = bench.store(device=place.device).put("x", source)
        sides = {OURS: Side(partial(tensor.reduce, self.op, self.axes), partial(within, 1e-5))}
        for label, run, select in reduce_peers.ways(bench, place, source, self.op, self.axes):
            sides[label] = Side(run, partial(within, 1e-2), select)  # they may round to the input's dtype
        floor = "one read, 1 thread" if place is CPU else place.floor
        sides[floor] = _reading(source) if place is CPU else place.copying(source.nbytes)
        return bench.race(sides, pooled=place.pooled)

    def _expected(self, values: Array, repeats: int) -> Array:
        once: Array = oracle.reduce(values, self.op, self.axes)
        if 0 not in self.axes:
            return np.concatenate([once] * repeats)
        return once**repeats if self.op == "prod" else once * repeats if "sum" in self.op else once


def _reading(array: Array) -> Side:
    words = raw(array)[: array.nbytes // 8 * 8].view(np.int64)
    most = words[words.argmax()]
    return Side(words.max, lambda found: found == most)


_DTYPES = ["float32", "float16", "bfloat16", "uint8"]
_FORMS = [
    ("whole", (4200, 4000), (0, 1)),
    ("per channel", (84, 64, 56, 56), (0, 2, 3)),
    ("inner", (16800, 1000), (1,)),
    ("outer", (4200, 4000), (0,)),
]


def _case(op: str, form: int, dtype: str) -> Reduce:
    over, (first, *rest), axes = _FORMS[form]
    return Reduce(op, over, (first * 4 // np.dtype(dtype).itemsize, *rest), dtype, axes)


# A Latin square: each op meets every form and every dtype, in a quarter of the time that all triples would take.
CASES = [_case(op, form, _DTYPES[(i + form) % 4]) for i, op in enumerate(oracle.OPS) for form in range(4)]
CASES += [Reduce(op, "per channel NHWC", (448, 224, 224, 3), "uint8", (0, 1, 2)) for op in ("mean", "std")]
QUICK_CASES = [CASES[4 * i + (i + i // 4) % 4] for i in range(len(oracle.OPS))] + CASES[-2:-1]
