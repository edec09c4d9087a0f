"""The parts that were published here, from when they are staged in etcd until they are released or given up.

A part is released only once it has its copies. Of a tag's parts, the host of part 0 judges them and commits them.
"""

import logging
import math
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensorhold._common import limits
from tensorhold._common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    TensorholdError,
    UnavailableError,
    quote,
)
from tensorhold._common.protocol.wire import total_bytes
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster import keeping, releasing, snapshots
from tensorhold_server.cluster.inventory import Inventory
from tensorhold_server.cluster.membership import Membership, before_writing
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.replica import ReplicaKey
from tensorhold_server.cluster.snapshots import ShardRegions
from tensorhold_server.cluster.state import ClusterState, StagedRecord, StagedTag
from tensorhold_server.memory import Allocator
from tensorhold_server.store.value import Value
from tensorhold_server.store.write_locks import Caller

log = logging.getLogger(__name__)

_TAG_SECONDS = 600.0
_OUTCOMES = 4 * limits.RELEASE_PARTS  # that a server remembers
_GIVEN_UP = FailedPreconditionError("its call ended before it was released")


@dataclass(eq=False)
class _StagedPart:
    record: StagedRecord
    expires: float = math.inf
    is_being_judged: bool = False
    failed_keepers: dict[str, str] = field(default_factory=dict)  # with the cause, by name


