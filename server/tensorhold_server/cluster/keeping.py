"""Which hosts keep the copies of a part that its `replicas` ask for."""

from collections import Counter
from collections.abc import Collection, Iterator

from tensorhold._common.errors import FailedPreconditionError
from tensorhold.v1.cluster_pb2 import ClusterRecord
from tensorhold_server.cluster.replica import ReplicaKey
from tensorhold_server.cluster.replicas import Wish
from tensorhold_server.cluster.state import ClusterState, StagedRecord
from tensorhold_server.memory import Pool


def choose_keepers(state: ClusterState, staged: StagedRecord) -> list[str]:
    """Its keepers so far, with others in place of any that have gone or failed."""
    own, part = staged.part.keepers[0], staged.part.id
    failed = {
        each.address: each.error for each in state.replicas if each.error and each.parts == [part] and not each.cut
    }
    usable = sorted(state.hosts.keys() - failed.keys() - {own})
    if len(usable) + 1 < staged.replicas:
        causes = "".join(f"; at {address}, {error}" for address, error in failed.items())
        raise FailedPreconditionError(f"it needs {staged.replicas} hosts, and {len(usable) + 1} can hold it{causes}")
    load: Counter[str] = Counter()
    for _, kept in _live_parts(state):
        load.update(dict.fromkeys(kept.keepers[1:], kept.nbytes))

    def cost(address: str) -> tuple[bool, bool, int, bool]:
        # A follower fetches an unsharded release anyway. Among equals each publisher starts after its own address, so
        # that parts which are staged at the same moment go to different hosts.
        follows = staged.count == 1 and any(each.prefix == staged.prefix for each in state.hosts[address].info.follows)
        return address not in staged.part.keepers, not follows, load[address], address < own

    return [own, *sorted(usable, key=cost)[: staged.replicas - 1]]


def kept_here(state: ClusterState, address: str, pool: Pool, before: Collection[ReplicaKey]) -> dict[ReplicaKey, Wish]:
    """The parts that this host is to keep. Those that it held `before` stay while anyone is still reading them."""
    read = {part for host in state.hosts.values() for part in host.open_parts}
    read.update(part for each in state.replicas if not (each.complete or each.error) for part in each.parts)
    wishes = {key: Wish(pool) for key in before if key.parts[0] in read}
    for prefix, part in _live_parts(state):
        if address in part.keepers:
            is_whole = prefix in state.releases and len(state.releases[prefix].parts) == 1
            wishes[ReplicaKey(prefix, (part.id,))] = Wish(pool, is_whole and part.keepers[0] == address)
    return wishes


def _live_parts(state: ClusterState) -> Iterator[tuple[str, ClusterRecord.KeptPart]]:
    for release in state.releases.values():
        yield from ((release.prefix, part) for part in release.parts)
    yield from ((staged.prefix, staged.part) for staged in state.staged)
