"""What becomes of a release when hosts fail."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.cluster.fleet import follows_of
from tests.cluster.releases import NBYTES, PREFIX, Traffic, assert_gets, assert_holds, follow, publish, small, weights
from tests.servers import eventually

pytestmark = pytest.mark.cluster

FAULTS = {
    "dies": lambda server: server.kill(),
    "is unplugged": lambda server: server.host.unplug(),
    "is paused": lambda server: server.freeze(),
    "crawls": lambda server: server.host.shape("1mbit"),  # at which the rest would take over 50 s
}


def test_the_source_sends_one_copy_however_many_follow(fleet):
    publisher, *followers = fleet.stores
    follow(*followers)
    traffic = Traffic(fleet.servers)
    release = publish(publisher, tensors := weights(1))
    release.wait(timeout=30)
    for store in followers:
        assert_holds(store, release, tensors)
    assert max(map(traffic.sent, fleet.servers)) < 1.05 * NBYTES


@pytest.mark.parametrize("fault", FAULTS)
def test_those_behind_a_relay_resume_at_their_offset_when_it(fleet, fault):
    follow(*fleet.stores[1:])
    traffic, followers = Traffic(fleet.servers), fleet.servers[1:]
    release = publish(fleet.stores[0], tensors := weights(1))
    eventually(lambda: min(map(traffic.received, followers)) > 0.35 * NBYTES)
    relay = max(followers, key=traffic.sent)
    FAULTS[fault](relay)
    assert 0.3 * NBYTES < traffic.sent(relay) < NBYTES

    for server, store in zip(followers, fleet.stores[1:], strict=True):
        if server is not relay:
            assert_gets(store, release, tensors)
            assert traffic.received(server) < 1.3 * NBYTES
    fleet.heal()
    assert_gets(fleet.stores[fleet.servers.index(relay)], release, tensors)


def test_followers_that_cannot_reach_the_publisher_read_from_one_that_can(fleet):
    follow(*fleet.stores[1:])
    for server in fleet.servers[1:-1]:
        server.host.cut_off_from(fleet.servers[0].host)
    release = publish(fleet.stores[0], tensors := weights(1, 2 << 20))
    for store in fleet.stores[1:]:
        assert_gets(store, release, tensors)


def test_another_host_takes_the_copy_when_its_keeper_is_unplugged_during_the_publish(fleet):
    traffic, others = Traffic(fleet.servers), fleet.servers[1:]
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(publish, fleet.stores[0], weights(1), replicas=2)
        eventually(lambda: max(map(traffic.received, others)) > 0.3 * NBYTES)
        (keeper := max(others, key=traffic.received)).host.unplug()
        attempt.result()
    (part,) = fleet.stores[0].cluster().releases[0].parts
    assert len(set(part.hosts) - {keeper.address}) == 2


def test_the_old_release_stands_when_the_publisher_dies_before_the_commit(fleet):
    publisher, successor, *followers = fleet.stores
    follow(*followers)
    old = publish(publisher, small(1))
    old.wait(timeout=30)
    traffic = Traffic(fleet.servers)
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(publish, publisher, weights(2), replicas=2)
        eventually(lambda: traffic.sent(fleet.servers[0]) > 0.3 * NBYTES)
        fleet.servers[0].kill()
        with pytest.raises(th.UnavailableError):
            attempt.result()

    eventually(lambda: len(successor.cluster().hosts) == 4)
    for store in followers:
        assert_holds(store, old, small(1))
    new = publish(successor, small(3), if_release=old.number)
    for store in followers:
        assert_gets(store, new, small(3))


@pytest.mark.parametrize("fault", ["dies", "is unplugged"])
def test_the_copy_serves_when_after_the_commit_the_publisher(fleet, fault):
    publisher, *followers = fleet.stores
    release = publish(publisher, tensors := weights(1, 2 << 20), replicas=2)
    FAULTS[fault](fleet.servers[0])
    follow(*followers)
    for store in followers:
        assert_gets(store, release, tensors)


def test_a_release_with_three_replicas_outlives_two_hosts(fleet):
    release = publish(fleet.stores[0], tensors := weights(1, 2 << 20), replicas=3)
    (part,) = fleet.stores[0].cluster().releases[0].parts
    assert len(part.hosts) == 3
    doomed = [server for server in fleet.servers if server.address in part.hosts][:2]
    assert fleet.servers[0] in doomed
    for server in doomed:
        server.kill()
    for server, store in zip(fleet.servers, fleet.stores, strict=True):
        if server not in doomed:
            follow(store)
            assert_gets(store, release, tensors)


def test_a_follower_that_restarts_follows_again_and_takes_the_release_that_it_missed(fleet):
    publisher, keeper, follower = fleet.stores[:3]
    follow(keeper, follower)
    publish(publisher, small(1)).wait(timeout=30)
    fleet.servers[2].kill()
    release = publish(publisher, small(2))
    assert_gets(keeper, release, small(2))
    fleet.servers[0].kill()
    fleet.servers[2].start()
    assert_gets(follower, release, small(2))
    with pytest.raises(th.FailedPreconditionError, match=PREFIX):
        follower.put(f"{PREFIX}layer0", np.zeros(1))


def test_a_publisher_that_restarts_offers_its_last_release_again(fleet):
    release = publish(fleet.stores[0], small(1))
    fleet.servers[0].kill()
    fleet.servers[0].start()
    follow(fleet.stores[1])
    assert_gets(fleet.stores[1], release, small(1))


def test_a_full_follower_keeps_its_old_release_and_holds_up_nobody(fleet):
    publisher, full, *others = fleet.stores
    follow(full, *others)
    old = publish(publisher, small(1))
    old.wait(timeout=30)
    full.put("ballast", np.ones(62 << 20, np.uint8), persist=False)
    new = publish(publisher, tensors := weights(2, 4 << 20))
    for store in others:
        assert_gets(store, new, tensors)
    with pytest.raises(th.TensorholdError, match=fleet.servers[1].address):
        new.wait(timeout=0.5)
    assert_holds(full, old, small(1))
    (shown,) = follows_of(publisher, fleet.servers[1])
    assert (shown.release, shown.lag) == (old.number, 1)
    assert "MiB" in shown.error

    full.delete("ballast")
    assert_gets(full, new, tensors)


def test_when_every_copy_is_lost_the_cluster_says_so_and_the_next_release_arrives(fleet):
    publisher, follower = fleet.stores[:2]
    publish(publisher, small(1))
    publisher.put_many(small(2), prefix=PREFIX)  # so that it has the release's bytes no more once it has restarted
    fleet.servers[0].kill()
    fleet.servers[0].start()
    follow(follower)
    eventually(lambda: not follower.cluster().releases[0].parts[0].hosts)
    assert "lost" in eventually(lambda: follows_of(follower, fleet.servers[1])[0].error)
    with pytest.raises(th.FailedPreconditionError, match=f"{PREFIX}.*lost"):
        follower.open_release(PREFIX)
    assert not follower.view_many(PREFIX)
    assert_gets(follower, publisher.publish(PREFIX), small(2))
