"""The replicas that this host has, and those that it is fetching."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tensorhold._common.errors import NotFoundError
from tensorhold.v1.cluster_pb2 import ClusterRecord
from tensorhold_server.cluster.assembly import Bases
from tensorhold_server.cluster.download import ReplicaDownload, Wish
from tensorhold_server.cluster.membership import Membership
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.cluster.state import ReplicaRecord
from tensorhold_server.store.registry import Registry


class Inventory:
    def __init__(self, registry: Registry, membership: Membership, peers: Peers, on_change: Callable[[], None]) -> None:
        self._registry, self._membership, self._peers, self._on_change = registry, membership, peers, on_change
        self._lock = threading.Lock()
        self._complete: dict[ReplicaKey, Replica] = {}  # oldest first
        self._downloads: dict[ReplicaKey, ReplicaDownload] = {}

    def complete(self) -> dict[ReplicaKey, Replica]:
        with self._lock:
            return dict(self._complete)

    def error(self, key: ReplicaKey) -> str:
        """Why its last download failed."""
        return download.error if (download := self._downloads.get(key)) else ""

    def by_id(self, replica_id: bytes) -> Replica:
        """It may still be filling."""
        with self._lock:
            readable = [*self._complete.values(), *(each.filling for each in self._downloads.values())]
        for replica in readable:
            if replica and replica.key.id == replica_id:
                return replica
        raise NotFoundError("this host does not hold that release")

    @contextmanager
    def bases(self, prefix: str, without: Collection[bytes] = ()) -> Iterator[Bases]:
        """What is here of the prefix, apart from those parts."""
        with ExitStack() as stack:
            with self._lock:
                found = [each for key, each in self._complete.items() if key.prefix == prefix]
                used = [stack.enter_context(each.in_use()) for each in found if each.key.parts[0] not in without]
            yield Bases(used)

    def add(self, replica: Replica) -> None:
        """Take over a complete one. It stays until a `settle` does not wish for it."""
        with self._lock:
            self._drop(replica.key)
            self._complete[replica.key] = replica

    def settle(self, wishes: Mapping[ReplicaKey, Wish]) -> None:
        """Fetch those that are missing, and drop all others."""
        with self._lock:
            for key in (self._complete.keys() | self._downloads.keys()) - wishes.keys():
                self._drop(key)
            for key in wishes.keys() - self._complete.keys() - self._downloads.keys():
                download = ReplicaDownload(
                    key, wishes[key], self._registry, self._membership, self._peers, self._on_change
                )
                threading.Thread(target=self._run, args=(download,), name="download", daemon=True).start()
                self._downloads[key] = download

    def records(self) -> dict[str, ClusterRecord]:
        """A failure has a key of its own, so that a replica which tries again takes a new place, at the chain's end."""
        records = {}
        with self._lock:
            for key in self._complete:
                records[f"replicas/{key.id.hex()}"] = self._record(key, complete=True)
            for key, download in self._downloads.items():
                if download.filling:
                    records[f"replicas/{key.id.hex()}"] = self._record(key)
                elif download.error:
                    records[f"failed/{key.id.hex()}"] = self._record(key, error=download.error)
        return records

    def _record(self, key: ReplicaKey, *, complete: bool = False, error: str = "") -> ClusterRecord:
        host, address = self._membership.name, self._membership.address
        record = ReplicaRecord(
            host=host, address=address, id=key.id, parts=key.parts, cut=key.cut_id, complete=complete, error=error
        )
        return ClusterRecord(replica=record)

    def _drop(self, key: ReplicaKey) -> None:
        if download := self._downloads.pop(key, None):
            download.cancelled.set()
        if replica := self._complete.pop(key, None):
            replica.withdraw()

    def _run(self, download: ReplicaDownload) -> None:
        if replica := download.run(self.bases):
            with self._lock:
                if download.cancelled.is_set():
                    replica.withdraw()
                else:
                    del self._downloads[download.key]
                    self._complete[download.key] = replica
            self._on_change()
