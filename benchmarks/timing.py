"""The one timing routine. Sides take turns, every result is checked outside the timing, and medians are kept."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.processes import wait_for_own_threads, wait_for_servers
from benchmarks.rows import OURS, Figures, Skip, peer_of

_TURN_SECONDS = 0.01  # a quicker call is repeated within its turn, as it would be in a real loop
_HOPELESS = 1.5  # times the best setting's trial


class WrongResult(Exception):
    pass


class Side(NamedTuple):
    """One way to do a row's work. Only `run` is timed."""

    run: Callable[[], Any]
    check: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None


class Timed(NamedTuple):
    """What `run` returns when the work was timed elsewhere, such as in another process."""

    seconds: float
    result: Any


class Effort(NamedTuple):
    rounds: int  # at least
    seconds: float  # at least, over all sides


def sample(label: str, side: Side) -> float:
    side.prepare()
    start = time.perf_counter()
    result = side.run()
    seconds = time.perf_counter() - start
    if isinstance(result, Timed):
        seconds, result = result
    if not side.check(result):
        raise WrongResult(f"{label} gave a wrong result")
    return seconds


def race(sides: Mapping[str, Side], effort: Effort, note: Callable[[str], None], *, only_best: bool = False) -> Figures:
    """Each side's median seconds, by its label: a name, then perhaps a comma and a setting.

    A peer's setting that fails its trial is left out, with a note. One that is far behind that peer's best, or
    with `only_best` behind the best peer's, keeps the figure of its trial. Our own failure is the row's.
    """
    trials = {}
    for label, side in sides.items():
        try:
            trials[label] = _trial(label, side)
        except Skip:
            raise
        except Exception as error:
            if peer_of(label) == OURS:
                raise
            note(f"left out {label}: {str(error).strip().splitlines()[0][:100]}")

    def has_a_chance(label: str) -> bool:
        rivals = [t for other, t in trials.items() if other != OURS and (only_best or peer_of(other) == peer_of(label))]
        return label == OURS or trials[label] <= _HOPELESS * min(rivals)

    samples: dict[str, list[float]] = {label: [] for label in trials if has_a_chance(label)}
    order, rounds, deadline = list(samples), 0, time.monotonic() + effort.seconds
    while rounds < effort.rounds or time.monotonic() < deadline:
        for label in order:
            samples[label] += _turn(label, sides[label])
        order.reverse()  # so that no side always follows the same one
        rounds += 1
    return trials | {label: statistics.median(times) for label, times in samples.items()}


def _trial(label: str, side: Side) -> float:
    """Warm a side up, and roughly time it."""
    first = statistics.median(_turn(label, side))
    while peer_of(label) == OURS and wait_for_servers():
        first = sample(label, side)
    return first if first > 0.15 else min(first, statistics.median(_turn(label, side)))


def _turn(label: str, side: Side) -> list[float]:
    wait_for_own_threads()
    deadline = time.monotonic() + _TURN_SECONDS
    times = [sample(label, side)]
    while time.monotonic() < deadline:
        times.append(sample(label, side))
    return times
