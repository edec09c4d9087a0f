"""The prefixes that this server follows, and the commit that shows its readers a new release."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, TensorholdError, quote
from tensorhold._common.protocol.messages import check_name, check_release_prefix
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.download import Wish
from tensorhold_server.cluster.inventory import Inventory
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.cluster.state import ClusterState, parts_of
from tensorhold_server.engine import moves
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import CommitLog
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.value import Attributes, Value

log = logging.getLogger(__name__)

_MOST_FOLLOWS, _MOST_CUT_BYTES = 256, 256 << 10  # so that a host's record fits a value in etcd


class _Candidate(NamedTuple):
    """A release as one follow takes it. Its number and stamp are 0 while it is only staged."""

    key: ReplicaKey
    number: int = 0
    stamp: int = 0


@dataclass(eq=False)
class _Follow:
    request: pb.FollowRequest
    installed: _Candidate | None = None  # what readers see
    incoming: _Candidate | None = None
    error: str = ""  # of the last try to take the prefix over, or to install


class Following:
    """Its caller holds the member's lock."""

    def __init__(self, registry: Registry, disk: CommitLog | None, inventory: Inventory) -> None:
        self._registry, self._disk, self._inventory = registry, disk, inventory
        self._follows: dict[str, _Follow] = {}  # by `into`

    def checked(self, request: pb.FollowRequest) -> pb.FollowRequest:
        """The request with its defaults filled in, so that two that mean the same are equal."""
        prefix, cut = check_release_prefix(request.prefix), request.cut
        if cut.rules and cut.rank >= cut.ranks:
            raise InvalidArgumentError(
                f"a split needs ranks, and a rank below that, not rank {cut.rank} of {cut.ranks}"
            )
        if cut.ranks and not cut.rules:
            raise InvalidArgumentError("rank and ranks go with a split, which says along which axes to cut")
        if cut.ByteSize() > _MOST_CUT_BYTES:
            raise InvalidArgumentError(f"a split has at most {_MOST_CUT_BYTES} bytes: use patterns with *")
        into, pool = check_release_prefix(request.into or prefix), self._registry.memory.pool(request.device)
        return pb.FollowRequest(prefix=prefix, into=into, device=pool.device.name, cut=cut if cut.rules else None)

    def add(self, request: pb.FollowRequest) -> bool:
        """Returns whether it is new."""
        if (follow := self._follows.get(request.into)) and follow.request == request and not follow.error:
            return False
        if len(self._follows) >= _MOST_FOLLOWS:
            raise FailedPreconditionError(f"a server follows at most {_MOST_FOLLOWS} prefixes")
        if not (follow and follow.request == request and request.into in self._registry.followed):
            self._take_over(request)
            self._follows[request.into] = _Follow(request)
        return follow is None

    def resume(self, request: pb.FollowRequest) -> None:
        """Go on with a follow from before a restart. If it cannot start, it shows its error and keeps trying."""
        self._follows.setdefault(request.into, _Follow(request))

    def matching(self, prefix: str) -> list[str]:
        """The `into` that is meant: this one, or else each that follows a release of this prefix."""
        if prefix in self._follows:
            return [prefix]
        return [into for into, follow in self._follows.items() if follow.request.prefix == prefix]

    def remove(self, into: str) -> None:
        """Its tensors stay, as ordinary ones that are not saved."""
        self._follows.pop(into, None)
        self._registry.followed = tuple(each for each in self._registry.followed if each != into)

    def remove_all(self) -> None:
        self._follows, self._registry.followed = {}, ()

    def advance(self, state: ClusterState) -> dict[ReplicaKey, Wish]:
        """Install what has come, and return the replicas that are wanted now."""
        wishes, complete = dict[ReplicaKey, Wish](), self._inventory.complete()
        for into, follow in self._follows.items():
            try:
                if into not in self._registry.followed:
                    self._take_over(self.checked(follow.request))
                follow.incoming = self._next(follow, state)
                if (incoming := follow.incoming) and incoming.stamp and incoming.key in complete:
                    self._install(follow, complete[incoming.key], incoming.number)
                    follow.installed, follow.incoming = incoming, None
                    follow.incoming = self._next(follow, state)
                follow.error = ""
            except TensorholdError as error:
                follow.error = str(error)
            for candidate in filter(None, (follow.installed, follow.incoming)):
                wishes[candidate.key] = Wish(self._registry.memory.pool(follow.request.device))
        return wishes

    def infos(self) -> list[pb.FollowInfo]:
        infos = []
        for into, follow in self._follows.items():
            info = pb.FollowInfo(prefix=follow.request.prefix, into=into, error=follow.error)
            if installed := follow.installed:
                info.release, info.stamp = installed.number, installed.stamp
            if (incoming := follow.incoming) and incoming.stamp:
                info.error, info.incoming_stamp = follow.error or self._inventory.error(incoming.key), incoming.stamp
            infos.append(info)
        return infos

    def _take_over(self, request: pb.FollowRequest) -> None:
        """Make the prefix read-only."""
        into = request.into
        for other in self._registry.followed:
            if other.startswith(into) or into.startswith(other):
                # What it follows is left out, since the caller's token may not reach that prefix.
                raise FailedPreconditionError(f"{quote(other)} is followed already, in another way. Unfollow it first")
        with self._registry.write_lock(prefix=into) as lock:
            if own := next((name for name, value in lock.group().items() if not value.release), None):
                raise FailedPreconditionError(
                    f"a release would replace this server's own tensors, such as {quote(own)}. Delete or rename them, "
                    "or follow into another prefix"
                )
            self._registry.followed += (into,)

    def _next(self, follow: _Follow, state: ClusterState) -> _Candidate | None:
        """What to fetch: the prefix's release, or else one that is staged, so as to have it when it is released."""
        # It finishes what it has begun, or it would never catch up with a publisher that is faster than the network.
        if (begun := follow.incoming) and begun.stamp and not (follow.error or self._inventory.error(begun.key)):
            return begun
        prefix, cut = follow.request.prefix, follow.request.cut.SerializeToString(deterministic=True)
        current = state.releases.get(prefix)
        if current and current.stamp > (follow.installed.stamp if follow.installed else 0):
            return _Candidate(ReplicaKey(prefix, parts_of(current), cut), current.number, current.stamp)
        staged = next((each for each in state.staged.values() if each.prefix == prefix and each.count == 1), None)
        return _Candidate(ReplicaKey(prefix, (staged.part.id,), cut)) if staged else None

    def _install(self, follow: _Follow, replica: Replica, number: int) -> None:
        into, pool = follow.request.into, self._registry.memory.pool(follow.request.device)
        with References(self._registry.memory) as references:
            on_device: dict[Buffer, Buffer] = {}  # a replica that was fetched for another reason may lie elsewhere
            values: dict[str, Value | None] = {}
            for name, tensor in replica.tensors.items():
                spec, buffer = tensor.operand
                if buffer not in on_device:
                    on_device[buffer] = buffer if buffer.pool is pool else moves.clone(references, buffer, pool)
                attributes = Attributes(tensor.metadata, persists=False)
                values[check_name(into + name)] = Value(spec, on_device[buffer], attributes=attributes, release=number)
            with self._registry.write_lock(prefix=into) as lock:
                lock.installs_release = True
                changes: Mapping[str, Value | None] = dict.fromkeys(lock.group()) | values
                if self._disk:
                    self._disk.commit(references, lock, changes)
                else:
                    lock.commit(changes)
        log.debug("installed a release", extra={"prefix": into, "release": number})
