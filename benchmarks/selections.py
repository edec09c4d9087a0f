"""Rows that read or write a few rows of a table, against the same in a table of 4 MiB."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.data import MIB, noise, same, size
from benchmarks.peers import Transport
from benchmarks.rows import ABOUT, OURS, Figures, Row, Target
from benchmarks.timing import Side

_SMALL = "4 MiB table"


class Selection(NamedTuple):
    verb: str  # gather, scatter, read or write; the last two take a slice
    rows: int
    nbytes: int
    transport: Transport
    columns: int = 1024
    dtype: str = "float32"
    step: int = 1  # of a slice, along both axes

    def row(self, bench: Bench) -> Row:
        what = f"{self.rows} rows{f' by {self.step}' * (self.step > 1)} × {self.columns} {self.dtype}"
        name = f"{self.verb} {what} of {size(self.nbytes)}, {self.transport}"
        return Row(name, partial(self._measure, bench), [Target((_SMALL,), ABOUT)])

    def _measure(self, bench: Bench) -> Figures:
        return bench.race({OURS: self._side(bench, OURS, self.nbytes), _SMALL: self._side(bench, _SMALL, 4 * MIB)})

    def _side(self, bench: Bench, name: str, nbytes: int) -> Side:
        row_bytes, span = self.columns * np.dtype(self.dtype).itemsize, self.rows * self.step
        length, rng = max(nbytes // row_bytes, span), np.random.default_rng(0)
        block = noise((min(length, 16 * MIB // row_bytes | 1), self.columns), self.dtype)  # the table repeats it
        table = bench.store(self.transport).create(name, (length, self.columns), self.dtype)
        for start in range(0, length, len(block)):
            table[start : start + len(block)] = block[: length - start]
        writes = self.verb in ("scatter", "write")
        index: Any = None
        values: Any = None

        def choose() -> None:
            nonlocal index, values
            if self.verb in ("gather", "scatter"):
                index = rng.choice(length, self.rows, replace=False)
                values = block[index % len(block)]
            else:
                first = int(rng.integers(length - span + 1))
                index = np.s_[first : first + span : self.step, :: self.step]
                values = block[np.arange(first, first + span, self.step) % len(block), :: self.step].copy()
            if writes:
                values = noise(values.shape, self.dtype)

        if writes:
            return Side(lambda: table.assign_(index, values), lambda _: same(table[index], values), choose)
        return Side(lambda: table[index], lambda found: same(found, values), choose)
