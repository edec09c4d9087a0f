"""What a name points to."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from tensorhold._common.tensor.spec import Spec
from tensorhold_server.memory import Buffer
from tensorhold_server.process.peers import Peer

# Heap bytes, measured on CPython 3.11: for a name's value, buffer and index entries; a dict; and one entry of it.
_NAME_OVERHEAD, _METADATA_OVERHEAD, _ENTRY_OVERHEAD = 1024, 192, 160


class Attributes(NamedTuple):
    metadata: Mapping[str, str] = MappingProxyType({})
    expires: float | None = None  # by time.monotonic()
    owner: str = ""
    persists: bool = True  # whether it is saved to disk. One that expires or has an owner never is
    writer: Peer = Peer()  # of one that expires or has an owner. Others are shown this, since `owner` is a secret


@dataclass(slots=True)
class Value:
    """One version of a tensor. Its commit completes it, and after that only `described_at` changes."""

    spec: Spec
    data: Buffer
    diff: Buffer | None = None  # None is all zeros
    attributes: Attributes = Attributes()  # noqa: RUF009 (it is immutable)
    live: bool = False
    version: int = 0
    created: int = 0  # the version that put it under its name, once a later write has changed it in place
    # A download without `own_versions` may describe it at its group's later version, which `if_version` then accepts.
    described_at: int | None = None
    written: int = 0  # microseconds since 1970, or 0 if it was saved with no time
    release: int = 0  # the number of the release that it came in, if it was followed

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.data,) if self.diff is None else (self.data, self.diff)

    def buffer(self, diff: bool) -> Buffer | None:
        return self.diff if diff else self.data

    def successor(self, spec: Spec, data: Buffer, diff: Buffer | None) -> "Value":
        """The next version of the same tensor, as a write in place leaves it."""
        return Value(spec, data, diff, self.attributes, self.live, created=self.created or self.version)


def now() -> int:
    """The time, as `Value.written` has it."""
    return time.time_ns() // 1000


def heap_bytes(name: str, value: Value | None) -> int:
    """About how much of the server's own memory a name takes, apart from its elements."""
    return 0 if value is None else _NAME_OVERHEAD + text_bytes(name) + metadata_bytes(value.attributes.metadata)


def metadata_bytes(metadata: Mapping[str, str]) -> int:
    if not metadata:
        return 0
    return _METADATA_OVERHEAD + sum(_ENTRY_OVERHEAD + text_bytes(k) + text_bytes(v) for k, v in metadata.items())


def text_bytes(text: str) -> int:
    """About a string's heap bytes. sys.getsizeof grows once it is encoded, so a delete would refund too much."""
    return len(text) if text.isascii() else 4 * len(text)
