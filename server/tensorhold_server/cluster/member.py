"""This server as a member of a cluster.

Whenever anything changes, here or in etcd, `_reconcile` works out afresh what the server should hold and declare. So
a missed event, a lost lease, lost keys and a restart need no handling of their own.
"""

import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from tensorhold._common.errors import FailedPreconditionError, NotFoundError, UnavailableError, attempt, quote
from tensorhold._common.protocol import addresses
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.auth.certificates import Certificates, renewable
from tensorhold_server.cluster import keeping, releasing
from tensorhold_server.cluster.download import Wish
from tensorhold_server.cluster.etcd import Etcd
from tensorhold_server.cluster.following import Following
from tensorhold_server.cluster.inventory import Inventory
from tensorhold_server.cluster.membership import Membership, before_writing
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.publishing import Publishing
from tensorhold_server.cluster.replica import ReplicaKey
from tensorhold_server.cluster.sending import Outgoing, Sender
from tensorhold_server.cluster.state import ClusterState, ReleaseRecord, follow_key, parts_of
from tensorhold_server.persistence import CommitLog
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.settings import Settings
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.write_locks import Caller, InternalCaller

log = logging.getLogger(__name__)

_JOIN_SECONDS = 2.0  # for which a start waits for etcd
_HEARTBEATS_A_LEASE = 16
_TICK_SECONDS = 0.5  # between two looks for what has expired


