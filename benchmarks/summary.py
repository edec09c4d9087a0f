"""The manual's table and chart, from the results of a run: `python -m benchmarks.summary RESULTS.json...`"""

import json
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chart import draw
from benchmarks.rows import Ratio, peer_of

CHART = Path(__file__).parents[1] / "docs/performance.png"


class Line(NamedTuple):
    """The rows of a table whose names match. Several give their geometric mean."""

    label: str
    table: str
    rows: str
    mean_target: float | None = None  # if it is not that of each row
    against: str = ""  # if that is not the one peer


_BEST = "the best of NumPy, PyTorch and OpenCV"
_MIDDLING, _LARGE = r"(\d\d+(\.\d)? KiB|\d(\.\d)? MiB)", r"(\d\d+(\.\d)? MiB|[\d.]+ GiB)"
SECTIONS = {
    "Same host": [
        Line("`put` of 256 MiB into fresh memory", "same-host", "put 256 MiB into"),
        Line("`put` of 16 to 256 MiB over a name", "same-host", "put .* over a name"),
        Line("Another process attaches 256 MiB", "same-host", "attach 256"),
        Line("`attach_model` of distilgpt2", "same-host", "attach_model"),
        Line("`put_many` of ResNet-50", "same-host", "put_many"),
        Line("`view_many` of ResNet-50", "same-host", "view_many"),
        Line("`put` of 1 KiB", "same-host", "put 1 KiB"),
        Line("`get` of 1 KiB", "same-host", "get 1 KiB"),
        Line("The two with asyncio", "asyncio-client", "(put|get) 1 KiB$"),
        Line("16 clients making small calls", "same-host", "16 clients"),
    ],
    "Over a network": [
        Line("`put` and `get` of 1 KiB", "remote", "(put|get) 1 KiB$"),
        Line("64 KiB to 8 MiB", "remote", f"(put|get) {_MIDDLING}$", 1.5),
        Line("16 MiB to 1 GiB", "remote", f"(put|get) {_LARGE}$", 2),
        Line("1 KiB with TLS", "remote", "(put|get) 1 KiB with TLS"),
        Line("16 MiB and more with TLS", "remote", f"(put|get) {_LARGE} with TLS"),
        Line("Batches of 1,000 × 4 KiB", "remote", "(put|get)_many"),
        Line("16 clients making small calls", "remote", "16 clients"),
        Line("gRPC, up to 1 MiB", "remote", "(put|get) .* KiB over gRPC"),
        Line("gRPC, 16 MiB and more", "remote", f"(put|get) {_LARGE} over gRPC"),
    ],
    "Durable": [
        Line("`put` of 1 KiB", "durable", "put 1 KiB$"),
        Line("`put` of 64 MiB to 1 GiB", "durable", f"put {_LARGE}$"),
        Line("`add_` on 4 rows of 4 GiB", "durable", "add_ on"),
        Line("`append_` to 4 GiB", "appends", "append_ to"),
        Line("Reads, and `persist=False`", "durable", "get |view |put .* with persist"),
    ],
    "CPU kernels": [
        Line("Reorder", "cpu-reorder", r"\w+\d N", 2.5, _BEST),
        Line("Reorder, a fresh install's first calls", "first-minute", "", 1.2, "the best of NumPy and PyTorch"),
        Line("Crop and normalise 1080p frames", "cpu-reorder", "crop", 2, "the best of OpenCV and PyTorch"),
        Line("Reduce", "cpu-reduce", r"\w+ (whole|per|inner|outer)", 4, _BEST),
        Line("Reduce blocked layouts to millions of outputs", "cpu-reduce", r"\w+ over"),
        Line("Arithmetic in place", "in-place", ""),
    ],
    "Many hosts": [
        Line("A full release to 4 and to 7 followers", "cluster", r"a full release to \d followers$"),
        Line("The same, just after the servers start", "cluster", "a full release .* first"),
        Line("A full release, beside Ray", "cluster", "beside Ray"),
        Line("A full release, beside gloo", "cluster", "beside gloo"),
        Line("1% of the elements changed", "cluster", "1% .* followers"),
        Line("30% or all of them changed", "cluster", "(30|100)% "),
        Line("Reading rows from 4 hosts", "cluster", "read "),
    ],
}


def _summed_up(line: Line, tables: Mapping[str, Any]) -> tuple[Ratio, Ratio | None]:
    """The line's ratio, and that of its worst row if it has several. A row's first ratio is the one that counts."""
    ratios = [row["ratios"][0] for row in tables[line.table]["rows"] if re.match(line.rows, row["row"])]
    values = [ratio["value"] for ratio in ratios]
    against = line.against or " or ".join(dict.fromkeys(peer_of(ratio["against"]) for ratio in ratios))
    mean = Ratio(against, statistics.geometric_mean(values), line.mean_target or ratios[0]["target"])
    return mean, Ratio(against, min(values), ratios[0]["target"]) if len(values) > 1 else None


def _markdown(sections: Mapping[str, Sequence[tuple[str, Ratio, Ratio | None]]]) -> Iterator[str]:
    yield "| | Against | Ratio | Worst row | Target |\n|---|---|---|---|---|"
    for title, lines in sections.items():
        yield f"| **{title}** | | | | |"
        for label, ratio, worst in lines:
            target = f"{ratio.target:.2g}×" if ratio.target else ""
            if worst and worst.target and worst.target != ratio.target:
                target += f", none under {worst.target:.2g}×"
            yield f"| {label} | {ratio.against} | {_shown(ratio)} | {_shown(worst) if worst else ''} | {target} |"


def _shown(ratio: Ratio) -> str:
    return f"**{ratio.value:.2f}×**" if ratio.met is False else f"{ratio.value:.2f}×"


def main(paths: Sequence[str]) -> None:
    runs = [json.loads(Path(path).read_text()) for path in paths]
    tables = {name: table for run in runs for name, table in run["tables"].items()}
    sections = {title: [(line.label, *_summed_up(line, tables)) for line in lines] for title, lines in SECTIONS.items()}
    print(*_markdown(sections), sep="\n")
    panels = {
        title: [(label.replace("`", ""), ratio) for label, ratio, _ in lines] for title, lines in sections.items()
    }
    draw(panels, runs[0]["about"]["CPU"], CHART)


if __name__ == "__main__":
    main(sys.argv[1:])
