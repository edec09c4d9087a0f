"""OpenRelease and ReadShard: reading a release where it lies, from all of its hosts at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from tensorhold._calls import downloads
from tensorhold._common.errors import FailedPreconditionError, TensorholdError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.manifests import parse_shards
from tensorhold._common.protocol.messages import index_message
from tensorhold._common.tensor.dtypes import Array, DType
from tensorhold._common.tensor.index import Selection
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.shard_reads import ShardRead, gathered_shape, plan_reads
from tensorhold._common.tensor.shards import PlacedShard
from tensorhold._drivers.blocking import run
from tensorhold._drivers.effects import Detached, Latch, offload
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Action, Connection
from tensorhold.v1 import cluster_pb2 as pb

_INFO, _OPEN_RELEASE, _READ_SHARD = (wire.METHODS[name] for name in ("Info", "OpenRelease", "ReadShard"))
_PIECE_BYTES = 8 << 20  # so that a host which takes a whole lease over one is as good as gone
_PIECES_A_HOST, _MOST_THREADS = 2, 32  # under way at once. With two, a host gathers one while it sends the other
_AVOID_SECONDS = 60.0  # after a host has failed a read
_ROW_COST = 256  # bytes that could be copied in the time that sorting takes for each row


class ReleaseReader:
    """Its hosts keep the release until it is closed or dropped. A pickled copy only reads."""

    def __init__(self, home: Connection, opened: pb.OpenReleaseResponse, pin: Exchange | None = None) -> None:
        self.release, self._home, self._opened, self._pin = opened.release, home, opened, pin
        self._hosts: dict[str, Connection] = {}
        self._avoided_until: defaultdict[str, float] = defaultdict(float)
        self._sent: Counter[str] = Counter()  # how many pieces each host has been asked for
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ReleaseReader, (self._home, self._opened)

    async def read(self, shards: Mapping[Region, Sequence[PlacedShard]], picked: Selection, dtype: DType) -> Array:
        if self._closed:
            raise FailedPreconditionError("the release has been closed")
        result = np.empty(gathered_shape(picked), dtype)
        cost = len(result) * _ROW_COST if picked.rows is not None else 0
        reads = await offload(cost, plan_reads, shards, picked, max(_PIECE_BYTES // dtype.itemsize, 1))
        jobs = [partial(self._read, shards[read.region], read, result) for read in reads]
        if len(jobs) == 1:
            await jobs[0]()
        elif jobs:
            abandoned = Latch()
            try:
                await Detached(partial(self._run_together, jobs, abandoned))
            finally:
                abandoned.set()
        return result.reshape(picked.shape)

    async def close(self) -> None:
        self._closed, pin, self._pin = True, self._pin, None
        if pin:
            pin.__exit__()
        while self._hosts:
            await self._hosts.popitem()[1].close()

    def _run_together(self, jobs: Sequence[Any], abandoned: Latch) -> None:
        from concurrent.futures import ThreadPoolExecutor

        hosts = {host for part in self.release.parts for host in part.hosts}
        threads = ThreadPoolExecutor(min(_PIECES_A_HOST * len(hosts), _MOST_THREADS), "tensorhold-read")
        try:
            for _ in threads.map(lambda job: abandoned.is_set or run(job()), jobs):
                pass
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    async def _read(self, copies: Sequence[PlacedShard], read: ShardRead, result: Array) -> None:
        """From a host that holds the shard. If none can be reached from here, the Store's own server relays it."""
        is_slice = not any(isinstance(each, np.ndarray) for each in read.place)
        out = result[read.place or ...] if is_slice else None
        for host, shard in self._sources(copies):
            self._sent[host] += 1
            try:
                piece = await self._connection(host).attempt(self._ask(shard, read, out), repeatable=True, until=0)
                break
            except TensorholdError:
                self._avoided_until[host] = monotonic() + _AVOID_SECONDS
        else:
            piece = await self._relayed(copies, read, out)
        if not is_slice:
            result[read.place] = piece

    async def _relayed(self, copies: Sequence[PlacedShard], read: ShardRead, out: Array | None) -> Array:
        for shard in copies[1:]:  # a replicated shard is lost only with all of its parts
            with suppress(FailedPreconditionError):
                return await self._home.run(self._ask(shard, read, out, relay=True), repeatable=True)
        return await self._home.run(self._ask(copies[0], read, out, relay=True), repeatable=True)

    def _sources(self, copies: Sequence[PlacedShard]) -> list[tuple[str, PlacedShard]]:
        """The hosts that are worth asking: the Store's own server, and then the others from the least busy."""
        own, reaches_others = self._opened.address, self._opened.tls == bool(self._home.endpoint.tls)
        found = {host: shard for shard in copies for host in self.release.parts[shard.part].hosts}
        usable = [host for host in found if (reaches_others or host == own) and self._avoided_until[host] < monotonic()]
        return [(host, found[host]) for host in sorted(usable, key=lambda host: (host != own, self._sent[host]))]

    def _connection(self, host: str) -> Connection:
        if host == self._opened.address:
            return self._home
        if host not in self._hosts:
            own = self._home.endpoint
            transport = "auto" if own.transport == "local" else own.transport
            endpoint = replace(own, address=host, timeout=self._opened.lease_seconds, transport=transport)
            self._hosts.setdefault(host, Connection(endpoint))
        return self._hosts[host]

    def _ask(self, shard: PlacedShard, read: ShardRead, out: Array | None, *, relay: bool = False) -> Action[Array]:
        request = pb.ReadShardRequest(
            prefix=self.release.prefix,
            part=self.release.parts[shard.part].id,
            shard=shard.position,
            index=index_message(read.within),
            relay=relay,
        )
        return reading_shard(request, out)


def reading_shard(request: pb.ReadShardRequest, out: Array | None = None) -> Action[Array]:
    async def transfer(transport: Transport, deadline: float) -> Array:
        with await transport.open(_READ_SHARD, request.SerializeToString(), deadline) as exchange:
            head = await downloads.read_head(exchange, _READ_SHARD)
            array: Array = (await downloads.copied(exchange, _READ_SHARD, head, out)).arrays[0]
            return array

    return transfer


async def open_release(
    home: Connection, request: pb.OpenReleaseRequest
) -> tuple[ReleaseReader, list[list[PlacedShard]]]:
    """The reader, and each part's shards."""

    async def begin(transport: Transport, deadline: float) -> tuple[ReleaseReader, list[list[PlacedShard]]]:
        await transport.call(_INFO, b"", deadline)  # which obeys the timeout, as a call that stays open cannot
        exchange = await transport.open(_OPEN_RELEASE, request.SerializeToString(), deadline, waits=math.inf)
        try:
            opened = page = await _next_page(exchange)
            parts: list[list[PlacedShard]] = [[] for _ in opened.release.parts]
            while not page.complete:
                page = await _next_page(exchange)
                parts[page.part] += parse_shards(page.part, page.shards, len(parts[page.part]))
        except BaseException:
            exchange.__exit__()
            raise
        return ReleaseReader(home, opened, exchange), parts

    return await home.run(begin, repeatable=True)


async def _next_page(exchange: Exchange) -> pb.OpenReleaseResponse:
    if (raw := await exchange.receive()) is None:
        raise UnavailableError("the server ended the call early")
    return wire.decode(pb.OpenReleaseResponse, raw)
