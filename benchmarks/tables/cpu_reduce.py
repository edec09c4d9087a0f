"""CPU reduce, with the call to the server."""

from benchmarks.bench import Bench
from benchmarks.compute.blocked_reduce import BLOCKED_CASES
from benchmarks.compute.reduce import CASES, QUICK_CASES
from benchmarks.rows import Row


def rows(bench: Bench) -> list[Row]:
    cases, blocked = (QUICK_CASES, BLOCKED_CASES[:1]) if bench.quick else (CASES, BLOCKED_CASES)
    return [case.row(bench) for case in cases] + [case.row(bench) for case in blocked]
