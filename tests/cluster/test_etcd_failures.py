"""Order, and independence from etcd."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.cluster.releases import PREFIX, assert_gets, assert_holds, follow, publish, small
from tests.servers import eventually, free_port, python

pytestmark = pytest.mark.cluster


def test_of_publishers_that_race_with_if_release_exactly_one_wins_even_as_the_leader_dies(fleet):
    *rivals, follower = fleet.stores
    follow(follower)

    def attempt(store, seed, last):
        with contextlib.suppress(th.VersionConflictError):
            return publish(store, small(seed), if_release=last), small(seed)

    last, leader = 0, fleet.etcd.leader()
    with ThreadPoolExecutor(len(rivals)) as pool:
        for turn in range(6):
            attempts = [pool.submit(attempt, store, 10 * turn + n, last) for n, store in enumerate(rivals)]
            if turn == 3:
                leader.kill()
            ((release, tensors),) = filter(None, (each.result() for each in attempts))
            assert release.number > last
            assert_gets(follower, release, tensors)
            last = release.number


def test_publishing_goes_on_whichever_member_is_unplugged(fleet):
    publisher, follower = fleet.stores[:2]
    follow(follower)
    for seed, member in enumerate(fleet.etcd.members):
        member.host.unplug()
        assert_gets(follower, publish(publisher, small(seed)), small(seed))
        fleet.heal()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_without_a_quorum_nothing_is_published_and_everything_local_goes_on(fleet, fault):
    publisher, follower = fleet.stores[:2]
    follow(follower)
    old = publish(publisher, small(1))
    old.wait(timeout=30)
    processes, logged = [server.process for server in fleet.servers], len(fleet.servers[0].log)
    for member in fleet.etcd.members[: 3 if fault == "kill" else 2]:
        getattr(member, fault)()

    with pytest.raises(th.UnavailableError, match=r"cannot use etcd.*Nothing was published$"):
        publish(publisher, small(2))
    eventually(lambda: not follower.cluster().connected)
    if fault == "kill":
        fleet.servers[4].kill()
        processes[4] = fleet.servers[4].start().process
    for store in fleet.stores:
        store.put("local", np.arange(4)).add_(1)
        assert store["local"].view().tolist() == [1, 2, 3, 4]
    assert_holds(follower, old, small(1))
    assert fleet.servers[0].log[logged:].count("nothing can be published") <= 2  # and not at each try
    assert [process.poll() for process in processes] == [None] * 5

    fleet.heal()
    eventually(fleet.is_whole, 60)
    assert_holds(follower, old, small(1))
    follow(late := fleet.stores[2])
    assert_gets(late, old, small(1))
    assert_gets(follower, publish(publisher, small(3), if_release=old.number), small(3))


def test_a_host_that_was_away_while_etcd_forgot_its_history_catches_up(fleet):
    publisher, follower = fleet.stores[:2]
    follow(follower)
    publish(publisher, small(1)).wait(timeout=30)
    fleet.servers[1].host.unplug()
    for seed in (2, 3):
        release = publish(publisher, small(seed))
    fleet.etcd.compact()
    fleet.heal()
    assert_gets(follower, release, small(3))
    assert follower.cluster().releases[0].prefix == PREFIX


@pytest.mark.usefixtures("_needs_etcd")
def test_a_call_to_etcd_whose_channel_another_thread_has_just_closed_fails_without_a_crash():
    program = """
        from tensorhold_server.cluster.etcd import Etcd
        from tensorhold_server.settings import EtcdUrl

        class Overtaken(Etcd):
            def _connected(self):
                session = super()._connected()
                session.channel.close()
                return session

        etcd = Overtaken(EtcdUrl((sys.argv[1],), "dead", "", False), None, None, 5)
        for call in etcd.read, lambda: etcd.renew(1), lambda: next(etcd.watch(0)):
            try:
                call()
            except th.UnavailableError:
                print("refused")
    """
    with python(program, f"127.0.0.1:{free_port()}") as process:
        assert (process.stdout.read().split(), process.wait()) == (["refused"] * 3, 0)
