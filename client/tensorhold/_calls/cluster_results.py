"""What `Store.cluster` returns."""

from dataclasses import dataclass

from tensorhold.v1 import cluster_pb2 as pb


@dataclass(frozen=True, slots=True)
class FollowInfo:
    """A prefix that a host follows. `release` is the one that its readers see, and `error` is why it has no later."""

    prefix: str
    into: str
    release: int | None
    lag: int
    error: str | None


@dataclass(frozen=True, slots=True)
class HostInfo:
    """A live server of the cluster. Its `name` is its address, unless it was given a `--host-name`."""

    address: str
    follows: list[FollowInfo]
    name: str


@dataclass(frozen=True, slots=True)
class PartInfo:
    """One writer's part of a release, and the live hosts that hold all of it."""

    nbytes: int
    hosts: list[str]


@dataclass(frozen=True, slots=True)
class ReleaseInfo:
    """A prefix's latest release. `copies` is that of the part with fewest: under `replicas` is short, and 0 is lost."""

    prefix: str
    number: int
    tag: str | None
    nbytes: int
    replicas: int
    copies: int
    parts: list[PartInfo]


@dataclass(frozen=True, slots=True)
class UnfinishedTag:
    """A tag of `parts` parts that is no release yet. `missing` has the parts that are not held."""

    prefix: str
    tag: str
    parts: int
    missing: list[int]


@dataclass(frozen=True, slots=True)
class ClusterInfo:
    """The cluster as the server at `address` sees it. Unless `connected` to etcd, that is what it last knew."""

    name: str
    address: str
    connected: bool
    hosts: list[HostInfo]
    releases: list[ReleaseInfo]
    unfinished: list[UnfinishedTag]


def parse_cluster(message: pb.DescribeClusterResponse) -> ClusterInfo:
    hosts = [HostInfo(host.address, list(map(_parse_follow, host.follows)), host.name) for host in message.hosts]
    unfinished = [UnfinishedTag(each.prefix, each.tag, each.count, list(each.missing)) for each in message.unfinished]
    releases = list(map(_parse_release, message.releases))
    return ClusterInfo(message.name, message.address, message.connected, hosts, releases, unfinished)


def _parse_follow(message: pb.FollowInfo) -> FollowInfo:
    return FollowInfo(message.prefix, message.into, message.release or None, message.lag, message.error or None)


def _parse_release(message: pb.ReleaseInfo) -> ReleaseInfo:
    parts = [PartInfo(part.nbytes, sorted(part.hosts)) for part in message.parts]
    nbytes, copies = sum(part.nbytes for part in parts), min(len(part.hosts) for part in parts)
    return ReleaseInfo(message.prefix, message.number, message.tag or None, nbytes, message.replicas, copies, parts)
