"""Fetching one replica on a thread of its own, and trying again until it is complete or no longer wanted."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from tensorhold._common.errors import TensorholdError
from tensorhold_server.cluster import assembly, snapshots
from tensorhold_server.cluster.assembly import Bases
from tensorhold_server.cluster.membership import Membership
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.receiving import PartTransfer, WrongHashError
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.memory import Pool, References
from tensorhold_server.process import stopping
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.write_locks import InternalCaller

log = logging.getLogger(__name__)

_PARTS_AT_ONCE = 8
_FIRST_RETRY_SECONDS = 0.5
_LOOKS_A_LEASE = 32  # at each transfer's pace


class Wish(NamedTuple):
    pool: Pool
    published_here: bool = False  # if so, the prefix may still have the very tensors


class ReplicaDownload:
    def __init__(
        self, key: ReplicaKey, wish: Wish, registry: Registry, membership: Membership, peers: Peers,
        on_change: Callable[[], None],
    ) -> None:  # fmt: skip
        self.key, self.error = key, ""
        self.filling: Replica | None = None  # while others may read from it
        self.cancelled = threading.Event()
        self._wish, self._registry, self._membership, self._peers = wish, registry, membership, peers
        self._on_change = on_change
        self._wrong_hashes: Counter[str] = Counter()  # by the address of the source

    def run(self, bases: Callable[[str], AbstractContextManager[Bases]]) -> Replica | None:
        """The complete replica, or None if it was cancelled."""
        pause = _FIRST_RETRY_SECONDS
        with suppress(TensorholdError):
            if self._wish.published_here and (recovered := self._recover()):
                return recovered
        while not self.cancelled.is_set():
            replica = Replica(self._registry.memory, self.key)
            try:
                with bases(self.key.prefix) as earlier:
                    self._fill(replica, earlier)
                if not self.cancelled.is_set():
                    return replica
            except DeviceLostError as error:
                stopping.fail(str(error))
            except Exception as error:
                self._note(error)
            self.filling = None
            replica.withdraw()
            self._on_change()
            self.cancelled.wait(pause)
            pause = min(2 * pause, 2 * self._membership.lease_seconds)
        return None

    def _recover(self) -> Replica | None:
        """After a restart, the release can be offered again if its prefix is as it was published."""
        with References(self._registry.memory) as references:
            values = self._registry.snapshot(references, prefix=self.key.prefix)
            replica = snapshots.make_part(self._registry.memory, self.key.prefix, values, {}, Bases())
        if replica.key == self.key:
            return replica
        replica.withdraw()
        return None

    def _fill(self, replica: Replica, bases: Bases) -> None:
        manifests = {part: self._peers.manifest(self._membership.state, part) for part in self.key.parts}
        wanted = assembly.lay_out(replica, manifests, self._wish.pool, bases)
        if any(wanted):
            self._join_the_chain(replica)
        transfers = [
            PartTransfer(replica, part, shards, bases, self._membership, self._peers)
            for part, shards in zip(self.key.parts, wanted, strict=True)
            if shards
        ]
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "transfer") as threads:
            running = {threads.submit(transfer.run, self._wrong_hashes) for transfer in transfers}
            try:
                while running and not self.cancelled.is_set():
                    ended, running = wait(running, self._membership.lease_seconds / _LOOKS_A_LEASE, FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
                    for transfer in transfers:
                        transfer.watch()
            finally:
                for transfer in transfers:
                    transfer.cancel()

    def _join_the_chain(self, replica: Replica) -> None:
        """etcd's order of registration is that of the chain. Without etcd, it reads from a complete copy."""
        membership, own = self._membership, (self._membership.address, self.key.id)

        def has_a_place() -> bool:
            return any((each.address, each.id) == own for each in membership.state.sources(self.key.parts[0]))

        self.filling = replica
        self._on_change()
        membership.wait(InternalCaller(), has_a_place, membership.lease_seconds / 4)

    def _note(self, error: Exception) -> None:
        if isinstance(error, WrongHashError):
            self._wrong_hashes[error.source] += 1
        if str(error) != self.error and not self.cancelled.is_set():
            fields = {"prefix": self.key.prefix, "cause": str(error)}
            log.warning("cannot fetch a release", extra=fields, exc_info=not isinstance(error, TensorholdError))
        self.error = str(error)
