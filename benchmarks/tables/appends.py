"""Appending a row of 512 bytes, which should cost the same however long the table is."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, MIB, numbers, same, size
from benchmarks.peers.ours import Ours
from benchmarks.rows import ABOUT, OURS, Figures, Row, Target
from benchmarks.timing import Side, WrongResult, sample

_COLUMNS, _SMALL_BYTES = 128, 4 * MIB
_SMALL, _FIRST = f"{size(_SMALL_BYTES)} table", "the first tenth"


def rows(bench: Bench) -> Iterator[Row]:
    nbytes, count = (256 * MIB, 50_000) if bench.quick else (4 * GIB, 1_000_000)
    for how, durable, viewed in ("", False, False), (", with a view held", False, True), (", durable", True, False):
        measure = partial(_beside_a_small_table, bench, nbytes, durable, viewed)
        yield Row(f"append_ to {size(nbytes)}{how}", measure, [Target((_SMALL,), ABOUT)])
    yield Row(f"the last tenth of {count:,} appends", partial(_many, bench, count), [Target((_FIRST,), ABOUT)])


def _beside_a_small_table(bench: Bench, nbytes: int, durable: bool, viewed: bool) -> Figures:
    store = bench.store()
    if durable:
        store = bench.for_row(th.embedded(device="cpu", data_dir=bench.folder()))
        bench.after_row(Ours(store).clear)
    row = numbers((_COLUMNS,))

    def side(name: str, nbytes: int) -> Side:
        table, views = store.create(name, (nbytes // row.nbytes, _COLUMNS)), list[Any]()

        def prepare() -> None:
            row[0] += 1
            views[:] = [table.view()] if viewed else []

        return Side(lambda: table.append_(row), lambda _: same(table[-1], row), prepare)

    return bench.race({OURS: side("large", nbytes), _SMALL: side("small", _SMALL_BYTES)})


def _many(bench: Bench, count: int) -> Figures:
    """Seconds for each append, with the moves that the growing table needs."""
    table, row, tenth = bench.store().create("table", (0, _COLUMNS)), numbers((_COLUMNS,)), count // 10

    def append_a_tenth() -> None:
        for _ in range(tenth):
            row[0] = len(table)
            table.append_(row)

    seconds = [sample(Side(append_a_tenth, lambda _: same(table[-1], row))) / tenth for _ in range(10)]
    if not same(table[:, 0], np.arange(count, dtype=row.dtype)):
        raise WrongResult("rows are missing or out of order")
    return {OURS: seconds[-1], _FIRST: seconds[0]}
