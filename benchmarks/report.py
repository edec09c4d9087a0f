"""Outcomes as text for a terminal, as Markdown and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.data import size
from benchmarks.rows import OURS, Outcome, Ratio, geometric_means, peer_of, worst
from benchmarks.tables import title

Tables = Mapping[str, Sequence[Outcome]]
HEADINGS = ("Row", OURS, "Against", "Ratio", "Target", "Met", "Others")
_WIDTHS = (62, 10, 40, 7, 6, 4, 0)
_MET = {True: "yes", False: "NO", None: ""}


def line(cells: Sequence[str]) -> str:
    return "  ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=False)).rstrip()


def cells(outcome: Outcome) -> Iterator[Sequence[str]]:
    """One line for each of a row's targets."""
    row, figures = outcome.row, outcome.figures
    if not figures:
        yield row.name, "FAILED" if outcome.failed else "skipped", outcome.failed or outcome.skipped or ""
        return

    def shown(label: str) -> str:
        return f"{label}: {_figure(figures[label], row.unit)}"

    ratios = list(outcome.ratios().values())
    best = {peer_of(label): label for label in sorted(figures, key=figures.__getitem__, reverse=True)}
    named = {OURS, *(ratio.against for ratio in ratios)}
    others = "; ".join(shown(label) for label in reversed(best.values()) if label not in named)
    ours = _figure(figures[OURS], row.unit)
    for ratio in ratios:
        yield row.name, ours, shown(ratio.against), *_verdict(ratio), others
        others = ""
    if not ratios:
        yield row.name, ours, "no peer", "", "", "", others


def mean_cells(outcomes: Sequence[Outcome]) -> Iterator[Sequence[str]]:
    return (("geometric mean", "", ratio.against, *_verdict(ratio)) for ratio in geometric_means(outcomes))


def worst_cells(outcomes: Sequence[Outcome]) -> Iterator[Sequence[str]]:
    return ((row.name, "", ratio.against, *_verdict(ratio)) for row, ratio in worst(outcomes))


def tally(tables: Tables) -> str:
    outcomes = [outcome for table in tables.values() for outcome in table]
    verdicts = [ratio.met for outcome in outcomes for ratio in outcome.ratios().values()]
    verdicts += [ratio.met for table in tables.values() for ratio in geometric_means(table)]
    skipped, failed = sum(bool(o.skipped) for o in outcomes), sum(bool(o.failed) for o in outcomes)
    met, missed = verdicts.count(True), verdicts.count(False)
    return f"Targets: {met} met, {missed} missed. Rows: {len(outcomes)}, of which {skipped} skipped, {failed} failed."


def markdown(about: Mapping[str, str], tables: Tables) -> str:
    def grid(rows: Sequence[Sequence[str]]) -> list[str]:
        padded = ([*row, *[""] * (len(HEADINGS) - len(row))] for row in (HEADINGS, ["---"] * len(HEADINGS), *rows))
        return ["| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in row) + " |" for row in padded]

    lines = ["# Benchmark", "", *(f"- {key}: {value}" for key, value in about.items()), ""]
    lines.append(f"A ratio is the peer's figure over ours, so more is better. {tally(tables)}")
    for name, outcomes in tables.items():
        lines += ["", f"## {title(name)}", ""]
        lines += grid([*(row for outcome in outcomes for row in cells(outcome)), *mean_cells(outcomes)])
        if notes := dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
            lines += ["", *(f"- {note}" for note in notes)]
        if name == "width":
            lines += ["", "### The ten worst for their targets", "", *grid(list(worst_cells(outcomes)))]
    return "\n".join(lines) + "\n"


def as_json(about: Mapping[str, str], tables: Tables) -> dict[str, Any]:
    def ratio_json(ratio: Ratio) -> dict[str, Any]:
        return {**ratio._asdict(), "met": ratio.met}

    def row_json(outcome: Outcome) -> dict[str, Any]:
        ratios = [ratio_json(ratio) for ratio in outcome.ratios().values()]
        return {**vars(outcome), "row": outcome.row.name, "unit": outcome.row.unit, "ratios": ratios}

    return {
        "about": about,
        "tables": {
            name: {"rows": list(map(row_json, outcomes)), "means": list(map(ratio_json, geometric_means(outcomes)))}
            for name, outcomes in tables.items()
        },
    }


def _verdict(ratio: Ratio) -> tuple[str, str, str]:
    return f"{ratio.value:.2f}×", f"{ratio.target:.2g}×" if ratio.target else "", _MET[ratio.met]


def _figure(value: float, unit: str) -> str:
    if unit == "B":
        return size(round(value))
    if unit == "core":
        return f"{value:.1%}"
    scale, name = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.0009995 else (1e6, "µs")
    return f"{value * scale:.3g} {name}"