class ClusterMember:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        disk: CommitLog | None,
        instance: str,
        port: int,
        certificates: Certificates | None,
    ) -> None:
        assert settings.cluster is not None
        self.cluster_name, self.address = settings.cluster.name, _advertised(settings, port)
        self.name = settings.host_name or self.address
        lease, self._memory = settings.cluster_lease, registry.memory
        etcd = Etcd(settings.cluster, settings.etcd_password, _etcd_tls(settings), timeout=min(max(lease / 4, 1), 3))
        self.membership = Membership(etcd, instance[:16], self.name, self.address, lease)
        self.peers = Peers(self.address, settings.token, _peer_tls(settings, certificates), timeout=max(lease / 2, 2))
        self._lock = threading.RLock()
        self._alarm = Alarm("cluster", self._reconcile)
        self.inventory = Inventory(registry, self.membership, self.peers, self._changed)
        self.publishing = Publishing(
            self._memory, self.membership, self.peers, self.inventory, self._lock, self._changed
        )
        self._following = Following(registry, disk, self.inventory, self._lock, self.membership.notify)
        self._kept: set[ReplicaKey] = set()
        self._open_parts: Counter[bytes] = Counter()
        self._has_resumed = self._had_twin = False
        for prefix in settings.follow:
            with attempt("follow", prefix):
                request = self._following.checked(pb.FollowRequest(prefix=prefix))
                self._following.add(InternalCaller(), request, saved=False)

    def join(self) -> None:
        """It carries on without etcd, and joins when that answers."""
        self.membership.wakers.add(self._changed)
        self._reconcile()
        self.membership.start()
        self.membership.wait(InternalCaller(), self._has_joined, _JOIN_SECONDS)

    def leave(self) -> None:
        self.membership.close()
        with self._lock:
            self._following.stop()
            self.inventory.settle({})

    def follow(self, caller: Caller, request: pb.FollowRequest) -> None:
        request = self._following.checked(request)
        self._before_changing_follows("Nothing was followed")
        is_new = self._following.add(caller, request, saved=True)
        try:
            self._declare(caller)
        except UnavailableError:
            if is_new:
                self._following.remove(InternalCaller(), request.into)
            raise

    def unfollow(self, caller: Caller, prefix: str, may_write: Callable[[str], bool]) -> None:
        self._before_changing_follows("Nothing was unfollowed")
        if not (matching := list(filter(may_write, self._following.matching(prefix)))):
            raise NotFoundError("this server does not follow it")
        for into in matching:
            self._following.remove(caller, into)
        self._declare(caller)

    def unpublish(self, prefix: str) -> None:
        releasing.withdraw(self.membership, prefix)

    def send(self, request: pb.FetchShardsRequest) -> Iterator[Outgoing]:
        with self.inventory.by_id(request.replica).in_use() as replica:
            yield from Sender(replica, self.membership.lease_seconds / _HEARTBEATS_A_LEASE).responses(request)

    @contextmanager
    def opened(self, caller: Caller, prefix: str) -> Iterator[ReleaseRecord]:
        """The prefix's release. Its keepers hold it until the block ends, even if another replaces it."""
        while True:
            release = self.membership.refresh().available(prefix)
            parts = Counter(parts_of(release))
            with self._lock:
                self._open_parts += parts
            try:
                self._declare(caller)
                # Keepers see etcd's changes in order, so if it is still the latest, none has dropped it.
                if self.membership.state.releases.get(prefix) == release:
                    yield release
                    return
            finally:
                with self._lock:
                    self._open_parts -= parts
                self._changed()

    def _changed(self) -> None:
        self._alarm.by(0)

    def _has_joined(self) -> bool:
        with self._lock:
            is_ready = self._has_resumed and self._following.has_started()
        return is_ready and self.membership.connected and self.membership.is_declared()

    def _before_changing_follows(self, outcome: str) -> None:
        with before_writing(outcome):
            state = self.membership.refresh()
        if self._shares_its_name(state):
            raise FailedPreconditionError(
                f"another server is named {quote(self.name)} too, so this one cannot save its follows. "
                "Give each its own --host-name"
            )
        self._resume_follows(state)

    def _shares_its_name(self, state: ClusterState) -> bool:
        return sum(record.host.info.name == self.name for record in state.under("members/").values()) > 1

    def _declare(self, caller: Caller) -> None:
        """Return once the other servers can see what has just changed here."""
        self._reconcile()
        self.membership.wait_while_connected(caller, self.membership.is_declared)

    def _reconcile(self) -> None:
        with self._lock:
            if self.membership.closed:
                return
            state, host = self.membership.state, self._memory.host
            self._resume_follows(state)
            kept = dict.fromkeys(self.publishing.advance(state), Wish(host)) | keeping.kept_here(state, self.name, host)
            superseded = (self._kept & self.inventory.complete().keys()) - kept.keys()
            kept |= dict.fromkeys(
                keeping.still_read(state, superseded) if self.membership.is_steady else superseded, Wish(host)
            )
            self._kept = set(kept)
            self.inventory.settle(kept | self._following.advance(state))
            self._drop_spent_deltas(state)
            self._warn_of_a_twin(state)
            self.peers.forget_all_but(state)
            info = pb.HostInfo(name=self.name, address=self.address, follows=self._following.infos())
            own = pb.ClusterRecord(host=pb.ClusterRecord.Host(info=info, open_parts=sorted(self._open_parts)))
            # Two servers of one name share the keys of their follows, and would undo each other's for ever.
            follows = self._following.saved() if self._has_resumed and not self._shares_its_name(state) else None
            self.membership.declare({"host": own} | self.inventory.records() | self.publishing.records(), follows)
        self._alarm.within(_TICK_SECONDS)

    def _resume_follows(self, state: ClusterState) -> None:
        with self._lock:
            if state.revision and not self._has_resumed:
                for record in state.under(follow_key(self.name, "")).values():
                    self._following.resume(record.follow)
                self._has_resumed = True

    def _drop_spent_deltas(self, state: ClusterState) -> None:
        """Once every follower and keeper has the release, its deltas only take memory."""
        for key, replica in self.inventory.complete().items():
            if replica.has_deltas and (release := state.releases.get(key.prefix)):
                own = set(key.parts)
                parts = [part for part in release.parts if part.id in own]
                awaited = {keeper for part in parts for keeper in set(part.keepers) - state.holders(part.id).keys()}
                awaited.update(name for name, follow in state.followers(key.prefix) if state.lag(follow))
                if parts and awaited.isdisjoint(state.hosts):
                    replica.drop_deltas()

    def _warn_of_a_twin(self, state: ClusterState) -> None:
        has_twin = len(self.membership.namesakes(state)) > 1
        if has_twin and not self._had_twin:
            log.error("another server has this address or name too: give each its own", extra={"address": self.address})
        self._had_twin = has_twin


def _advertised(settings: Settings, port: int) -> str:
    host, named_port = addresses.split_address(settings.advertise or settings.listen)
    return addresses.join_address(socket.gethostname() if host in ("0.0.0.0", "::") else host, named_port or port)


def _etcd_tls(settings: Settings) -> Callable[[], grpc.ChannelCredentials] | None:
    if not (settings.cluster and settings.cluster.tls):
        return None
    files = list(map(renewable, (settings.etcd_ca, settings.etcd_key, settings.etcd_cert)))
    return lambda: grpc.ssl_channel_credentials(*(read() for read in files))


def _peer_tls(settings: Settings, certificates: Certificates | None) -> Callable[[], grpc.ChannelCredentials] | None:
    """The other servers are taken to be set up as this one is. Each connection shows the certificate of its time."""
    authority = renewable(settings.cluster_ca)
    return (lambda: certificates.client_credentials(authority())) if certificates else None
