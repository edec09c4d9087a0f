"""The transactions that make and withdraw a release."""

import time
from collections.abc import Callable, Sequence

from tensorhold._common import limits
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, VersionConflictError
from tensorhold._common.tensor import shards
from tensorhold.v1.cluster_pb2 import ClusterRecord
from tensorhold_server.cluster import assembly
from tensorhold_server.cluster.membership import Membership, before_writing
from tensorhold_server.cluster.peers import Peers
from tensorhold_server.cluster.state import ClusterState, ReleaseRecord, StagedRecord, StagedTag, release_key

_HISTORY_RELEASES, _HISTORY_RECEIPTS = 256, 4 * limits.RELEASE_PARTS  # the most that a release's record keeps


def check_release(state: ClusterState, prefix: str, required: int | None) -> None:
    """Enforce an `if_release`."""
    number = state.releases[prefix].number if prefix in state.releases else 0
    if required is not None and number != required:
        found = f"it is at release {number}" if number else "it has no release"
        raise VersionConflictError(f"{found}, and {f'release {required}' if required else 'none'} was required")


def commit(
    membership: Membership, parts: Sequence[StagedRecord], started: int, check: Callable[[ClusterState], None]
) -> int:
    """Make the parts their prefix's next release, unless `check` raises. Returns its number.

    Each try is conditional on the release before, so one that timed out but succeeded is not made a second time.
    """
    state, first = membership.state, parts[0]
    while not (number := state.released.get(first.receipt, 0)):
        check(state)
        record, _, revision = state.last_release(first.prefix)
        last = record.release
        release = ReleaseRecord(
            prefix=first.prefix,
            number=last.number + 1,
            stamp=max(last.stamp + 1, time.time_ns() // 1000),
            tag=first.tag,
            replicas=min(part.replicas for part in parts),
            parts=[part.part for part in parts],
            started=started,
        )
        release.history.add(number=release.number, stamp=release.stamp, receipts=[part.receipt for part in parts])
        room = _HISTORY_RECEIPTS - len(parts)
        for earlier in last.history[: _HISTORY_RELEASES - 1]:
            if (room := room - len(earlier.receipts)) >= 0:
                release.history.append(earlier)
        state = membership.write(release_key(first.prefix), ClusterRecord(release=release), revision)
    return number


def commit_tag(membership: Membership, peers: Peers, tag: StagedTag) -> None:
    """Raises InvalidArgumentError if its parts can make no release, and other errors if they cannot yet."""
    parts = [part for _, part in sorted(tag.parts.items())]
    prefix = parts[0].prefix
    for part in parts:
        if part.count != tag.count:
            raise InvalidArgumentError(f"part 0 is one of {tag.count}, and part {part.index} one of {part.count}")
    manifests = [peers.manifest(membership.state, part.part.id) for part in parts]
    if not (tilings := shards.by_tensor(assembly.parse_manifests(manifests))):
        raise InvalidArgumentError("none of its parts has a tensor")
    for tiling in tilings.values():
        shards.check_tiling(tiling)

    def is_as_it_was(state: ClusterState) -> None:
        now = state.tags.get((prefix, parts[0].tag))
        if not (now and now.parts == tag.parts and all(state.is_kept(part.part) for part in parts)):
            raise FailedPreconditionError("its parts have changed meanwhile")
        if state.last_release(prefix).record.release.started > tag.started:
            raise FailedPreconditionError("a later tag has overtaken it")

    membership.refresh()
    commit(membership, parts, tag.started, is_as_it_was)


def withdraw(membership: Membership, prefix: str) -> None:
    with before_writing("Nothing was withdrawn"):
        state = membership.refresh()
    if prefix not in state.releases:
        raise NotFoundError("it has no release")
    number = state.releases[prefix].number
    while prefix in state.releases and state.releases[prefix].number == number:
        last, _, revision = state.last_release(prefix)
        gone = ReleaseRecord(prefix=prefix, number=number, stamp=last.release.stamp, history=last.release.history)
        state = membership.write(release_key(prefix), ClusterRecord(release=gone), revision)
