"""Long loops that leave the GIL to calls."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Other threads run between batches. Left to itself, Python would keep each waiting for 5 ms at a time."""
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch
        if len(batch) == size:
            time.sleep(0)


def paced(items: Iterable[Item]) -> Iterator[Item]:
    return itertools.chain.from_iterable(batches(items, 64))
