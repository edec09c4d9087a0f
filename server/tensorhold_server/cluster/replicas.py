"""The replicas that this host has or is fetching."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorhold._common.errors import NotFoundError, TensorholdError
from tensorhold.v1.cluster_pb2 import ClusterRecord
from tensorhold_server.cluster import assembly, snapshots
from tensorhold_server.cluster.assembly import Bases
from tensorhold_server.cluster.membership import Membership
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.receiving import PartTransfer, WrongHashError
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.cluster.state import ReplicaRecord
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


@dataclass(eq=False)
class _Fetching:
    wish: Wish
    error: str = ""
    wrong_hashes: Counter[str] = field(default_factory=Counter)  # by the address of the source
    cancelled: threading.Event = field(default_factory=threading.Event)


class Replicas:
    def __init__(self, registry: Registry, membership: Membership, peers: Peers, on_change: Callable[[], None]) -> None:
        self._registry, self._membership, self._peers, self._on_change = registry, membership, peers, on_change
        self._lock = threading.Lock()
        self._held: dict[ReplicaKey, Replica] = {}  # oldest first
        self._downloads: dict[ReplicaKey, _Fetching] = {}

    def complete(self) -> dict[ReplicaKey, Replica]:
        with self._lock:
            return {key: replica for key, replica in self._held.items() if replica.complete}

    def error(self, key: ReplicaKey) -> str:
        return download.error if (download := self._downloads.get(key)) else ""

    def by_id(self, replica_id: bytes) -> Replica:
        with self._lock:
            found = [replica for key, replica in self._held.items() if key.id == replica_id]
        if not found:
            raise NotFoundError("this host does not hold that release")
        return found[0]

    @contextmanager
    def bases(self, prefix: str, without: Collection[bytes] = ()) -> Iterator[Bases]:
        """What is here of the prefix, apart from those parts."""
        with ExitStack() as stack:
            with self._lock:
                found = [each for key, each in self._held.items() if each.complete and key.prefix == prefix]
                used = [stack.enter_context(each.in_use()) for each in found if each.key.parts[0] not in without]
            yield Bases(used)

    def add(self, replica: Replica) -> None:
        """Take over a complete one. It stays until a `settle` does not wish for it."""
        with self._lock:
            self._drop(replica.key)
            self._held[replica.key] = replica

    def settle(self, wishes: Mapping[ReplicaKey, Wish]) -> None:
        """Fetch those that are missing, and drop all others."""
        with self._lock:
            for key in (self._held.keys() | self._downloads.keys()) - wishes.keys():
                self._drop(key)
            for key in wishes.keys() - self._held.keys() - self._downloads.keys():
                download = self._downloads[key] = _Fetching(wishes[key])
                threading.Thread(target=self._download, args=(key, download), name="download", daemon=True).start()

    def records(self) -> dict[str, ClusterRecord]:
        with self._lock:
            failed = {key: download.error for key, download in self._downloads.items() if download.error}
            states = {key: (False, error) for key, error in failed.items()}
            states |= {key: (replica.complete, "") for key, replica in self._held.items()}
        return {
            # A replica that tries again takes a new place, at the end of the chain.
            f"{'failed' if error else 'replicas'}/{key.id.hex()}": ClusterRecord(
                replica=ReplicaRecord(
                    address=self._peers.address, id=key.id, parts=key.parts, cut=key.cut_digest, complete=complete,
                    error=error,
                )
            )
            for key, (complete, error) in states.items()
        }  # fmt: skip

    def _drop(self, key: ReplicaKey) -> None:
        replica = self._held.pop(key, None)
        if download := self._downloads.pop(key, None):
            download.cancelled.set()  # its thread withdraws what it was filling
        elif replica:
            replica.withdraw()

    def _download(self, key: ReplicaKey, download: _Fetching) -> None:
        pause = _FIRST_RETRY_SECONDS
        if download.wish.published_here:
            with suppress(TensorholdError):
                if self._recover(key, download):
                    return None
        while not download.cancelled.is_set():
            try:
                return self._fetch(key, download)
            except DeviceLostError as error:
                return stopping.fail(str(error))
            except Exception as error:
                if isinstance(error, WrongHashError):
                    download.wrong_hashes[error.source] += 1
                if str(error) != download.error and not download.cancelled.is_set():
                    fields = {"prefix": key.prefix, "cause": str(error)}
                    log.warning("cannot fetch a release", extra=fields, exc_info=not isinstance(error, TensorholdError))
                download.error = str(error)
            self._on_change()
            download.cancelled.wait(pause)
            pause = min(2 * pause, 2 * self._membership.lease_seconds)
        return None

    def _recover(self, key: ReplicaKey, download: _Fetching) -> bool:
        """After a restart, offer the release again if its prefix is as it was published."""
        with References(self._registry.memory) as references:
            values = self._registry.snapshot(references, prefix=key.prefix)
            replica = snapshots.make_part(self._registry.memory, key.prefix, values, {}, Bases())
        with self._filling(key, download, replica):
            replica.complete = replica.key == key
        return replica.complete

    def _fetch(self, key: ReplicaKey, download: _Fetching) -> None:
        membership, replica = self._membership, Replica(self._registry.memory, key.prefix)
        replica.key = key
        with self._filling(key, download, replica), self.bases(key.prefix) as bases:
            manifests = {part: self._peers.manifest(membership.state, part) for part in key.parts}
            wanted = assembly.lay_out(replica, manifests, download.wish.pool, bases)
            if any(wanted):
                self._join_the_chain(download, replica)
            transfers = [
                PartTransfer(replica, part, shards, bases, membership, self._peers)
                for part, shards in zip(key.parts, wanted, strict=True)
                if shards
            ]
            self._run(transfers, download)
            replica.complete = not download.cancelled.is_set()

    @contextmanager
    def _filling(self, key: ReplicaKey, download: _Fetching, replica: Replica) -> Iterator[None]:
        """The replica stays only if the block completes it, and it is still wished for."""
        try:
            yield
        finally:
            with self._lock:
                if stays := replica.complete and not download.cancelled.is_set():
                    del self._downloads[key]
                    self._held[key] = replica
                elif self._held.get(key) is replica:
                    del self._held[key]
            if not stays:
                replica.withdraw()
            self._on_change()

    def _join_the_chain(self, download: _Fetching, replica: Replica) -> None:
        """etcd's order of registration is that of the chain. Without etcd, it reads from a complete copy."""
        membership, own = self._membership, (self._peers.address, replica.key.id, "")

        def has_a_place() -> bool:
            return any((each.address, each.id, each.error) == own for each in membership.state.replicas)

        with self._lock:
            if download.cancelled.is_set():
                return
            self._held[replica.key] = replica
        self._on_change()
        membership.wait(InternalCaller(), has_a_place, membership.lease_seconds / 4)

    def _run(self, transfers: list[PartTransfer], download: _Fetching) -> None:
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "transfer") as threads:
            running = {threads.submit(transfer.run, download.wrong_hashes) for transfer in transfers}
            try:
                while running and not download.cancelled.is_set():
                    ended, running = wait(running, self._membership.lease_seconds / _LOOKS_A_LEASE, FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
                    for transfer in transfers:
                        transfer.watch()
            finally:
                for transfer in transfers:
                    transfer.cancel()
