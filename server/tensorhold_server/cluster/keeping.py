"""Which hosts keep the copies of a part that its `replicas` ask for."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain

from tensorhold._common.errors import FailedPreconditionError
from tensorhold_server.cluster.download import Wish
from tensorhold_server.cluster.replica import ReplicaKey
from tensorhold_server.cluster.state import ClusterState, StagedRecord
from tensorhold_server.memory import Pool


def choose_keepers(state: ClusterState, staged: StagedRecord, failed: Mapping[str, str]) -> list[str]:
    """Its keepers so far, with others in place of any that have gone. `failed` has why some hosts cannot keep it."""
    own, *chosen = staged.part.keepers
    usable = state.hosts.keys() - failed.keys() - {own}
    if len(chosen) + 1 == staged.replicas and usable.issuperset(chosen):
        return [own, *chosen]
    if len(usable) + 1 < staged.replicas:
        causes = "".join(f"; at {name}, {error}" for name, error in failed.items())
        raise FailedPreconditionError(f"it needs {staged.replicas} hosts, and {len(usable) + 1} can hold it{causes}")
    others = (part for prefix, release in state.releases.items() if prefix != staged.prefix for part in release.parts)
    load: Counter[str] = Counter()
    for part in chain(others, (each.part for each in state.staged.values())):
        load.update(dict.fromkeys(part.keepers[1:], part.nbytes))
    # A follower fetches an unsharded release anyway, and whoever kept the part last time needs only its deltas.
    followers = {name for name, _ in state.followers(staged.prefix) if staged.count == 1}
    last = state.last_release(staged.prefix).record.release.parts
    before = last[staged.index].keepers if len(last) == staged.count else ()

    def cost(host: str) -> tuple[object, ...]:
        # Among equals each publisher starts after its own name, so that parts which are staged at the same moment go
        # to different hosts.
        return host not in chosen, host not in followers, host not in before, load[host], host < own, host

    return [own, *sorted(usable, key=cost)[: staged.replicas - 1]]


def kept_here(state: ClusterState, name: str, pool: Pool) -> dict[ReplicaKey, Wish]:
    """The parts that this host is to keep."""
    staged = (each for each in state.staged.values() if name in each.part.keepers)
    wishes = {ReplicaKey(each.prefix, (each.part.id,)): Wish(pool) for each in staged}
    for prefix, release in state.releases.items():
        for part in release.parts:
            if name in part.keepers:
                wishes[ReplicaKey(prefix, (part.id,))] = Wish(pool, not release.tag and part.keepers[0] == name)
    return wishes


def still_read(state: ClusterState, keys: Collection[ReplicaKey]) -> set[ReplicaKey]:
    """Those of the parts that belong to an open release, or that some host is fetching."""
    opened = {part for host in state.hosts.values() for part in host.open_parts} if keys else ()
    return {
        key for key in keys if key.parts[0] in opened or not all(each.complete for each in state.sources(key.parts[0]))
    }
