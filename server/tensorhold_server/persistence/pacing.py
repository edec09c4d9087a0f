"""Long loops that leave the GIL to calls."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in batches, releasing the GIL between them.

    Otherwise each call would wait a switch interval for it.
    """
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch
        if len(batch) == size:
            time.sleep(0)


def paced(items: Iterable[Item]) -> Iterator[Item]:
    return itertools.chain.from_iterable(batches(items, 64))
