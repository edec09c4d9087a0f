"""A staging ring, which the protocol calls a window: a few slots of lent host memory.

Any number of bytes pass through it, to or from a GPU. One side copies into a slot while the other copies out of the one
before, so a transfer takes as long as the slower.
"""

from collections.abc import Callable, Iterator

from tensorhold._common.tensor.dtypes import Array


def slots(
    memory: Array,
    slot_bytes: int,
    nbytes: int,
    signal: Callable[[], object],
    wait: Callable[[], object],
    *,
    filling: bool,
) -> Iterator[Array]:
    """Each slot in turn, when it is this side's to fill or to empty. Asking for the next one hands it over."""
    ring = [memory[start : start + slot_bytes] for start in range(0, len(memory), slot_bytes)]
    starts = range(0, nbytes, slot_bytes)
    for turn, start in enumerate(starts):
        if not filling or turn >= len(ring):
            wait()
        yield ring[turn % len(ring)][: nbytes - start]
        if filling or turn + len(ring) < len(starts):
            signal()
