"""Who keeps memory in use that no listed name accounts for: views of old values, work under way, nameless results."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensorhold._common.sizes import format_size
from tensorhold_server.memory import Buffer
from tensorhold_server.process.peers import Peer
from tensorhold_server.store.registry import Registry

_VIEW, _NAMELESS = "view", "nameless"
_HELD_AS = {_VIEW: "views of old values", _NAMELESS: "nameless results"}


class Hold(NamedTuple):
    peer: Peer
    reason: str
    buffer: Buffer
    age: float  # seconds


def holds(registry: Registry) -> list[Hold]:
    """Each holder of each such buffer, once."""
    return list({(hold.peer, hold.reason, hold.buffer): hold for hold in _holds(registry)}.values())


def largest_holders(registry: Registry) -> str:
    """Sentences that name the largest holder on each device that has one. They name no tensor."""
    totals: Counter[tuple[str, Peer, str]] = Counter()
    for hold in holds(registry):
        totals[hold.buffer.device.name, hold.peer, hold.reason] += hold.buffer.nbytes
    largest: dict[str, str] = {}
    for (device, peer, reason), nbytes in totals.most_common():
        if nbytes and device not in largest:
            what = f"{format_size(nbytes)} in {_HELD_AS.get(reason, reason)}"
            largest[device] = f". The largest holder on {device} is {peer}, with {what}"
    return "".join(largest.values()) or ". `tensorhold du` shows what takes the memory"


def _holds(registry: Registry) -> Iterator[Hold]:
    memory, now = registry.memory, time.monotonic()
    loans, leaving = memory.unnamed()
    for buffer, lock in loans:
        for peer, since in list(lock.borrowers.items()):
            yield Hold(peer, "CopyToHost" if lock.temporary else _VIEW, buffer, now - since)
    for work in list(memory.work):
        peer = work.peer()
        for buffer in work.held():
            # A mirror counts as `mirrored`, and a prefix takes no memory of its own.
            if not (buffer.names or buffer.base or buffer in buffer.pool.mirrors):
                leaving.discard(buffer)
                yield Hold(peer, work.label, buffer, now - work.since)
    for buffer in leaving.difference(buffer for buffer, _ in loans):
        yield Hold(Peer.server(), "saving", buffer, 0)  # by a snapshot, which outlasts the call that took it
    values = registry.nameless().values()
    shares = Counter(buffer for value in values for buffer in value.buffers)
    for value in values:
        for buffer in value.buffers:
            if buffer.names <= shares[buffer]:  # otherwise a listed name holds it too, as after a reshape
                yield Hold(value.attributes.writer, _NAMELESS, buffer, time.time() - value.written / 1e6)
