"""What etcd held at one revision, and the questions that are asked of it.

Under the cluster's root, each value is a ClusterRecord:

    releases/PREFIX            the prefix's latest release
    follows/HOST/INTO          what a server follows, for its next start
    members/INSTANCE/...       under a running server's lease: itself, its replicas and its staged parts
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tensorhold._common.errors import FailedPreconditionError, NotFoundError
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.etcd import KeyValue

ReplicaRecord: TypeAlias = pb.ClusterRecord.Replica
StagedRecord: TypeAlias = pb.ClusterRecord.Staged
ReleaseRecord: TypeAlias = pb.ClusterRecord.Release


class Revised(NamedTuple):
    record: pb.ClusterRecord
    created: int
    modified: int


@dataclass(frozen=True)
class StagedTag:
    """The staged parts of one tag, by index. Of a part that was sent twice, only the later is here."""

    parts: dict[int, StagedRecord]
    started: int  # the revision of the first

    @cached_property
    def count(self) -> int:
        return self.parts[min(self.parts)].count

    @cached_property
    def missing(self) -> list[int]:
        return [index for index in range(self.count) if not (index in self.parts and self.parts[index].held)]

    @cached_property
    def is_finished(self) -> bool:
        """Whether waiting for more parts cannot change its fate."""
        return not self.missing or (0 in self.parts and any(each.count != self.count for each in self.parts.values()))


def release_key(prefix: str) -> str:
    return f"releases/{prefix}"


def follow_key(host: str, into: str) -> str:
    return f"follows/{host}/{into}"


def parts_of(release: ReleaseRecord) -> tuple[bytes, ...]:
    return tuple(part.id for part in release.parts)


class ClusterState:
    """Never changed: a later revision is another one."""

    def __init__(self, revision: int = 0, entries: Mapping[str, Revised] = {}) -> None:
        self.revision, self.entries = revision, entries

    def after(self, revision: int, changes: Iterable[KeyValue]) -> "ClusterState":
        entries = dict(self.entries)
        for key, value, created, modified in changes:
            if value is None:
                entries.pop(key, None)
            else:
                entries[key] = Revised(pb.ClusterRecord.FromString(value), created, modified)
        return ClusterState(revision, entries)

    def under(self, prefix: str) -> dict[str, pb.ClusterRecord]:
        return {key: entry.record for key, entry in self.entries.items() if key.startswith(prefix)}

    @cached_property
    def hosts(self) -> dict[str, pb.ClusterRecord.Host]:
        return {host.info.name: host for host in self._records("host")}

    @cached_property
    def staged(self) -> dict[bytes, StagedRecord]:
        """By receipt, oldest first. A part that has been released is left out, though its host has yet to remove it."""
        return {each.receipt: each for each in self._records("staged") if each.receipt not in self.released}

    @cached_property
    def released(self) -> dict[bytes, int]:
        """The number of the release that each recent part went into, by receipt."""
        history = (each for release in self._records("release") for each in release.history)
        return {receipt: each.number for each in history for receipt in each.receipts}

    @cached_property
    def verdicts(self) -> dict[bytes, StagedRecord]:
        """By the receipt of each part that has been refused: part 0 of its tag, which says why."""
        return {receipt: each for each in self.staged.values() for receipt in each.refused}

    @cached_property
    def releases(self) -> dict[str, ReleaseRecord]:
        """By prefix, without those that were unpublished."""
        return {release.prefix: release for release in self._records("release") if release.parts}

    @cached_property
    def tags(self) -> dict[tuple[str, str], StagedTag]:
        """By prefix and tag."""
        tags: dict[tuple[str, str], StagedTag] = {}
        for record, created, _ in self._in_order:
            if (staged := record.staged).tag and staged.receipt in self.staged:
                tags.setdefault((staged.prefix, staged.tag), StagedTag({}, created)).parts[staged.index] = staged
        return tags

    def last_release(self, prefix: str) -> Revised:
        """Also one that was unpublished. If there has been none, it is empty, at revision 0."""
        return self.entries.get(release_key(prefix)) or Revised(pb.ClusterRecord(), 0, 0)

    def stamp_of(self, prefix: str, number: int) -> int:
        """That release's, or if it is too old to be remembered, that of a later one."""
        history = self.last_release(prefix).record.release.history
        if not (stamps := [each.stamp for each in history if each.number >= number]):
            raise NotFoundError(f"it has had no release {number}")
        return min(stamps)

    def sources(self, part: bytes) -> list[ReplicaRecord]:
        """The replicas that have or will have some of the part, in the order of the chain."""
        return [each for each in self._replicas.get(part, ()) if not each.error]

    def holders(self, part: bytes) -> dict[str, ReplicaRecord]:
        """The live hosts that hold all of the part, by name."""
        return {each.host: each for each in self._replicas.get(part, ()) if each.complete and not each.cut}

    def failures(self, part: bytes) -> dict[str, str]:
        """Why hosts have failed to fetch all of the part, by name."""
        return {each.host: each.error for each in self._replicas.get(part, ()) if each.error and not each.cut}

    def is_kept(self, part: pb.ClusterRecord.KeptPart, besides: str = "") -> bool:
        """Whether all of its keepers hold it. Any other holder may be about to drop it."""
        return self.holders(part.id).keys() >= set(part.keepers) - {besides}

    def available(self, prefix: str) -> ReleaseRecord:
        """The prefix's release, if all of it can still be had."""
        if (release := self.releases.get(prefix)) is None:
            raise NotFoundError("it has no release")
        for index, part in enumerate(release.parts):
            if not self.holders(part.id):
                which = f"part {index} of " if release.tag else ""
                raise FailedPreconditionError(
                    f"every copy of {which}release {release.number} is lost. Publish it again"
                )
        return release

    def followers(self, prefix: str) -> list[tuple[str, pb.FollowInfo]]:
        """Each with its host's name."""
        hosts = self.hosts.items()
        return [(name, each) for name, host in hosts for each in host.info.follows if each.prefix == prefix]

    def describe(self, release: ReleaseRecord) -> pb.ReleaseInfo:
        parts = [
            pb.PartInfo(id=part.id, nbytes=part.nbytes, hosts=[each.address for each in self.holders(part.id).values()])
            for part in release.parts
        ]
        return pb.ReleaseInfo(
            prefix=release.prefix, number=release.number, tag=release.tag, replicas=release.replicas, parts=parts
        )

    def lag(self, follow: pb.FollowInfo) -> int:
        """How many releases it is behind. One that has none yet is one behind."""
        if (release := self.releases.get(follow.prefix)) is None or follow.stamp >= release.stamp:
            return 0
        return max(release.number - follow.release, 1) if follow.release else 1

    @cached_property
    def _replicas(self) -> dict[bytes, list[ReplicaRecord]]:
        by_part: dict[bytes, list[ReplicaRecord]] = {}
        for replica in self._records("replica"):
            for part in set(replica.parts):
                by_part.setdefault(part, []).append(replica)
        return by_part

    @cached_property
    def _in_order(self) -> list[Revised]:
        return sorted(self.entries.values(), key=lambda entry: entry.created)

    def _records(self, kind: Any) -> list[Any]:
        return [getattr(entry.record, kind) for entry in self._in_order if entry.record.HasField(kind)]
