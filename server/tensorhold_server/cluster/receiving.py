"""Filling a replica with one part's shards, from the host before this one in the chain or from an earlier one."""

import logging
import math
import threading
import time
from collections import Counter, deque
from contextlib import suppress

import numpy as np
from xxhash import xxh3_128

from tensorhold._common.errors import AuthError, FailedPreconditionError, TensorholdError, UnavailableError, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.manifests import region_message
from tensorhold._common.tensor.dtypes import Array
from tensorhold._transport import Exchange, Transport
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster import deltas
from tensorhold_server.cluster.assembly import Bases
from tensorhold_server.cluster.membership import Membership
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.replica import HeldShard, Replica
from tensorhold_server.cluster.state import ReplicaRecord

log = logging.getLogger(__name__)

_FETCH_SHARDS = wire.METHODS["FetchShards"]
_CRAWL_SHARE = 1 / 8  # of the usual rate, below which a source crawls
_CRAWL_RATE = 2 << 20  # in bytes a second, in its place until a transfer has shown what is usual
_LEAST_CHUNK_BYTES = 16 << 10  # that a chunk counts for, or a stream of tiny tensors would seem to crawl
_MEASURABLE_BYTES = 16 << 20
_LONGEST_WINDOW_SECONDS = 60.0
_LEASES_WITHOUT_PROGRESS = 3  # after which it gives up
_PAUSE_SECONDS = 0.05


class WrongHashError(TensorholdError):
    """A shard that came whole does not have its digest, so its source holds wrong bytes."""

    source = ""


