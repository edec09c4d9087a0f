"""The prefixes that this server follows, and the commit that shows its readers a new release."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, TensorholdError, quote
from tensorhold._common.protocol.messages import check_name, check_release_prefix
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.download import Wish
from tensorhold_server.cluster.inventory import Inventory
from tensorhold_server.cluster.replica import Replica, ReplicaKey
from tensorhold_server.cluster.state import ClusterState, parts_of
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.engine import moves
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import CommitLog
from tensorhold_server.process import stopping
from tensorhold_server.store.registry import Registry, WriteLock
from tensorhold_server.store.value import Attributes, Value
from tensorhold_server.store.write_locks import Caller

log = logging.getLogger(__name__)

_MOST_FOLLOWS, _MOST_CUT_BYTES = 256, 256 << 10  # so that a host's record fits a value in etcd
_RETRY_SECONDS = 0.5


class _Candidate(NamedTuple):
    """A release as one follow takes it. Its number and stamp are 0 while it is only staged."""

    key: ReplicaKey
    number: int = 0
    stamp: int = 0


@dataclass(eq=False)
class _Follow:
    request: pb.FollowRequest
    saved: pb.FollowRequest | None = None  # what etcd has for the next start. --follow overrides it, and leaves it
    has_prefix: bool = False  # once it has made that read-only
    installed: _Candidate | None = None  # what readers see
    incoming: _Candidate | None = None
    error: str = ""  # of the last try to take the prefix over, or to install
    is_writing: bool = False
    retry_at: float = 0


class Following:
    """A follow writes its prefix on a thread of its own, so that one which is slow delays no other.

    `lock` is the member's. The caller holds it, except for `checked`, `add`, `matching` and `remove`.
    """

    def __init__(
        self,
        registry: Registry,
        disk: CommitLog | None,
        inventory: Inventory,
        lock: threading.RLock,
        on_change: Callable[[], None],
    ) -> None:
        self._registry, self._disk, self._inventory = registry, disk, inventory
        self._lock, self._on_change = lock, on_change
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

    def add(self, caller: Caller, request: pb.FollowRequest, *, saved: bool) -> bool:
        """Returns whether it is new."""
        with self._registry.write_lock(prefix=request.into, caller=caller) as lock, self._lock:
            known = self._follows.get(request.into)
            if not known and len(self._follows) >= _MOST_FOLLOWS:
                raise FailedPreconditionError(f"a server follows at most {_MOST_FOLLOWS} prefixes")
            follow = known if known and known.request == request else _Follow(request)
            self._take_over(follow, lock)
            self._follows[request.into], follow.saved = follow, request if saved else None
        return not known

    def resume(self, request: pb.FollowRequest) -> None:
        """Go on with a follow from before a restart. If it cannot start, it shows its error and keeps trying."""
        self._follows.setdefault(request.into, _Follow(request)).saved = request

    def has_started(self) -> bool:
        """Whether each follow has tried to make its prefix read-only."""
        return all(follow.has_prefix or follow.error for follow in self._follows.values())

    def saved(self) -> list[pb.FollowRequest]:
        return [follow.saved for follow in self._follows.values() if follow.saved]

    def matching(self, prefix: str) -> list[str]:
        """The `into` that is meant: this one, or else each that follows a release of this prefix."""
        with self._lock:
            if prefix in self._follows:
                return [prefix]
            return [into for into, follow in self._follows.items() if follow.request.prefix == prefix]

    def remove(self, caller: Caller, into: str) -> None:
        """Its tensors stay, as ordinary ones that are not saved. No release is committed after this."""
        with self._registry.write_lock(prefix=into, caller=caller), self._lock:
            self._follows.pop(into, None)
            self._registry.followed = tuple(each for each in self._registry.followed if each != into)

    def stop(self) -> None:
        """Begin no more commits. The prefixes stay read-only."""
        self._follows = {}

    def advance(self, state: ClusterState) -> dict[ReplicaKey, Wish]:
        """Start to install what has come, and return the replicas that are wanted now."""
        wishes, complete = dict[ReplicaKey, Wish](), self._inventory.complete()
        for follow in self._follows.values():
            if not follow.is_writing:
                self._advance(follow, state, complete)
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

    def _advance(self, follow: _Follow, state: ClusterState, complete: Mapping[ReplicaKey, Replica]) -> None:
        if follow.has_prefix and (incoming := self._next(follow, state)) != follow.incoming:
            follow.incoming, follow.error, follow.retry_at = incoming, "", 0
        replica = complete.get(follow.incoming.key) if follow.incoming and follow.incoming.stamp else None
        if (replica or not follow.has_prefix) and time.monotonic() >= follow.retry_at:
            stack = ExitStack()
            if replica:  # it may be withdrawn as soon as the lock is released
                stack.enter_context(replica.in_use())
            try:
                threading.Thread(target=self._write, args=(follow, replica, stack), name="follow", daemon=True).start()
                follow.is_writing = True
            except RuntimeError as error:  # the system has no thread to spare
                stack.close()
                follow.error, follow.retry_at = str(error), time.monotonic() + _RETRY_SECONDS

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

    def _write(self, follow: _Follow, replica: Replica | None, stack: ExitStack) -> None:
        """Take the prefix over, and install the incoming release's replica if there is one."""
        into, incoming = follow.request.into, follow.incoming
        try:
            with stack, References(self._registry.memory) as references:
                self.checked(follow.request)  # a server that has restarted may lack the device
                values = self._values(references, follow, replica, incoming.number) if replica and incoming else {}
                with self._registry.write_lock(prefix=into) as lock:
                    with self._lock:
                        if self._follows.get(into) is not follow:
                            return
                        self._take_over(follow, lock)
                    if replica:
                        self._commit(references, lock, values)
                        with self._lock:
                            follow.installed, follow.incoming, follow.error = incoming, None, ""
        except DeviceLostError as error:
            stopping.fail(str(error))
        except Exception as error:
            if not isinstance(error, TensorholdError):
                log.exception("cannot install a release", extra={"prefix": into})
            follow.error, follow.retry_at = str(error), time.monotonic() + _RETRY_SECONDS
        finally:
            with self._lock:
                follow.is_writing = False
            self._on_change()

    def _take_over(self, follow: _Follow, lock: WriteLock) -> None:
        """Make the prefix read-only, unless this follow has done so."""
        if follow.has_prefix:
            return
        into = follow.request.into
        for other in self._registry.followed:
            if other.startswith(into) or into.startswith(other):
                # What it follows is left out, since the caller's token may not reach that prefix.
                raise FailedPreconditionError(f"{quote(other)} is followed already, in another way. Unfollow it first")
        if own := next((name for name, value in lock.group().items() if not value.release), None):
            raise FailedPreconditionError(
                f"a release would replace this server's own tensors, such as {quote(own)}. Delete or rename them, "
                "or follow into another prefix"
            )
        self._registry.followed += (into,)
        follow.has_prefix, follow.error = True, ""

    def _values(self, references: References, follow: _Follow, replica: Replica, number: int) -> dict[str, Value]:
        into, pool = follow.request.into, self._registry.memory.pool(follow.request.device)
        on_device: dict[Buffer, Buffer] = {}  # a replica that was fetched for another reason may lie elsewhere
        values: dict[str, Value] = {}
        for name, tensor in replica.tensors.items():
            spec, buffer = tensor.operand
            if buffer not in on_device:
                on_device[buffer] = buffer if buffer.pool is pool else moves.clone(references, buffer, pool)
            attributes = Attributes(tensor.metadata, persists=False)
            values[check_name(into + name)] = Value(spec, on_device[buffer], attributes=attributes, release=number)
        return values

    def _commit(self, references: References, lock: WriteLock, values: Mapping[str, Value]) -> None:
        lock.installs_release = True
        changes: Mapping[str, Value | None] = {**dict.fromkeys(lock.group()), **values}
        if self._disk:
            self._disk.commit(references, lock, changes)
        else:
            lock.commit(changes)
