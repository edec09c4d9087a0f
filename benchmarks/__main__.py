"""Measure tensorhold beside its peers. It exits with 1 if a row fails; a missed target is only reported."""

import argparse
import importlib.util
import json
import os
import re
import shlex
import sys
import tempfile
import time
import warnings
from pathlib import Path

from benchmarks import machine, report
from benchmarks.bench import Bench
from benchmarks.isolation import rerun_isolated
from benchmarks.rows import Outcome, Row
from benchmarks.tables import NAMES, table, title


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"by default all: {' '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="fewer rows, smaller sizes and fewer rounds")
    parser.add_argument("-k", "--rows", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--seed", type=int, default=0, help="which cases and sizes are drawn")
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the results")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in NAMES]:
        parser.error(f"no table is named {unknown[0]!r}: choose from {' '.join(NAMES)}")
    try:
        options.rows = re.compile(options.rows)
    except re.error as error:
        parser.error(f"--rows is not a regular expression: {error}")
    return options


def _set_environment(runtime: str) -> None:
    """Default settings, no sight of the user's own servers, and bytecode as an installed package has it."""
    for name in [name for name in os.environ if name.startswith(("TENSORHOLD_", "PYTHONDONTWRITEBYTECODE"))]:
        del os.environ[name]
    os.environ["TENSORHOLD_RUNTIME_DIR"] = runtime
    os.environ["PYTHONWARNINGS"] = "ignore:pkg_resources"  # Vineyard's
    warnings.filterwarnings("ignore", "pkg_resources")


def _measure(bench: Bench, name: str, rows: list[Row]) -> list[Outcome]:
    print(f"\n{title(name)}\n{report.line(report.HEADINGS)}")
    outcomes, start = [], time.monotonic()
    try:
        for row in rows:
            outcomes.append(bench.measure(row))
            print(*map(report.line, report.cells(outcomes[-1])), sep="\n", flush=True)
    finally:
        bench.stop_servers()
    for cells in report.mean_cells(outcomes):
        print(report.line(cells))
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        print(f"  note: {note}")
    print(f"  took {time.monotonic() - start:.0f} s")
    if name == "width":
        print("\nThe ten worst for their targets", *map(report.line, report.worst_cells(outcomes)), sep="\n")
    return outcomes


def _write(about: dict[str, str], tables: report.Tables, folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps(report.as_json(about, tables), indent=1) + "\n")
    (folder / "results.md").write_text(report.markdown(about, tables))
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.chart import draw

        panels = {
            title(name): [(each.row.name, ratio) for each in outcomes for ratio in each.ratios().values()]
            for name, outcomes in tables.items()
        }
        draw(panels, about["CPU"], folder / "chart.png")
    else:
        print("No chart: matplotlib is not installed.")


def main() -> int:
    options = _options()
    rerun_isolated()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="th") as runtime, tempfile.TemporaryDirectory(dir=options.out) as scratch:
        _set_environment(runtime)
        bench = Bench(quick=options.quick, seed=options.seed, scratch=Path(scratch).absolute())
        chosen = {
            name: rows
            for name in options.tables or NAMES
            if (rows := [row for row in table(name).rows(bench) if options.rows.search(row.name)])
        }
        if not chosen:
            sys.exit(f"no row matches {options.rows.pattern!r}: --list names them")
        if options.list:
            print(*(f"{name}: {row.name}" for name, rows in chosen.items() for row in rows), sep="\n")
            return 0
        about = {"Command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]), **machine.describe()}
        print(*(f"{key}: {value}" for key, value in about.items()), sep="\n")
        tables = {name: _measure(bench, name, rows) for name, rows in chosen.items()}
    _write(about, tables, options.out)
    print(f"\n{report.tally(tables)} The results are in {options.out}.")
    return any(outcome.failed for outcomes in tables.values() for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
