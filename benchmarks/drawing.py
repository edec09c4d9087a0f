"""Cases that no tuning has seen, drawn from a seed."""

import math
import random

import numpy as np

from benchmarks.compute.reorder import Reorder
from benchmarks.data import KIB, MIB, Shape
from tests import oracle

_LAYOUTS = ["NCHW", "NHWC", "NCHW4c", "NCHW8c", "NCHW16c", "CNHW4c"]
NUMBERS = [dtype.name for dtype in oracle.NUMBERS]


class Draw(random.Random):
    def spread(self, least: int, most: int) -> int:
        """Evenly over the orders of magnitude."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def nbytes(self, large: int, most: int) -> int:
        """Mostly from `large`, where the targets are."""
        return self.spread(large, most) if self.random() < 0.75 else self.spread(KIB, large)

    def images(self, nbytes: int, dtype: str) -> Shape:
        """NCHW, with odd sides."""
        count = nbytes // np.dtype(dtype).itemsize
        channels = self.spread(1, min(512, count // 18))
        side = max(min(math.isqrt(count // channels // 2), 500), 3)
        height, width = (self.spread(max(side // 16, 3), side) | 1 for _ in range(2))
        return max(-(-count // (channels * height * width)), 2), channels, height, width


def drawn_reorder(draw: Draw, quick: bool) -> Reorder:
    normalised_to = draw.choice([None, None, None, "float32"])
    dtype = draw.choice(["uint8", "int8", "float16", "float32"] if normalised_to else [*NUMBERS, "complex64"])
    shape = draw.images(draw.nbytes(64 * MIB, (96 if quick else 256) * MIB), normalised_to or dtype)
    source, target = draw.sample(_LAYOUTS, 2)
    positions = np.arange(1, 1 + 8 * shape[1]).reshape(2, shape[1], 2, 2)
    before, after = (oracle.stored(positions, "NCHW", layout).ravel() for layout in (source, target))
    # Where no element moves we would only share the buffer, and much padding would take too much memory.
    if np.array_equal(before, after) or max(before.size, after.size) > 4 * positions.size:
        return drawn_reorder(draw, quick)
    return Reorder(shape, dtype, source, target, normalised_to)
