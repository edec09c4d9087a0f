"""The part of a Store that says where the server's memory has gone."""

from dataclasses import dataclass

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._calls import requests
from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError
from tensorhold._drivers.methods import operation
from tensorhold.v1 import usage_pb2 as pb

_KINDS = {number: name.removeprefix("KIND_").lower() for name, number in pb.UsageEntry.Kind.items()}


@dataclass(frozen=True, slots=True)
class Usage:
    """The memory of one group of names on one device, in bytes.

    `kind` is "prefix" or "tensor" for what `name` names, and "rest" for all that lies beyond the 2000 largest groups.
    Memory under no name is "nameless" (results), "names" (the names themselves), "mirrored" or "pinned".
    """

    kind: str
    name: str
    device: str
    tensors: int
    nbytes: int  # what several names share is counted once, with the first of them in order
    shared: int  # held by other names too, so deleting these alone would not free it


@dataclass(frozen=True, slots=True)
class Holder:
    """Something that keeps an old or nameless value in memory."""

    pid: int | None  # None for a process on another host, or in another container
    program: str  # such as "python train.py", or with no pid, what is known of it
    name: str | None  # that the value last had
    version: int | None
    nbytes: int
    age: float  # seconds for which it has been held
    reason: str  # "view", "nameless", an RPC that is under way, or the server's own work, such as "checkpoint"
    device: str
    shared: bool  # an earlier entry holds the same memory, so leave this one out of a total
    tensors: int  # over 1 where it stands for many values, which then have no name


class MemoryOperations(StoreBase[TensorType]):
    @operation
    async def usage(self, prefix: str = "", *, depth: int = 1) -> list[Usage]:
        """Memory by prefix and device, largest first. With no prefix it adds up to what `info` calls used.

        Names are grouped by `depth` more parts than the prefix has, where "/" ends a part.
        """
        if not isinstance(depth, int) or depth < 0:
            raise InvalidArgumentError(f"depth is a whole number from 0, not {depth!r}")
        request = requests.builder(pb.UsageRequest)(
            prefix=requests.text(prefix, "a prefix"), depth=min(depth, limits.NAME_BYTES + 1)
        )
        return [
            Usage(_KINDS.get(each.kind, "other"), each.name, each.device, each.tensors, each.nbytes, each.shared)
            for each in (await self._connection.call("Usage", request)).entries
        ]

    @operation
    async def holders(self) -> list[Holder]:
        """Who keeps old or nameless values in memory, largest first."""
        return list(map(_holder, (await self._connection.call("Holders", pb.HoldersRequest())).holders))


def _holder(message: pb.Holder) -> Holder:
    return Holder(
        message.pid or None,
        message.program,
        message.name or None,
        message.version or None,
        message.nbytes,
        message.age_seconds,
        message.reason,
        message.device,
        message.shared,
        message.tensors,
    )
