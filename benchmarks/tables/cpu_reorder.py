"""CPU reorder, with the call to the server."""

from benchmarks.bench import Bench
from benchmarks.compute.crop import CROPS
from benchmarks.compute.reorder import CASES, QUICK_CASES
from benchmarks.rows import Row


def rows(bench: Bench) -> list[Row]:
    cases, crops = (QUICK_CASES, CROPS[:1]) if bench.quick else (CASES, CROPS)
    return [case.row(bench) for case in cases] + [crop.row(bench) for crop in crops]
