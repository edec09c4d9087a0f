"""A reduction of a blocked layout to millions of outputs, as a row. No peer does these, so it meets a memory copy."""

from functools import partial
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.compute.place import CPU
from benchmarks.data import Shape, close, numbers
from benchmarks.rows import OURS, Figures, Row, Target, peer_of
from benchmarks.timing import Side
from tests import oracle


class BlockedReduce(NamedTuple):
    op: str
    over: str  # letters
    shape: Shape  # as NCHW
    dtype: str
    layout: str

    def row(self, bench: Bench) -> Row:
        name = f"{self.op} over {self.over} of {self.layout} {self.dtype} {'x'.join(map(str, self.shape))}"
        return Row(name, partial(self._measure, bench), [Target((peer_of(CPU.floor),), 0.3)])

    def _measure(self, bench: Bench) -> Figures:
        values = numbers(self.shape, self.dtype)
        expected = oracle.reduce(values, self.op, tuple(map("NCHW".index, self.over)))
        tensor = bench.store().put("x", values, layout="NCHW", store_as=self.layout)
        ours = Side(partial(tensor.reduce, self.op, self.over, into="y"), lambda y: close(y.view(), expected, 1e-5))
        return bench.race({OURS: ours, CPU.floor: CPU.copying(tensor.nbytes + expected.nbytes)})


BLOCKED_CASES = [
    BlockedReduce("argmax", "C", (32, 21, 256, 256), "float16", "NCHW8c"),
    BlockedReduce("max", "C", (84, 10, 160, 160), "float32", "NCHW4c"),
    BlockedReduce("mean", "N", (4, 64, 256, 256), "float32", "NCHW4c"),
    BlockedReduce("max", "N", (8, 32, 512, 512), "uint8", "NCHW16c"),
    BlockedReduce("sum", "W", (1024, 64, 64, 4), "float32", "NCHW8c"),
]
