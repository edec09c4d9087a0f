"""From a part to a release: stage it, wait for its replicas, and commit the release in etcd.

The commit comes last, so a release has all of its copies from its first moment. Of a tag's parts, the host of part 0
checks that they tile their tensors, and commits them.
"""

import logging
import math
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorhold._common import limits
from tensorhold._common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    TensorholdError,
    UnavailableError,
    VersionConflictError,
    quote,
)
from tensorhold._common.protocol.wire import total_bytes
from tensorhold._common.tensor import shards
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster import assembly, keeping, snapshots
from tensorhold_server.cluster.membership import Membership
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.replica import ReplicaKey
from tensorhold_server.cluster.replicas import Replicas
from tensorhold_server.cluster.snapshots import Places
from tensorhold_server.cluster.state import ClusterState, ReleaseRecord, StagedRecord, StagedTag, release_key
from tensorhold_server.memory import Allocator
from tensorhold_server.store.value import Value
from tensorhold_server.store.write_locks import Caller, InternalCaller

log = logging.getLogger(__name__)

_TAG_SECONDS = 600.0
_HISTORY = 8  # releases whose receipts stay in etcd
_OUTCOMES = 4 * limits.RELEASE_PARTS  # that a server remembers


@dataclass(eq=False)
class _StagedPart:
    record: StagedRecord
    expires: float = math.inf
    is_being_judged: bool = False


def check_release(state: ClusterState, prefix: str, required: int | None) -> None:
    number = state.releases[prefix].number if prefix in state.releases else 0
    if required is not None and number != required:
        found = f"it is at release {number}" if number else "it has no release"
        raise VersionConflictError(f"{found}, and {f'release {required}' if required else 'none'} was required")


