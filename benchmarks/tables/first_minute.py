"""A fresh install's first reorders, of cases drawn from the seed."""

from benchmarks.bench import Bench
from benchmarks.data import MIB
from benchmarks.drawing import Draw, drawn_reorder
from benchmarks.rows import Row


def rows(bench: Bench) -> list[Row]:
    draw = Draw(bench.seed)
    cases = [case for _ in range(100) if (case := drawn_reorder(draw, quick=True)).nbytes >= 64 * MIB]
    return [case.first_calls_row(bench) for case in cases[: 2 if bench.quick else 10]]
