"""What every way of sending the weights has in common: the weights, the timing and the check."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from benchmarks.data import Array, noise, prime
from benchmarks.timing import Side, Timed, sample
from tests.cluster.remote import Remote, call_all

RATE = "1gbit"
TENSORS, SHAPE = 100, (1000, 1000)  # of bfloat16
NBYTES = TENSORS * SHAPE[0] * SHAPE[1] * 2


def digest(arrays: Iterable[Array]) -> str:
    hashed = xxhash.xxh3_128()
    for array in arrays:
        hashed.update(array.reshape(-1).view(np.uint8))
    return hashed.hexdigest()


class Rank:
    """One host's part. Rank 0 has the weights, as one array, which suits the peers best. The others receive them."""

    def __init__(self, rank: int, ips: Sequence[str]) -> None:
        self.rank, self.ips = rank, ips
        self.weights = noise((NBYTES // 2,), np.uint16) if rank == 0 else np.ones(NBYTES // 2, np.uint16)
        self._random = np.random.default_rng(0)

    def transfer(self, setting: Any) -> None:
        raise NotImplementedError

    def timed_transfer(self, setting: Any) -> tuple[float, float]:
        """When it began and ended, by a clock that the lab's hosts share."""
        start = time.monotonic()
        self.transfer(setting)
        return start, time.monotonic()

    def change(self, share: float) -> None:
        """Change that share of the elements, at random places."""
        if share == 1:
            self.weights ^= noise(self.weights.shape, np.uint16) | 1
            return
        for part in self.weights.reshape(TENSORS, -1):
            part[self._random.choice(part.size, round(share * part.size), replace=False, shuffle=False)] += 1

    def digest(self) -> str:
        return digest([self.weights])


def seconds(ranks: Sequence[Remote], setting: Any = None, changed: float = 1) -> float:
    """From when the source begins until the last receiver has new weights. It raises if any has the wrong ones."""
    source, *receivers = ranks

    def prepare() -> None:
        source.call("change", changed)
        call_all(receivers, "digest")  # so that all have started
        prime((len(ranks) + 2) * NBYTES)

    def run() -> Timed:
        (*ends, (start, _)) = call_all([*receivers, source], "timed_transfer", setting)
        return Timed(max(end for _, end in ends) - start, None)

    return sample(Side(run, lambda _: len(set(call_all(ranks, "digest"))) == 1, prepare))