class PartTransfer:
    """One thread calls `run`, and another calls `watch` from time to time."""

    def __init__(
        self, replica: Replica, part: bytes, wanted: list[HeldShard], bases: Bases, membership: Membership, peers: Peers
    ) -> None:
        self._replica, self._part, self._membership, self._peers = replica, part, membership, peers
        self._pending = deque(wanted)
        self._bases = {held: base for held in wanted if (base := bases.shard(held))}
        self._digest = xxh3_128()  # of the chunks that the first pending shard has so far
        self._lock = threading.Lock()
        self._exchange: Exchange | None = None
        self._cancelled = self._leaving = self._needs_complete_source = False
        self._window = membership.lease_seconds / 4  # for which a source may be silent or slow
        self._window_began = self._progressed_at = time.monotonic()
        self._progress = self._received = self._slow_windows = self._waiting = 0

    def run(self, wrong_hashes: Counter[str]) -> None:
        """The more often a host has sent wrong bytes, the later it is asked."""
        self._copy_unchanged()
        tried: set[str] = set()
        while self._pending and not self._cancelled:
            sources = sorted(self._sources(), key=lambda source: wrong_hashes[source.address])
            if not (untried := [source for source in sources if source.address not in tried]):
                # They may all be slow, so each round waits longer, until a chunk can arrive.
                tried, untried, self._window = set(), sources, min(2 * self._window, _LONGEST_WINDOW_SECONDS)
                time.sleep(_PAUSE_SECONDS)
            source = untried[0]
            try:
                self._fetch_from(source)
            except WrongHashError as error:
                error.source = source.address
                raise
            except TensorholdError as error:
                cause = f"cannot read it from {source.address}: {'it is silent or slow' if self._leaving else error}"
                stalled = time.monotonic() - self._progressed_at
                if isinstance(error, AuthError) or stalled > _LEASES_WITHOUT_PROGRESS * self._membership.lease_seconds:
                    raise UnavailableError(cause) from None
                log.debug("left a source", extra={"prefix": self._replica.key.prefix, "cause": cause})
                tried.add(source.address)

    def watch(self) -> None:
        """Leave a source that is silent or crawls. Hosts further from the fault wait longer, so only the next moves."""
        now = time.monotonic()
        with self._lock:
            if self._exchange is None or now < self._window_began + self._window:
                return
            rate, self._window_began, self._progress = self._progress / (now - self._window_began), now, 0
            is_slow = rate < (_CRAWL_SHARE * self._peers.usual_rate or _CRAWL_RATE)
            self._slow_windows = self._slow_windows + 1 if is_slow else 0
            if self._slow_windows > self._waiting:
                self._leaving = True
                self._exchange.interrupt()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = self._leaving = True
            if self._exchange:
                self._exchange.interrupt()

    def _sources(self) -> list[ReplicaRecord]:
        """Best first: this host, those before it from the nearest back, and then any that are complete.

        None of them can be waiting for this replica, so the chain has no loop.
        """
        key, own = self._replica.key, self._peers.address
        cut = key.cut_id
        same = [each for each in self._membership.state.sources(self._part) if each.cut in (b"", cut)]
        place = next((n for n, each in enumerate(same) if (each.address, each.id) == (own, key.id)), 0)
        chain = [] if self._needs_complete_source else [each for each in same[:place] if each.cut == cut]
        complete = [each for each in same if each.complete and (each.address, each.id) != (own, key.id)]
        if not complete:
            raise FailedPreconditionError("every copy of it is lost")
        return [each for each in complete if each.address == own] + chain[::-1] + complete

    def _copy_unchanged(self) -> None:
        """Shards that are as they were, in a tensor that needed a new buffer for its other shards."""
        for held, base in self._bases.items():
            if base.shard.digest == held.shard.digest:
                for index in range(len(held.box.chunks)):
                    with held.box.writing(index) as target:
                        base.box.read(index, target)
                with self._replica.changed:
                    held.finish(base.digest)
                    self._replica.changed.notify_all()
            else:
                held.base = base.shard.digest
        self._pending = deque(held for held in self._pending if not held.digest)

    def _fetch_from(self, source: ReplicaRecord) -> None:
        async def fetch(transport: Transport, deadline: float) -> None:
            request = self._request(source).SerializeToString()
            with await transport.open(_FETCH_SHARDS, request, deadline, waits=math.inf) as exchange:
                with self._lock:
                    self._exchange, self._window_began, self._progress = exchange, time.monotonic(), 0
                try:
                    await self._receive(exchange)
                finally:
                    with self._lock:
                        self._exchange = None

        self._leaving, began = self._cancelled, time.monotonic()
        self._received = self._slow_windows = self._waiting = 0
        self._peers.call(source.address, fetch, lambda: not self._leaving)
        if self._received >= _MEASURABLE_BYTES and source.address != self._peers.address:
            self._peers.usual_rate = self._received / (time.monotonic() - began)

    def _request(self, source: ReplicaRecord) -> pb.FetchShardsRequest:
        request = pb.FetchShardsRequest(replica=source.id, part=self._part, first_chunk=self._pending[0].ready)
        for held in self._pending:
            region = None if held.region == held.shard.region else region_message(held.region)
            request.shards.add(shard=held.shard.position, region=region, base=held.base)
        return request

    async def _receive(self, exchange: Exchange) -> None:
        while self._pending:
            if self._cancelled or (raw := await exchange.receive()) is None:
                raise UnavailableError("the transfer ended early")
            held = self._pending[0]
            response, data = wire.decode_with_data(pb.FetchShardsResponse, raw)
            self._waiting = self._replica.waiting = response.waiting
            digest = response.digest
            if response.raw or response.delta or data:
                await self._receive_chunk(exchange, held, response, data)
                if held.ready == len(held.box.chunks) and held.region == held.shard.region:
                    digest = held.shard.digest
            if digest and not self._check(held, digest):
                return
        await exchange.receive()  # the end of the call

    async def _receive_chunk(
        self, exchange: Exchange, held: HeldShard, response: pb.FetchShardsResponse, data: wire.Bytes
    ) -> None:
        delta = response.delta
        with held.box.writing(held.ready) as target:
            if response.raw:
                await exchange.receive_raw([target.data])
            elif delta:
                self._apply(held, delta, target)
            else:
                target[:] = np.frombuffer(data, np.uint8)
        self._digest.update(target.data)
        with self._replica.changed:
            held.ready += 1
            self._replica.changed.notify_all()
        self._received += len(delta) or len(target)
        self._progress += max(len(target), _LEAST_CHUNK_BYTES)
        self._progressed_at = time.monotonic()

    def _apply(self, held: HeldShard, delta: bytes, target: Array) -> None:
        unit = deltas.unit_of(held.box.dtype)
        assert unit is not None
        self._replica.keep_delta(held, held.ready, delta)
        elements = self._bases[held].box.read(held.ready, target).view(unit)
        with suppress(ValueError, IndexError):  # the shard then fails its check, like one with any other bad delta
            positions, values = deltas.decode(delta, len(elements), unit)
            elements[positions] = values

    def _check(self, held: HeldShard, digest: bytes) -> bool:
        """Whether the shard is right. If deltas may be to blame, it is to come again, whole, from a complete copy."""
        found, self._digest = self._digest.digest(), xxh3_128()
        if found == digest:
            with self._replica.changed:
                self._pending.popleft().finish(digest)
                self._replica.changed.notify_all()
            return True
        if not held.base:
            raise WrongHashError(f"the hash of {quote(held.shard.name)} is wrong")
        log.warning("a delta gave a wrong hash", extra={"tensor": self._replica.key.prefix + held.shard.name})
        held.ready, held.base, held.deltas, self._needs_complete_source = 0, b"", {}, True
        return False
