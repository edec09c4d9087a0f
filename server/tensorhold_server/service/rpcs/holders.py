"""Holders: who keeps old or nameless values in memory."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from tensorhold._common.protocol.messages import NAMELESS
from tensorhold.v1 import usage_pb2 as pb
from tensorhold_server.memory import Buffer
from tensorhold_server.process.peers import Peer
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.holders import Hold, holds

_MOST_VALUES = 2000  # that are listed by name, so that the response fits in one message


class _HolderKey(NamedTuple):
    """What the holds in one entry have in common."""

    peer: Peer
    reason: str
    device: str
    shared: bool
    name: str = ""
    version: int = 0


def holders(store: ServerState, call: Call, request: pb.HoldersRequest) -> bytes:
    program = cache(Peer.program)
    entries = [
        pb.Holder(
            pid=key.peer.pid,
            program=program(key.peer),
            reason=key.reason,
            name=key.name,
            version=key.version,
            device=key.device,
            nbytes=sum(hold.buffer.nbytes for hold in group),
            age_seconds=max(0, *(hold.age for hold in group)),
            shared=key.shared,
            tensors=1 if key.name else len(group),
        )
        for key, group in _grouped(holds(store.registry)).items()
    ]
    entries.sort(key=lambda entry: (-entry.nbytes, entry.shared))
    return pb.HoldersResponse(holders=entries).SerializeToString()


def _grouped(found: Iterable[Hold]) -> dict[_HolderKey, list[Hold]]:
    """A group for each holder of each value. A buffer is counted with whoever has held it the longest."""
    groups: dict[_HolderKey, list[Hold]] = {}
    counted: set[Buffer] = set()
    for hold in sorted(found, key=lambda hold: (-hold.buffer.nbytes, -hold.age)):
        buffer = hold.buffer
        key = _HolderKey(hold.peer, hold.reason, buffer.device.name, buffer in counted)
        name, version = buffer.last_name
        if not (buffer.names or name.startswith(NAMELESS)) and len(groups) < _MOST_VALUES:
            key = key._replace(name=name, version=version)
        groups.setdefault(key, []).append(hold)
        counted.add(buffer)
    return groups
