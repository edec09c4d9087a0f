"""CPU reorder, with the call to the server."""

from benchmarks.bench import Bench
from benchmarks.compute.reorder import CASES, QUICK_CASES
from benchmarks.rows import Row


def rows(bench: Bench) -> list[Row]:
    return [case.row(bench) for case in (QUICK_CASES if bench.quick else CASES)]
