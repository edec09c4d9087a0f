"""A group's version, against a model that forgets no commit."""

import concurrent.futures
import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhold as th
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.spec import make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.devices import open_devices
from tensorhold_server.memory import Allocator, References
from tensorhold_server.store.name_cover import NameCover
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.value import Value
from tests.servers import eventually

NAMES = ["a", "a/", "a/a", "a/a/a", "a/a/b", "a/ab", "a/b", "ab", "b/a", "b/b", "é"]
PREFIXES = sorted({name[:length] for name in NAMES for length in range(len(name) + 1)})
COMMITS = st.lists(st.dictionaries(st.sampled_from(NAMES), st.booleans(), min_size=1, max_size=5), max_size=25)


@pytest.fixture(scope="module")
def value():
    """Makes values of one byte."""
    with References(Allocator(open_devices(["cpu"]))) as references:
        buffer = references.allocate(references.memory.host, 1)

        def make(version=0):
            return Value(make_spec(UINT8, ()), buffer, version=version)

        make.memory = references.memory
        yield make


def commit(registry, changes):
    with registry.write_lock(changes) as lock:
        return lock.commit(changes)


def restarted(registry, value, without=()):
    values = {name: value(old.version) for name, old in registry.page("").values.items() if name not in without}
    successor = Registry(value.memory)
    successor.restore(values, registry.version, json.loads(json.dumps(registry.saved_deletions())))
    successor.resume(registry.version + 1, NameCover().union(without))
    return successor


@settings(max_examples=150)
@given(commits=COMMITS, restart=st.integers(0, 25), listed=st.lists(st.sampled_from(NAMES), max_size=4))
def test_it_is_that_of_the_last_commit_to_touch_a_member_even_after_a_restart(value, commits, restart, listed):
    registry, touched, present = Registry(value.memory), {}, set()

    def expected(members):
        return max(touched.get(name, 0) for name in members) if present.intersection(members) else 0

    for count, wanted in enumerate(commits):
        changes = {name: value() if kept else None for name, kept in wanted.items() if kept or name in present}
        touched |= dict.fromkeys(changes, commit(registry, changes))
        present = {name for name in present | set(changes) if wanted.get(name, True)}
        if count == restart:
            registry = restarted(registry, value)
        for prefix in PREFIXES:
            assert registry.group(prefix=prefix).version == expected([n for n in NAMES if n.startswith(prefix)])
        assert registry.group(listed).version == expected(listed)


def test_a_member_that_is_not_restored_counts_as_deleted_by_the_restart(value):
    registry = Registry(value.memory)
    first = commit(registry, {name: value() for name in ("m/a", "m/b", "m/c", "other/a")})
    deleted = commit(registry, {"m/c": None})
    registry = restarted(registry, value, without=["m/b"])
    assert registry.group(prefix="m/").version > deleted
    assert registry.group(prefix="other/").version == first


@pytest.mark.parametrize("spell", [str, "{:08}.jpg".format, lambda n: f"{n * 2654435761 % 2**32:08x}" * 20])
def test_many_lost_names_take_little_room_and_advance_their_own_groups_through_later_restarts(value, spell):
    names, lost, changes = [f"m/frames/{spell(number)}" for number in range(3000)], NameCover(), 0
    for name in names:
        if not lost.has(name):
            lost, changes = lost.union([name]), changes + 1
    assert changes < 1000
    assert all(map(lost.has, names))
    assert len(lost.names) + len(lost.prefixes) <= 256

    registry = Registry(value.memory)
    first = commit(registry, {name: value() for name in ("m/a", f"{names[7]}/kept", "m/other/a")})
    registry.resume(first + 5, lost)
    for each in (registry, restarted(registry, value)):
        assert [each.group(prefix=prefix).version for prefix in ("", "m/", "m/frames/", names[7])] == [first + 5] * 4
        assert each.group(["m/a", names[7]]).version == first + 5
        assert each.group(prefix="m/other/").version == each.group(["m/a", "m/never"]).version == first


def test_names_that_come_and_go_leave_little_behind_and_no_stale_list_passes(value):
    registry = Registry(value.memory)
    first = commit(registry, {"frames/keep": value(), "gone": value()})
    commit(registry, {"gone": None})
    sizes = []
    for number in range(10_000, 13_000):
        commit(registry, {f"frames/{number}": value()})
        last = commit(registry, {f"frames/{number}": None})
        if number % 1000 == 999:
            sizes.append(len(json.dumps(registry.saved_deletions())))
    assert sizes[1] == sizes[2]
    assert registry.group(prefix="frames/").version == last
    assert registry.group(["frames/keep", "gone"]).version > first


DEPARTURES = {
    "delete": lambda store: store.delete("m/b"),
    "rename": lambda store: store.rename("m/b", "n"),
    "expiry": lambda store: eventually(lambda: "m/b" not in store),
}


@pytest.mark.parametrize("how", DEPARTURES)
def test_a_member_that_goes_wakes_a_waiter_and_fails_a_stale_swap(host_store, how):
    store = host_store
    own = store.put_many({"m/a": 1, "m2/a": 1})
    seen = store.put("m/b", 2, ttl=0.1 if how == "expiry" else None).version
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiter = pool.submit(store.view_many, "m/", newer_than=seen, timeout=60)
        DEPARTURES[how](store)
        now = waiter.result()
    assert (now, now.version) == ({"a": 1}, store.info().version)
    assert (store["m/a"].version, store.get_many("m2/").version) == (own, own)
    for stale in (
        lambda: store.put_many({"a": 5, "b": 5}, prefix="m/", if_version=seen),
        lambda: store.put_many({"m/a": 5, "m/b": 5}, if_version=own),
        lambda: store.get_many("m/", if_version=own),
        lambda: store.delete_many("m/", if_version=own),
    ):
        with pytest.raises(th.VersionConflictError, match=f"is at version {now.version}"):
            stale()
    assert store.delete_many("m/", if_version=now.version) == 1
    assert store.get_many("m/").version == 0


def test_a_delete_that_passes_over_missing_names_still_notices_that_they_went(raw, local_store):
    seen = local_store.put_many({"a": 1, "b": 2})
    local_store.delete("b")
    with pytest.raises(grpc.RpcError, match="was required"):
        raw("Commit", pb.CommitRequest(deletes=[{"name": "a"}, {"name": "b"}], missing_ok=True, if_version=seen))
    assert "a" in local_store


def test_a_client_that_takes_the_highest_members_version_can_still_wait_and_swap(raw, local_store):
    own = local_store.put_many({"a": 1, "b": 2, "c": 3}, prefix="m/")
    local_store.delete("m/c")
    (response,) = raw("CopyToHost", pb.CopyToHostRequest(prefix="m/"))
    highest = max(tensor.version for tensor in response.tensors)
    assert highest == response.version == local_store.info().version
    (exact,) = raw("CopyToHost", pb.CopyToHostRequest(prefix="m/", own_versions=True))
    assert (exact.version, [tensor.version for tensor in exact.tensors]) == (highest, [own, own])
    with pytest.raises(th.DeadlineError):
        local_store.get_many("m/", newer_than=highest, timeout=0)
    assert len(local_store.get_many("m/", if_version=highest)) == 2
    for tensor in response.tensors:
        local_store.put(tensor.name, 0, if_version=tensor.version)
    with pytest.raises(th.VersionConflictError):
        local_store.put("m/a", 0, if_version=highest)
