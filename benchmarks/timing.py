"""The one timing routine. Sides take turns, every result is checked outside the timing, and medians are kept."""

import statistics
import textwrap
import time
from collections.abc import Callable, Collection, Mapping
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


def sample(side: Side) -> float:
    side.prepare()
    start = time.perf_counter()
    result = side.run()
    seconds = time.perf_counter() - start
    if isinstance(result, Timed):
        seconds, result = result
    if not side.check(result):
        raise WrongResult("its result is not the expected one")
    return seconds


def race(
    sides: Mapping[str, Side], effort: Effort, note: Callable[[str], None], pooled: Collection[str] = ()
) -> Figures:
    """Each side's median seconds, by its label: a name, then perhaps a comma and a setting.

    A peer's setting that fails its trial is left out, with a note. One that is far behind that peer's best keeps
    the figure of its trial; `pooled` peers count as one for this. Our own failure is the row's.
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
            note(f"left out a setting of {peer_of(label)}: {textwrap.shorten(str(error), 120)}")

    def has_a_chance(label: str) -> bool:
        peers = pooled if peer_of(label) in pooled else [peer_of(label)]
        return trials[label] <= _HOPELESS * min(trial for other, trial in trials.items() if peer_of(other) in peers)

    samples: dict[str, list[float]] = {label: [] for label in trials if has_a_chance(label)}
    order, rounds, deadline = list(samples), 0, time.monotonic() + effort.seconds
    while rounds < effort.rounds or time.monotonic() < deadline:
        for label in order:
            samples[label] += _turn(sides[label])
        order.reverse()  # so that no side always follows the same one
        rounds += 1
    return trials | {label: statistics.median(times) for label, times in samples.items()}


def _trial(label: str, side: Side) -> float:
    """Warm a side up, and roughly time it."""
    first = statistics.median(_turn(side))
    while peer_of(label) == OURS and wait_for_servers():
        first = sample(side)
    return first if first > 0.15 else min(first, statistics.median(_turn(side)))


def _turn(side: Side) -> list[float]:
    wait_for_own_threads()
    deadline = time.monotonic() + _TURN_SECONDS
    times = [sample(side)]
    while time.monotonic() < deadline:
        times.append(sample(side))
    return times
