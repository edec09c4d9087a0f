"""A large transfer on the data port is cut into stripes, since one connection keeps only one core busy at each end."""

from collections.abc import Sequence

from tensorhold._common.protocol.framing import consume
from tensorhold._common.sizes import ceil_div

METHOD = 255  # in the frame with which a connection joins a transfer
MOST = 8
LEAST_BYTES = 8 << 20  # for each: with less, the extra round trip and threads cost more than they gain


def worth_using(nbytes: int, allowed: int) -> int:
    """How many."""
    return max(min(allowed, MOST, nbytes // LEAST_BYTES), 1)


def split(pieces: Sequence[memoryview], count: int) -> list[list[memoryview]]:
    size, rest, stripes = ceil_div(sum(map(len, pieces)), count), list(pieces), []
    for _ in range(count):
        stripe, room = [], size
        for piece in rest:
            stripe.append(piece[:room])
            if not (room := room - len(stripe[-1])):
                break
        stripes.append(stripe)
        consume(rest, size - room)
    return stripes
