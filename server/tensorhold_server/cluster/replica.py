"""What this host holds of some parts, whole or cut. It can be read while it is still being filled."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_digest

from tensorhold._common.errors import NotFoundError, OutOfMemoryError
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._common.tensor.spec import Spec
from tensorhold_server.cluster.chunks import ChunkedBox
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Buffer, References

_SHARD_HEAP_BYTES = 1536  # measured on CPython 3.11, apart from its name and metadata

Contents: TypeAlias = tuple[Spec, frozenset[tuple[Region, bytes]]]
"""A whole tensor's spec, and the regions and digests of some of its shards."""


@dataclass(frozen=True)
class ReplicaKey:
    prefix: str
    parts: tuple[bytes, ...]
    cut: bytes = b""  # a serialized Cut

    @cached_property
    def id(self) -> bytes:
        return xxh3_128_digest(b"".join((*self.parts, self.cut)))

    @property
    def cut_id(self) -> bytes:
        return self.cut and xxh3_128_digest(self.cut)


class HeldTensor(NamedTuple):
    operand: Operand
    bounds: Region  # the part of the whole tensor that it is
    metadata: Mapping[str, str]
    contents: Contents
    shards: Mapping[Region, "HeldShard"]  # by the shard's own region. Tied names have the same ones


@dataclass(eq=False, slots=True)
class HeldShard:
    """The part of a shard that lies within a held tensor."""

    shard: PlacedShard
    region: Region
    operand: Operand  # the held tensor's, and its bounds
    bounds: Region
    box: ChunkedBox
    ready: int = 0  # how many chunks have come
    digest: bytes = b""  # of the region, once all of it has come and been checked
    base: bytes = b""  # the digest of the earlier shard that `deltas` apply to
    deltas: dict[int, bytes] = field(default_factory=dict)  # by chunk

    def finish(self, digest: bytes) -> None:
        self.ready, self.digest = len(self.box.chunks), digest


class Replica:
    """It is freed when its last user lets go. Whoever makes it is the first."""

    def __init__(self, memory: Allocator, key: ReplicaKey) -> None:
        self.memory, self.key = memory, key
        self.references = References(memory, label="releases")
        self.manifests: dict[bytes, bytes] = {}  # serialized, by part
        self.tensors: dict[str, HeldTensor] = {}
        self.shards: dict[bytes, list[HeldShard | None]] = {}  # by part and position; None if nothing of it is held
        self.changed = threading.Condition()
        self.withdrawn = False
        self.waiting = 0  # as FetchShardsResponse has it, for this host's source
        self._users = 1
        self._kept: list[Buffer] = []
        self._heap_bytes = self._delta_bytes = 0
        self._keeps_deltas = True

    def held_shard(self, part: bytes, position: int) -> HeldShard:
        shards = self.shards.get(part, ())
        if position >= len(shards) or (held := shards[position]) is None:
            raise NotFoundError("this host does not hold that shard")
        return held

    def keep(self, buffers: Sequence[Buffer]) -> None:
        """Mark buffers that `references` has as ones that no write or allocation should wait for."""
        self.memory.count_lasting(buffers, 1)
        self._kept += buffers

    def add_manifest(self, part: bytes, manifest: bytes, shards: int) -> None:
        self._charge(nbytes := 2 * len(manifest) + shards * _SHARD_HEAP_BYTES)
        self._heap_bytes += nbytes
        self.manifests[part] = manifest

    def keep_delta(self, held: HeldShard, index: int, delta: bytes) -> None:
        """To pass on. If the quota has no room for it, the chunk is passed on whole."""
        with self.changed:
            if self._keeps_deltas:
                try:
                    self._charge(len(delta))
                except OutOfMemoryError:
                    self._keeps_deltas = False
                else:
                    held.deltas[index] = delta
                    self._delta_bytes += len(delta)

    @property
    def has_deltas(self) -> bool:
        return self._delta_bytes > 0

    def drop_deltas(self) -> None:
        with self.changed:
            self._keeps_deltas = False
            for held in filter(None, chain(*self.shards.values())):
                held.deltas = {}
            self.memory.rename((), (), -self._delta_bytes)
            self._delta_bytes = 0

    @contextmanager
    def in_use(self) -> Iterator["Replica"]:
        with self.changed:
            if not self._users:
                raise NotFoundError("this host no longer holds that release")
            self._users += 1
        try:
            yield self
        finally:
            self._let_go()

    def withdraw(self) -> None:
        """Its maker lets go. Those who are reading a complete one may finish."""
        with self.changed:
            self.withdrawn = True
            self.changed.notify_all()
        self._let_go()

    def _charge(self, nbytes: int) -> None:
        """Count heap memory against the host's quota, as that of names is."""
        self.memory.admit((), nbytes)
        self.memory.rename((), (), nbytes)

    def _let_go(self) -> None:
        with self.changed:
            self._users -= 1
            if not self._users:
                self.memory.count_lasting(self._kept, -1)
                self.references.__exit__()
                self.memory.rename((), (), -self._heap_bytes - self._delta_bytes)
                self._heap_bytes = self._delta_bytes = 0
