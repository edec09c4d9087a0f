"""What becomes of a release in parts when hosts fail."""

import numpy as np
import pytest

import tensorhold as th
from tests.cluster.releases import PREFIX, assert_gets, assert_holds, follow
from tests.servers import eventually

pytestmark = pytest.mark.cluster


def table(seed):
    return np.random.default_rng(seed).random((3000, 64), np.float32)


def publish_part(store, whole, part, **options):
    shard = th.Shard(np.split(whole, 3)[part], offset=(1000 * part, 0), shape=whole.shape)
    return store.publish_part(PREFIX, {"table": shard}, part=part, parts=3, **options)


def publish_parts(stores, whole, **options):
    *_, release = (publish_part(store, whole, part, **options) for part, store in enumerate(stores))
    release.wait(timeout=30)
    return release


def test_a_writer_whose_host_dies_leaves_the_last_release_standing_and_the_other_parts_expire(fleet):
    writers, follower = fleet.stores[:3], fleet.stores[3]
    follow(follower)
    old = publish_parts(writers, table(1), tag="first", replicas=2)
    publish_part(writers[1], table(2), 1, tag="second")
    fleet.servers[1].kill()
    unfinished = publish_part(writers[0], table(2), 0, tag="second", ttl=1)
    with pytest.raises(th.FailedPreconditionError, match="'second' expired"):
        unfinished.wait(timeout=30)
    eventually(lambda: not follower.cluster().unfinished)
    assert_holds(follower, old, {"table": table(1)})

    new = publish_parts([writers[0], fleet.stores[4], writers[2]], table(3), tag="third")
    assert_gets(follower, new, {"table": table(3)})


def test_a_part_whose_only_host_has_just_died_makes_no_release(fleet):
    writers, follower = fleet.stores[:3], fleet.stores[3]
    follow(follower)
    old = publish_parts(writers, table(1), tag="first")
    for part in (0, 1):
        publish_part(writers[part], table(2), part, tag="second", ttl=5)
    fleet.servers[1].kill()
    assert publish_part(writers[2], table(2), 2, tag="second", ttl=5).number is None
    assert follower.cluster().releases[0].number == old.number


def test_an_open_release_is_read_from_another_copy_when_a_host_goes_silent(fleet):
    publish_parts(fleet.stores[:3], table(1), tag="first", replicas=2)
    holders = {address for part in fleet.stores[0].cluster().releases[0].parts for address in part.hosts}
    assert fleet.servers[1].address in holders
    reader = fleet.servers[0].host.python(
        """
        with th.connect().open_release(sys.argv[1]) as release:
            for _ in sys.stdin:
                print({float(release["table"][::-7].sum(dtype=float)) for _ in range(6)})
        """,
        PREFIX,
    )
    for fault in (lambda: None, fleet.servers[1].host.unplug):
        fault()
        print(file=reader.stdin, flush=True)
        assert reader.stdout.readline() == f"{ {float(table(1)[::-7].sum(dtype=float))} }\n"
    reader.communicate()
