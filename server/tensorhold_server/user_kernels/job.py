"""What the server asks of a worker, and what it hears back, in the local socket's frames."""

import json
from typing import NamedTuple, Self, TypeAlias

from tensorhold._common.protocol.launches import LOCAL
from tensorhold._common.protocol.wire import Bytes

# The method byte of a worker's MORE frames. The time limit is for RUNNING, and not for the compiler.
BUILDING, SPECIALISING, RUNNING = range(3)
# The method byte of its ERROR frames. After a FAULT it cannot be used again.
REFUSAL, FAULT = range(2)

Argument: TypeAlias = int | list[int] | str
"""A region's number or a list of them, a scalar's bytes in hex, or a size of local memory."""


class Definition(NamedTuple):
    source: str
    name: str
    signature: tuple[tuple[int, str], ...]  # each parameter's kind, and its dtype's name


class Region(NamedTuple):
    """Memory that holds one tensor and no other."""

    descriptor: int  # its place among the frame's
    offset: int  # in that host file or GPU slab
    nbytes: int
    writable: bool
    slab_bytes: int  # of that GPU slab, or 0 on the host
    slab_number: int = 0  # the number by which a worker knows that slab in the next job, or 0 if it is not to be kept


class Job(NamedTuple):
    definition: Definition
    arguments: list[Argument]
    regions: list[Region]
    global_size: list[int]  # empty only compiles
    local_size: list[int]
    offset: list[int]

    @property
    def local_bytes(self) -> list[int]:
        pairs = zip(self.definition.signature, self.arguments, strict=True)
        return [argument for (kind, _), argument in pairs if kind == LOCAL and isinstance(argument, int)]

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        (source, name, signature), arguments, regions, *sizes = json.loads(bytes(raw))
        definition = Definition(source, name, tuple(map(tuple, signature)))
        return cls(definition, arguments, [Region(*region) for region in regions], *sizes)


class Outcome(NamedTuple):
    elapsed: float
    lists: list[int]  # the positions of the parameters that are arrays of pointers

    @classmethod
    def decode(cls, raw: Bytes) -> Self:
        return cls(*json.loads(bytes(raw)))


def encode(message: Job | Outcome) -> bytes:
    return json.dumps(message).encode()
