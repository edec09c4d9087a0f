"""What a release does, in both clients: one that has been published, and one that is open for reading."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tensorhold._calls import requests
from tensorhold._calls.open_releases import ReleaseReader
from tensorhold._common.errors import FailedPreconditionError, NotFoundError, OutOfRangeError, attempt, quote
from tensorhold._common.protocol import wire
from tensorhold._common.tensor import shards
from tensorhold._common.tensor.index import parse_index, select
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._drivers.effects import Operation
from tensorhold._drivers.methods import Blocking, operation
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import cluster_pb2 as pb

_AWAIT_RELEASE = wire.METHODS["AwaitRelease"]


class ReleaseOperations:
    def __init__(self, connection: Connection, prefix: str, number: int, receipt: bytes = b"") -> None:
        self.prefix, self.number = prefix, number or None
        self._connection, self._receipt = connection, receipt

    def __repr__(self) -> str:
        return f"Release({self.prefix!r}, {self.number or 'unfinished'})"

    @operation
    async def wait(self, timeout: float | None = None) -> int:
        """Wait until it has all of its parts, and every live follower has it or a later one. Returns its number.

        The DeadlineError names what is late. With no timeout, followers that have failed end the wait with an error.
        """
        wait = requests.wait(0, timeout)
        seconds = wait.timeout_seconds if wait.HasField("timeout_seconds") else None
        receipt = None if self.number else self._receipt
        request = pb.AwaitReleaseRequest(
            prefix=self.prefix, number=self.number, receipt=receipt, timeout_seconds=seconds
        )

        def ask(transport: Transport, deadline: float) -> Operation[Any]:
            waits = math.inf if seconds is None else seconds
            return transport.call(_AWAIT_RELEASE, request.SerializeToString(), deadline, waits=waits)

        self.number = number = int((await self._connection.run(ask, repeatable=True)).number)
        return number


class ShardedTensorOperations:
    def __init__(self, reader: ReleaseReader, tiling: Sequence[PlacedShard]) -> None:
        spec = tiling[0].spec
        self.name, self.shape, self.dtype = tiling[0].name, spec.shape, spec.dtype
        self.ndim, self.size, self.layout = len(spec.shape), spec.size, spec.layout and str(spec.layout)
        self.metadata = shards.metadata_of(tiling)
        self._reader, self._tiling, self._shards = reader, tiling, shards.distinct(tiling)

    def __repr__(self) -> str:
        return f"ShardedTensor({self.name!r}, {self._tiling[0].spec}, {len(self._shards)} shards)"

    @operation
    async def __getitem__(self, key: Any) -> Any:
        with attempt("read", self._reader.release.prefix + self.name):
            picked = select(self.shape, parse_index(key, self._check_mask))
            return (await self._reader.read(self._shards, picked, self.dtype))[()]

    def to_dask(self) -> Any:
        """A Dask array, each of whose chunks lies within one shard. Compute with it while the release is open.

        Workers in other processes take their token from `$TENSORHOLD_TOKEN`.
        """
        try:
            import dask.array
        except ImportError:
            raise FailedPreconditionError("to_dask needs Dask: pip install 'dask[array]'") from None
        usual = dask.array.core.normalize_chunks(("auto", *self.shape[1:])[: self.ndim], self.shape, dtype=self.dtype)
        chunks = []
        for axis, extent in enumerate(self.shape):
            edges = sorted({extent, *(region[axis].start for region in self._shards)})
            step = max(usual[axis][0], 1)
            chunks.append(tuple(min(step, b - at) for a, b in pairwise(edges) for at in range(a, b, step)) or (extent,))
        name = f"{self.name}-{dask.base.tokenize(self._tiling)}"
        source = ShardedTensor(self._reader, self._tiling)
        return dask.array.from_array(source, tuple(chunks), name, meta=np.empty(0, self.dtype), fancy=False)

    def _check_mask(self, length: int) -> None:
        if self.shape[:1] != (length,):
            raise OutOfRangeError(f"a mask of {length} values does not fit shape {self.shape}")


class ShardedTensor(ShardedTensorOperations, Blocking):
    """A tensor of an open release. `t[index]` reads it where it lies, by NumPy's basic indexing or by rows.

    It has `name`, `shape`, `dtype`, `ndim`, `size`, `layout` and `metadata`.
    """

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[...], dtype)


ShardedType = TypeVar("ShardedType", bound=ShardedTensorOperations)


class OpenReleaseOperations(Mapping[str, ShardedType]):
    _tensor_type: type[ShardedType]

    def __init__(self, reader: ReleaseReader, parts: Sequence[Sequence[PlacedShard]]) -> None:
        self.prefix, self.number, self.tag = reader.release.prefix, reader.release.number, reader.release.tag or None
        self._reader, self._tilings = reader, shards.by_tensor(parts)

    def __repr__(self) -> str:
        return f"OpenRelease({self.prefix!r}, {self.number}, {len(self)} tensors)"

    def __getitem__(self, name: str) -> ShardedType:
        if name not in self._tilings:
            raise NotFoundError(f"release {self.number} of {quote(self.prefix)} has no tensor {quote(str(name))}")
        return self._tensor_type(self._reader, self._tilings[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tilings)

    def __len__(self) -> int:
        return len(self._tilings)

    @operation
    async def close(self) -> None:
        """Let its hosts free it, once a later release has replaced it."""
        await self._reader.close()
