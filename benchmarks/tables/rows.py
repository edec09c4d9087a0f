"""A hundred rows of a large table, against a small one."""

from benchmarks.bench import Bench
from benchmarks.data import GIB
from benchmarks.rows import Row
from benchmarks.selections import Selection


def rows(bench: Bench) -> list[Row]:
    nbytes = GIB if bench.quick else 4 * GIB
    return [
        Selection(verb, 100, nbytes, door).row(bench) for door in ("local", "grpc") for verb in ("gather", "scatter")
    ]
