"""A reorder, as a row."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute import reorder_peers
from benchmarks.compute.place import CPU, Cpu
from benchmarks.data import Shape, close, noise, numbers, raw, same
from benchmarks.rows import OURS, Figures, Row, Target, peer_of
from benchmarks.timing import Side, sample
from tests import oracle


class Reorder(NamedTuple):
    shape: Shape  # as NCHW, or NC
    dtype: str
    source: str
    target: str
    normalised_to: str | None = None  # a dtype, with a scale and a bias for each channel

    @property
    def letters(self) -> str:
        return "NCHW"[: len(self.shape)]

    @property
    def nbytes(self) -> int:
        """Of the larger side, without padding."""
        return math.prod(self.shape) * max(np.dtype(kind).itemsize for kind in (self.dtype, self.normalised_to or "B"))

    def row(self, bench: Bench, place: Cpu = CPU) -> Row:
        cast = f" normalised {self.normalised_to}" if self.normalised_to else ""
        shape = "x".join(map(str, (self.shape[0] * place.repeats(self.nbytes), *self.shape[1:])))
        name = f"{self.dtype} {self.source} to{cast} {self.target} {shape}"
        return Row(name, partial(self._measure, bench, place), place.targets("reorder", self.nbytes))

    def first_calls_row(self, bench: Bench) -> Row:
        """On a server that has compiled nothing yet."""
        target = Target(("NumPy", "PyTorch"), 0.7, 1.2, "reorder")
        return Row(self.row(bench).name, partial(self._measure, bench, CPU, fresh=True), [target])

    def _measure(self, bench: Bench, place: Cpu, *, fresh: bool = False) -> Figures:
        xp, repeats, channels = place.xp, place.repeats(self.nbytes), self.shape[1]
        values = result = (numbers if self.normalised_to else noise)(self.shape, self.dtype)
        options: dict[str, Any] = {}
        if self.normalised_to:
            scale, bias = (numbers((channels,)) + 2) / 255, numbers((channels,))
            options = {"dtype": self.normalised_to, "scale": scale, "bias": bias}
            result = (values * scale[:, None, None] + bias[:, None, None]).astype(self.normalised_to)
        source, expected = (
            place.repeated(oracle.stored(array, self.letters, layout), repeats, layout.index("N"))
            for array, layout in ((values, self.source), (result, self.target))
        )
        del values, result

        def check(actual: Any) -> bool:
            if not self.normalised_to:
                return same(actual, expected)
            tolerance = 16 * np.finfo(expected.dtype).eps
            return actual.shape == expected.shape and close(actual, expected, tolerance)

        store = bench.fresh_install() if fresh else bench.store(device=place.device)
        shape = (self.shape[0] * repeats, *self.shape[1:])
        logical = [shape[self.letters.index(letter)] for letter in self.source[: len(shape)]]
        tensor = store.put("x", source, layout=self.source, shape=logical)
        reorder = partial(tensor.reorder, self.target, into="y", **options)
        sides = {OURS: Side(reorder, lambda y: check(y.view(place.kind)))}

        out = xp.zeros_like(expected)  # the peers are spared writing its padding
        job = reorder_peers.Job(shape, source, self.source, out, self.target, options.get("scale"), options.get("bias"))

        def peer(run: Callable[[], Any], select: Callable[[], Any]) -> Side:
            def prepare() -> None:
                select()
                raw(out)[: out.itemsize] = ~raw(expected)[: out.itemsize]  # or the last side's result would pass

            return Side(lambda: (run(), place.finish()), lambda _: check(out), prepare)

        sides |= {label: peer(run, select) for label, run, select in reorder_peers.ways(bench, place, job)}
        sides[place.floor] = place.copying(source.nbytes + out.nbytes)
        if not fresh:
            return bench.race(sides, pooled=place.pooled)
        ours = sides.pop(OURS)  # It goes last, since its first call sets a compiler going.
        figures = bench.race({label: side for label, side in sides.items() if peer_of(label) != "OpenCV"})
        return figures | {OURS: statistics.median(sample(ours) for _ in range(5))}


CASES = [
    Reorder((112, 3, 224, 224), "float32", "NCHW", "NHWC"),
    Reorder((112, 3, 224, 224), "float32", "NCHW", "NCHW4c"),
    Reorder((448, 3, 224, 224), "uint8", "NHWC", "NCHW"),
    Reorder((112, 3, 224, 224), "uint8", "NHWC", "NCHW", "float32"),
    Reorder((84, 64, 56, 56), "float32", "NCHW", "NHWC"),
    Reorder((168, 64, 56, 56), "float16", "NCHW", "NCHW8c"),
    Reorder((4200, 4000), "float32", "NC", "CN"),
    Reorder((112, 3, 224, 224), "float32", "NHWC", "NCHW"),
    Reorder((448, 3, 224, 224), "uint8", "NCHW", "NHWC"),
    Reorder((112, 3, 224, 224), "uint8", "NHWC", "NCHW4c", "float32"),
    Reorder((224, 3, 224, 224), "uint8", "NHWC", "NCHW", "float16"),
    Reorder((84, 64, 56, 56), "float32", "NHWC", "NCHW"),
    Reorder((168, 64, 56, 56), "float16", "NCHW", "NHWC"),
    Reorder((336, 64, 56, 56), "uint8", "NHWC", "NCHW"),
    Reorder((84, 64, 56, 56), "float32", "NCHW", "NCHW16c"),
    Reorder((84, 64, 56, 56), "float32", "NCHW8c", "NCHW"),
    Reorder((84, 64, 56, 56), "float32", "NHWC", "NCHW16c"),
    Reorder((336, 64, 56, 56), "uint8", "NCHW", "NCHW4c"),
    Reorder((8192, 4096), "bfloat16", "NC", "CN"),
    Reorder((8400, 8000), "uint8", "NC", "CN"),
]
QUICK_CASES = CASES[:7]