class Publishing:
    def __init__(
        self,
        memory: Allocator,
        membership: Membership,
        peers: Peers,
        inventory: Inventory,
        lock: threading.RLock,
        on_change: Callable[[], None],
    ) -> None:
        self._memory, self._membership, self._peers, self._inventory = memory, membership, peers, inventory
        self._lock, self._on_change = lock, on_change
        self._staged: dict[bytes, _StagedPart] = {}  # by receipt
        self._outcomes: OrderedDict[bytes, int | TensorholdError] = OrderedDict()

    def publish(
        self, caller: Caller, prefix: str, values: Mapping[str, Value], replicas: int, if_release: int | None
    ) -> int:
        def check(state: ClusterState) -> None:
            caller.check()
            releasing.check_release(state, prefix, if_release)
            self.outcome(staged.record.receipt)

        with before_writing("Nothing was published"):
            releasing.check_release(self._membership.refresh(), prefix, if_release)
            staged = self._stage(caller, StagedRecord(prefix=prefix, count=1, replicas=replicas or 1), values, {})
        try:
            return releasing.commit(self._membership, [staged.record], self._membership.state.revision, check)
        except UnavailableError:
            # etcd may have committed it after all, so it stays until etcd has had time to say.
            staged.expires = time.monotonic() + self._membership.lease_seconds
            raise
        except BaseException:
            self._conclude(staged, _GIVEN_UP)
            raise

    def publish_part(
        self, caller: Caller, prefix: str, values: Mapping[str, Value], regions: ShardRegions, part: pb.Part
    ) -> tuple[bytes, int]:
        """Its receipt, and the release's number if this was the last part."""
        record = StagedRecord(
            prefix=prefix, tag=part.tag, index=part.index, count=part.count, replicas=part.replicas or 1
        )
        with before_writing("Nothing was published"):
            self._membership.refresh()
        self._stage(caller, record, values, regions).expires = time.monotonic() + (part.ttl_seconds or _TAG_SECONDS)

        def is_settled() -> bool:
            tag = self._membership.state.tags.get((prefix, part.tag))
            return record.receipt not in self._staged or bool(tag and not tag.is_finished)

        self._membership.wait_while_connected(caller, is_settled)
        return record.receipt, self.outcome(record.receipt)

    def outcome(self, receipt: bytes) -> int:
        """The release that a part went into, or 0 while it is staged. Raises why it never will."""
        with self._lock:
            outcome = 0 if receipt in self._staged else self._outcomes.get(receipt)
        if outcome is None:
            raise NotFoundError("this server knows of no such part. If it has restarted, publish the part again")
        if isinstance(outcome, TensorholdError):
            raise type(outcome)(str(outcome))
        return outcome

    def missing(self, receipt: bytes) -> str:
        """What a staged part is waiting for."""
        record = staged.record if (staged := self._staged.get(receipt)) else StagedRecord()
        return _missing(self._membership.state.tags.get((record.prefix, record.tag)))

    def advance(self, state: ClusterState) -> list[ReplicaKey]:
        """Take each staged part a step further, and return those that stay. The caller holds the lock."""
        for staged in list(self._staged.values()):
            if number := state.released.get(staged.record.receipt):
                self._conclude(staged, number)
            elif not staged.is_being_judged:
                try:
                    self._advance(state, staged)
                except TensorholdError as error:
                    self._conclude(staged, error)
        return [ReplicaKey(each.record.prefix, (each.record.part.id,)) for each in self._staged.values()]

    def records(self) -> dict[str, pb.ClusterRecord]:
        return {f"staged/{key.hex()}": pb.ClusterRecord(staged=each.record) for key, each in self._staged.items()}

    def _stage(
        self, caller: Caller, record: StagedRecord, values: Mapping[str, Value], regions: ShardRegions
    ) -> _StagedPart:
        """Returns once etcd shows that the part has its copies."""
        membership = self._membership
        record.receipt = secrets.token_bytes(8)
        record.part.keepers.append(membership.name)
        keeping.choose_keepers(membership.state, record, {})  # to refuse it before the work of hashing
        # A replicated shard is in several parts of the tag, and each needs its deltas from the release before.
        tag = membership.state.tags.get((record.prefix, record.tag))
        with self._inventory.bases(
            record.prefix, {each.part.id for each in tag.parts.values()} if tag else ()
        ) as bases:
            replica = snapshots.make_part(self._memory, record.prefix, values, regions, bases)
        record.part.id = replica.key.parts[0]
        record.part.nbytes = total_bytes({tensor.operand.buffer for tensor in replica.tensors.values()})
        with self._lock:
            self._inventory.add(replica)
            staged = self._staged[record.receipt] = _StagedPart(record)

        def is_held() -> bool:
            shown = membership.state.staged.get(record.receipt)
            return bool(self.outcome(record.receipt) or (shown and shown.held))

        try:
            self._on_change()
            membership.wait_while_connected(caller, is_held)
        except BaseException:
            self._conclude(staged, _GIVEN_UP)
            raise
        return staged

    def _advance(self, state: ClusterState, staged: _StagedPart) -> None:
        """Raises why the part will never be released."""
        record, is_steady = staged.record, self._membership.is_steady
        if verdict := state.verdicts.get(record.receipt):
            # The verdict is on part 0, which must therefore stay until the others have seen it.
            if verdict.receipt != record.receipt or len(state.staged.keys() & verdict.refused) == 1:
                raise InvalidArgumentError(verdict.error)
            return
        tag = state.tags.get((record.prefix, record.tag)) if record.receipt in state.staged else None
        if tag and tag.parts[record.index].receipt != record.receipt:
            raise FailedPreconditionError(f"part {record.index} of {quote(record.tag)} was published again")
        if tag and (last := state.last_release(record.prefix).record.release).started > tag.started:
            raise FailedPreconditionError(f"release {last.number} has overtaken {quote(record.tag)}")
        if time.monotonic() > staged.expires and is_steady and not (tag and tag.is_finished):
            raise FailedPreconditionError(f"{quote(record.tag)} expired, since {_missing(tag)}")

        staged.failed_keepers |= state.failures(record.part.id)
        try:
            record.part.keepers[:] = keeping.choose_keepers(state, record, staged.failed_keepers)
        except FailedPreconditionError:
            if is_steady:
                raise
        # This host's own copy is declared in the same breath.
        record.held = len(record.part.keepers) == record.replicas and state.is_kept(
            record.part, besides=record.part.keepers[0]
        )
        if tag and tag.is_finished and tag.parts[0] == record and not record.error:
            staged.is_being_judged = True
            threading.Thread(target=self._judge, args=(staged, tag), name="tag judge", daemon=True).start()

    def _judge(self, staged: _StagedPart, tag: StagedTag) -> None:
        record = staged.record
        try:
            releasing.commit_tag(self._membership, self._peers, tag)
        except InvalidArgumentError as error:
            log.warning("refused a tag", extra={"prefix": record.prefix, "tag": record.tag, "cause": str(error)})
            with self._lock:
                record.error = str(error)
                record.refused.extend(part.receipt for part in tag.parts.values())
        except TensorholdError as error:  # it is judged again for as long as it is finished
            log.debug("cannot release a tag yet", extra={"tag": record.tag, "cause": str(error)})
            time.sleep(self._membership.lease_seconds / 8)
        finally:
            staged.is_being_judged = False
            self._on_change()

    def _conclude(self, staged: _StagedPart, outcome: int | TensorholdError) -> None:
        with self._lock:
            if self._staged.pop(staged.record.receipt, None):
                self._outcomes[staged.record.receipt] = (
                    outcome if isinstance(outcome, int) else outcome.with_traceback(None)
                )
                if len(self._outcomes) > _OUTCOMES:
                    self._outcomes.popitem(last=False)
        self._membership.notify()


def _missing(tag: StagedTag | None) -> str:
    if not (tag and tag.missing):
        return "its parts have yet to be checked and committed"
    return f"of its {tag.count} parts these are not held: {', '.join(map(str, tag.missing[:32]))}"
