"""A hundred rows of a large table, against a small one."""

from benchmarks.bench import Bench
from benchmarks.data import GIB
from benchmarks.rows import Row
from benchmarks.selections import Selection


def rows(bench: Bench) -> list[Row]:
    nbytes = GIB if bench.quick else 4 * GIB
    return [
        Selection(verb, 100, nbytes, transport).row(bench)
        for transport in ("local", "tcp", "grpc")
        for verb in ("gather", "scatter")
    ]
