"""What a table is made of, and what comes of measuring it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

OURS = "tensorhold"
LIMIT = "limit"  # stands in for a peer where the target is a fixed bound

ABOUT = 0.8  # the ratio that passes for "costs about the same"

Figures = dict[str, float]  # by side; less is better


class Skip(Exception):
    """This machine lacks something that a row or a peer needs."""


def peer_of(label: str) -> str:
    return label.partition(", ")[0]


class Target(NamedTuple):
    """Bounds on the best of these peers' figures over ours: in each row, and on the rows' geometric mean."""

    peers: tuple[str, ...]
    least: float | None = None
    mean: float | None = None
    group: str = ""  # keeps apart the means of one table


WITHIN_LIMIT = Target((LIMIT,), 1)


class Row(NamedTuple):
    name: str
    measure: Callable[[], Figures]
    targets: Sequence[Target]
    unit: str = "s"  # or "B", or "core"


class Ratio(NamedTuple):
    against: str
    value: float
    target: float | None

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.value >= self.target


@dataclass
class Outcome:
    row: Row
    figures: Figures = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None

    def ratios(self) -> dict[Target, Ratio]:
        """For each target that has a peer present."""
        found = {}
        for target in self.row.targets:
            if rivals := [label for label in self.figures if peer_of(label) in target.peers]:
                best = min(rivals, key=self.figures.__getitem__)
                found[target] = Ratio(best, self.figures[best] / self.figures[OURS], target.least)
        return found


def geometric_means(outcomes: Iterable[Outcome]) -> list[Ratio]:
    groups = defaultdict(list)
    for outcome in outcomes:
        for target, ratio in outcome.ratios().items():
            if target.mean:
                groups[target].append(ratio.value)
    return [
        Ratio(
            f"{'/'.join(target.peers)}, {len(values)} {target.group or 'transfer'} rows",
            statistics.geometric_mean(values),
            target.mean,
        )
        for target, values in groups.items()
    ]


def worst(outcomes: Iterable[Outcome], count: int = 10) -> list[tuple[Row, Ratio]]:
    """The ratios that are lowest for their targets."""
    ratios = [(outcome.row, ratio) for outcome in outcomes for ratio in outcome.ratios().values() if ratio.target]
    return sorted(ratios, key=lambda pair: pair[1].value / (pair[1].target or 1))[:count]
