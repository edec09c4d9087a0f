"""The prefixes that this server follows, and the commit that shows its readers a new release."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from tensorhold._common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    TensorholdError,
    quote,
)
from tensorhold._common.protocol.messages import check_name, check_release_prefix
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.cluster.replicas import Replicas, Wish
from tensorhold_server.cluster.state import ClusterState, parts_of
from tensorhold_server.engine import moves
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import CommitLog
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.value import Attributes, Value

log = logging.getLogger(__name__)

_MOST_FOLLOWS, _MOST_CUT_BYTES = 1024, 256 << 10


@dataclass(eq=False)
class _Follow:
    request: pb.FollowRequest
    release: int = 0  # that readers see
    installed: ReplicaKey | None = None
    # It finishes what it has begun, or it would never catch up with a publisher that is faster than the network.
    incoming: ReplicaKey | None = None
    incoming_release: int = 0  # 0 while that is only staged
    error: str = ""

    @property
    def cut(self) -> bytes:
        return self.request.cut.SerializeToString(deterministic=True)


class Following:
    """Its caller holds the member's lock."""

    def __init__(self, registry: Registry, disk: CommitLog | None, replicas: Replicas) -> None:
        self._registry, self._disk, self._replicas = registry, disk, replicas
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
        into, device = (
            check_release_prefix(request.into or prefix),
            self._registry.memory.pool(request.device).device.name,
        )
        return pb.FollowRequest(prefix=prefix, into=into, device=device, cut=cut if cut.rules else None)

    def add(self, request: pb.FollowRequest) -> bool:
        """Make its prefix read-only. Returns whether it is new."""
        into = request.into
        for other, follow in self._follows.items():
            if follow.request == request:
                return False
            if other.startswith(into) or into.startswith(other):
                # What it follows is left out, since the caller's token may not reach that prefix.
                raise FailedPreconditionError(f"{quote(other)} is followed already, in another way. Unfollow it first")
        if len(self._follows) >= _MOST_FOLLOWS:
            raise FailedPreconditionError(f"a server follows at most {_MOST_FOLLOWS} prefixes")
        with self._registry.write_lock(prefix=into) as lock:
            if own := [name for name, value in lock.group().items() if not value.release]:
                raise FailedPreconditionError(
                    f"a release would replace this server's own tensors, such as {quote(own[0])}. Delete or rename "
                    "them, or follow into another prefix"
                )
            self._registry.followed += (into,)
        self._follows[into] = _Follow(request)
        return True

    def matching(self, prefix: str) -> list[str]:
        """The `into` that is meant: this one, or else each that follows a release of this prefix."""
        found = [prefix] if prefix in self._follows else []
        found = found or [into for into, follow in self._follows.items() if follow.request.prefix == prefix]
        if not found:
            raise NotFoundError("this server does not follow it")
        return found

    def remove(self, into: str) -> None:
        """Its tensors stay, as ordinary ones that are not saved."""
        self._follows.pop(into, None)
        self._registry.followed = tuple(self._follows)

    def remove_all(self) -> None:
        for into in list(self._follows):
            self.remove(into)

    def advance(self, state: ClusterState) -> dict[ReplicaKey, Wish]:
        """Install what has come, and return the replicas that are wanted now."""
        wishes, complete = dict[ReplicaKey, Wish](), self._replicas.complete()
        for follow in self._follows.values():
            _choose_incoming(follow, state, bool(follow.incoming and self._replicas.error(follow.incoming)))
            if follow.incoming in complete and follow.incoming_release:
                self._try_to_install(follow, complete[follow.incoming])
                _choose_incoming(follow, state, bool(follow.error))
            wish = Wish(self._registry.memory.pool(follow.request.device))
            wishes |= {key: wish for key in (follow.installed, follow.incoming) if key}
        return wishes

    def infos(self, state: ClusterState) -> list[pb.FollowInfo]:
        infos = []
        for into, follow in self._follows.items():
            prefix, error = follow.request.prefix, follow.error
            if follow.incoming and follow.incoming_release:
                error = error or self._replicas.error(follow.incoming)
            if (current := state.releases.get(prefix)) and current.number < follow.release:
                error = "it has a later release than etcd knows of, and will not go back. Unfollow and follow it again"
            infos.append(pb.FollowInfo(prefix=prefix, into=into, release=follow.release, error=error))
        return infos

    def _try_to_install(self, follow: _Follow, replica: Replica) -> None:
        try:
            self._install(follow, replica)
        except TensorholdError as error:
            follow.error = str(error)
        else:
            follow.installed, follow.release = follow.incoming, follow.incoming_release
            follow.incoming, follow.error = None, ""
            log.debug("installed a release", extra={"prefix": follow.request.into, "release": follow.release})

    def _install(self, follow: _Follow, replica: Replica) -> None:
        into, pool = follow.request.into, self._registry.memory.pool(follow.request.device)
        with References(self._registry.memory) as references:
            on_device: dict[Buffer, Buffer] = {}  # a replica that was fetched for another reason may lie elsewhere
            values: dict[str, Value | None] = {}
            for name, ((spec, buffer), _, metadata, _) in replica.tensors.items():
                if buffer not in on_device:
                    on_device[buffer] = buffer if buffer.pool is pool else moves.clone(references, buffer, pool)
                attributes = Attributes(metadata, persists=False)
                values[check_name(into + name)] = Value(
                    spec, on_device[buffer], attributes=attributes, release=follow.incoming_release
                )
            with self._registry.write_lock(prefix=into) as lock:
                lock.installs_release = True
                changes: Mapping[str, Value | None] = dict.fromkeys(lock.group()) | values
                if self._disk:
                    self._disk.commit(references, lock, changes)
                else:
                    lock.commit(changes)


def _choose_incoming(follow: _Follow, state: ClusterState, has_failed: bool) -> None:
    """The prefix's release if it is behind. Otherwise one that is staged, to have it by the time it is released."""
    prefix = follow.request.prefix
    if (current := state.releases.get(prefix)) and current.number > follow.release:
        key = ReplicaKey(prefix, parts_of(current), follow.cut)
        if key == follow.incoming or has_failed or not (follow.incoming and follow.incoming_release):
            follow.incoming, follow.incoming_release = key, current.number
    elif has_failed or not (follow.incoming and follow.incoming_release):
        whole = [each for each in state.staged if each.prefix == prefix and each.count == 1]
        follow.incoming = ReplicaKey(prefix, (whole[0].part.id,), follow.cut) if whole else None
        follow.incoming_release = 0