class Publishing:
    def __init__(
        self,
        memory: Allocator,
        membership: Membership,
        peers: Peers,
        replicas: Replicas,
        lock: threading.RLock,
        on_change: Callable[[], None],
    ) -> None:
        self._memory, self._membership, self._peers, self._replicas = memory, membership, peers, replicas
        self._lock, self._on_change = lock, on_change
        self._staged: dict[bytes, _StagedPart] = {}  # by receipt
        self._outcomes: OrderedDict[bytes, int | TensorholdError] = OrderedDict()

    def publish(
        self, caller: Caller, prefix: str, values: Mapping[str, Value], replicas: int, if_release: int | None
    ) -> int:
        check_release(self._membership.refresh(), prefix, if_release)
        staged = self._stage(caller, StagedRecord(prefix=prefix, count=1, replicas=replicas or 1), values, {})
        try:
            return self._commit(caller, [staged.record], self._membership.state.revision, if_release)
        except UnavailableError:
            # etcd may have committed it after all, so it stays until etcd has had time to say.
            staged.expires = time.monotonic() + self._membership.lease_seconds
            raise
        except BaseException:
            self._conclude(staged, NotFoundError())
            raise

    def publish_part(
        self, caller: Caller, prefix: str, values: Mapping[str, Value], places: Places, part: pb.Part
    ) -> tuple[bytes, int]:
        """Its receipt, and the release's number if this was the last part."""
        record = StagedRecord(
            prefix=prefix, tag=part.tag, index=part.index, count=part.count, replicas=part.replicas or 1
        )
        self._membership.refresh()
        staged = self._stage(caller, record, values, places)
        with self._lock:
            record.held = True
            staged.expires = time.monotonic() + (part.ttl_seconds or _TAG_SECONDS)
        self._on_change()

        def is_settled() -> bool:
            tag = self._membership.state.tags.get((prefix, part.tag))
            is_unfinished = tag and tag.parts.get(part.index) == record and not tag.is_finished
            return is_unfinished or record.receipt not in self._staged

        self._await(caller, is_settled)
        return record.receipt, self.outcome(record.receipt)

    def unpublish(self, prefix: str) -> None:
        state = self._membership.refresh()
        if prefix not in state.releases:
            raise NotFoundError("it has no release")
        number = state.releases[prefix].number
        while prefix in state.releases and state.releases[prefix].number == number:
            last, _, revision = state.last_release(prefix)
            gone = ReleaseRecord(prefix=prefix, number=number, history=last.release.history)
            state = self._membership.write(release_key(prefix), pb.ClusterRecord(release=gone), revision)

    def outcome(self, receipt: bytes) -> int:
        """The release that a part went into, or 0 while its tag is unfinished. Raises why it never will."""
        with self._lock:
            outcome = 0 if receipt in self._staged else self._outcomes.get(receipt)
        if outcome is None:
            raise NotFoundError("this server knows of no such part. If it has restarted, publish the part again")
        if isinstance(outcome, TensorholdError):
            raise type(outcome)(str(outcome))
        return outcome

    def missing(self, receipt: bytes) -> str:
        """What an unfinished part is waiting for."""
        staged = self._staged.get(receipt)
        return _missing(self._membership.state.tags.get((staged.record.prefix, staged.record.tag)) if staged else None)

    def advance(self, state: ClusterState) -> list[ReplicaKey]:
        """Conclude the parts whose fate is known, and return the others. The caller holds the lock."""
        for staged in list(self._staged.values()):
            record = staged.record
            tag = state.tags.get((record.prefix, record.tag))
            if outcome := state.number_of(record.prefix, record.receipt) or self._failure(state, staged, tag):
                self._conclude(staged, outcome)
            elif tag and tag.is_finished and tag.parts[0] == record and not (staged.is_being_judged or record.error):
                staged.is_being_judged = True
                threading.Thread(target=self._judge, args=(staged, tag), name="tag judge", daemon=True).start()
        return [ReplicaKey(each.record.prefix, (each.record.part.id,)) for each in self._staged.values()]

    def records(self) -> dict[str, pb.ClusterRecord]:
        return {f"staged/{key.hex()}": pb.ClusterRecord(staged=each.record) for key, each in self._staged.items()}

    def _stage(self, caller: Caller, record: StagedRecord, values: Mapping[str, Value], places: Places) -> _StagedPart:
        """Returns once the part has its replicas."""
        membership = self._membership
        record.receipt = secrets.token_bytes(8)
        record.part.keepers.append(membership.address)
        keeping.choose_keepers(membership.state, record)  # to refuse it before the work of hashing
        # A replicated shard is in several parts of the tag, and each needs its deltas from the release before.
        siblings = [each.part.id for each in membership.state.staged if record.tag and each.tag == record.tag]
        with self._replicas.bases(record.prefix, siblings) as bases:
            replica = snapshots.make_part(self._memory, record.prefix, values, places, bases)
        record.part.id = replica.key.parts[0]
        record.part.nbytes = total_bytes({tensor.operand.buffer for tensor in replica.tensors.values()})
        with self._lock:
            self._replicas.add(replica)
            staged = self._staged[record.receipt] = _StagedPart(record)

        def has_its_replicas() -> bool:
            state = membership.state
            self.outcome(record.receipt)
            if (keepers := keeping.choose_keepers(state, record)) != record.part.keepers:
                with self._lock:
                    record.part.keepers[:] = keepers
                self._on_change()
            return record in state.staged and len(state.holders(record.part.id)) >= record.replicas

        try:
            self._on_change()
            self._await(caller, has_its_replicas)
        except BaseException:
            self._conclude(staged, NotFoundError())
            raise
        return staged

    def _await(self, caller: Caller, is_done: Callable[[], object]) -> None:
        """For as long as it takes, unless etcd is away."""
        while not self._membership.wait(caller, is_done, self._membership.lease_seconds):
            self._membership.refresh()

    def _commit(self, caller: Caller, parts: Sequence[StagedRecord], started: int, if_release: int | None) -> int:
        """Each try is conditional on the release before, so one that timed out cannot be made a second time."""
        state, first = self._membership.state, parts[0]
        while not (number := state.number_of(first.prefix, first.receipt)):
            check_release(state, first.prefix, if_release)
            record, _, revision = state.last_release(first.prefix)
            if first.tag and record.release.started > started:
                raise FailedPreconditionError(f"release {record.release.number} has overtaken it")
            number = record.release.number + 1
            receipts = ReleaseRecord.Receipts(number=number, receipts=[part.receipt for part in parts])
            release = ReleaseRecord(
                prefix=first.prefix,
                number=number,
                tag=first.tag,
                replicas=min(part.replicas for part in parts),
                parts=[part.part for part in parts],
                started=started,
                history=[receipts, *record.release.history[: _HISTORY - 1]],
            )
            caller.check()
            state = self._membership.write(release_key(first.prefix), pb.ClusterRecord(release=release), revision)
        return number

    def _judge(self, staged: _StagedPart, tag: StagedTag) -> None:
        parts = [part for _, part in sorted(tag.parts.items())]
        try:
            for part in parts:
                if part.count != tag.count:
                    raise InvalidArgumentError(
                        f"part 0 is one of {tag.count}, and part {part.index} one of {part.count}"
                    )
            manifests = [self._peers.manifest(self._membership.state, part.part.id) for part in parts]
            for tiling in shards.by_tensor(assembly.parse_manifests(manifests)).values():
                shards.check_tiling(tiling)
            self._commit(InternalCaller(), parts, tag.started, None)
        except InvalidArgumentError as error:
            log.warning("refused a tag", extra={"prefix": parts[0].prefix, "tag": parts[0].tag, "cause": str(error)})
            with self._lock:
                staged.record.error = str(error)
                staged.record.refused.extend(part.receipt for part in parts)
        except TensorholdError as error:  # it is judged again for as long as it is finished and has not expired
            log.debug("cannot release a tag yet", extra={"tag": parts[0].tag, "cause": str(error)})
            time.sleep(self._membership.lease_seconds / 8)
        finally:
            staged.is_being_judged = False
            self._on_change()

    def _failure(self, state: ClusterState, staged: _StagedPart, tag: StagedTag | None) -> TensorholdError | None:
        record = staged.record
        if staged.is_being_judged:
            return None
        for verdict in state.staged:
            if record.receipt in verdict.refused:
                # The verdict is on part 0, which must therefore stay until the others have seen it.
                is_last = not any(each.receipt in verdict.refused for each in state.staged if each is not verdict)
                return InvalidArgumentError(verdict.error) if verdict.receipt != record.receipt or is_last else None
        if tag and any(each.receipt == record.receipt for each in state.staged):
            if tag.parts[record.index].receipt != record.receipt:
                return FailedPreconditionError(f"part {record.index} of {quote(record.tag)} was published again")
            if (last := state.last_release(record.prefix).record.release).started > tag.started:
                return FailedPreconditionError(f"release {last.number} has overtaken {quote(record.tag)}")
        if time.monotonic() > staged.expires and self._membership.connected:
            return FailedPreconditionError(f"{quote(record.tag)} expired, since {_missing(tag)}")
        return None

    def _conclude(self, staged: _StagedPart, outcome: int | TensorholdError) -> None:
        with self._lock:
            if self._staged.pop(staged.record.receipt, None):
                self._outcomes[staged.record.receipt] = outcome
                if len(self._outcomes) > _OUTCOMES:
                    self._outcomes.popitem(last=False)
        self._on_change()
        self._membership.notify()


def _missing(tag: StagedTag | None) -> str:
    if not (tag and tag.missing):
        return "its parts could not be checked and committed"
    return f"of its {tag.count} parts these are not held: {', '.join(map(str, tag.missing[:32]))}"
