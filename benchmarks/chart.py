"""Every ratio as a dot beside its target, with a panel for each table."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.rows import Ratio

_STYLES = {True: ("#0072b2", "o", "met"), False: ("#d55e00", "X", "missed"), None: ("#888888", "s", "no target")}
_LINE_INCHES = 0.19


def draw(panels: Mapping[str, Sequence[tuple[str, Ratio]]], caption: str, path: Path) -> None:
    if not (panels := {title: ratios for title, ratios in panels.items() if ratios}):
        path.unlink(missing_ok=True)
        return
    heights = [len(ratios) for ratios in panels.values()]
    figure = Figure((11, _LINE_INCHES * sum(heights) + 0.65 * len(panels) + 0.9), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)
    for axes, (name, ratios) in zip(itertools.chain(*grid), panels.items(), strict=True):
        for y, (_, ratio) in enumerate(ratios):
            colour, marker, _ = _STYLES[ratio.met]
            value = min(max(ratio.value, 1 / 32), 32)
            axes.plot([1, value], [y, y], color=colour, marker=marker, markevery=[1], markersize=5, linewidth=1.5)
            axes.annotate(f"{ratio.value:.2f}×", (1.01, y), xycoords=("axes fraction", "data"), va="center", size=8)
            if ratio.target:
                axes.plot(ratio.target, y, "k|", markersize=10)
        axes.set_yticks(range(len(ratios)), [f"{row}  ({ratio.against})" for row, ratio in ratios])
        axes.set(xscale="log", xlim=(1 / 36, 36), ylim=(len(ratios) - 0.4, -0.6), xticks=[2.0**i for i in range(-4, 5)])
        axes.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:.2g}×"), minor_locator=NullLocator())
        axes.tick_params(labelsize=8, labelbottom=True, length=0)
        axes.set_title(name, loc="left", size=10, weight="bold")
        axes.grid(axis="x", color="#e6e6e6")
        axes.axvline(1, color="#888888", linewidth=0.8)
        axes.spines[:].set_visible(False)
    keys = [Line2D([], [], color=colour, marker=marker, label=label) for colour, marker, label in _STYLES.values()]
    keys.append(Line2D([], [], color="black", marker="|", linestyle="", label="target"))
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"The peer's figure over tensorhold's: right is better\n{caption}", size=11)
    figure.savefig(path, dpi=110)
