"""`usage`, `holders`, and what a description says of a value's lifetime."""

import os
import time
from collections import Counter

import numpy as np
import pytest

import tensorhold as th
from tensorhold._calls import ownership
from tests import needs
from tests.client.test_processes import can_unshare
from tests.servers import Server, eventually, python

KIB, MIB = 1 << 10, 1 << 20


def rows(store, *arguments, **options):
    return {
        (each.kind, each.name): (each.tensors, each.nbytes, each.shared) for each in store.usage(*arguments, **options)
    }


def assert_adds_up(store):
    totals = Counter()
    for entry in store.usage():
        totals[entry.device] += entry.nbytes
    assert +totals == {name: device.used for name, device in store.info().devices.items() if device.used}


@pytest.fixture
def quiet(local_store, settled):
    settled(local_store)
    return local_store


def test_usage_groups_by_depth_and_counts_shared_memory_once(store, settled):
    for name, nbytes in {"a/x/1": 100, "a/x/2": 200, "a/y": 400, "top": 800}.items():
        store.create(name, nbytes, "uint8")
    store["top"].diff.fill_(1)
    store.copy("a/y", "b/y")
    store.copy("a/x/1", "a/x/tied")
    settled(store)
    assert rows(store) == {
        ("tensor", "top"): (1, 1600, 0),
        ("prefix", "a/"): (4, 700, 400),
        ("prefix", "b/"): (1, 0, 400),
    }
    assert [entry.name for entry in store.usage()] == ["top", "a/", "b/"]
    assert rows(store, "a/") == {("prefix", "a/x/"): (3, 300, 0), ("tensor", "a/y"): (1, 400, 400)}
    assert rows(store, "a", depth=2) == rows(store, "a/")
    assert rows(store, depth=0) == {("prefix", ""): (6, 2300, 0)}
    assert len(store.usage(depth=10**30)) == 6
    assert store.usage("nothing") == []
    assert_adds_up(store)
    with pytest.raises(th.InvalidArgumentError, match="depth"):
        store.usage(depth=-1)


def test_usage_and_holders_account_for_memory_under_no_name(quiet):
    old = quiet.create("t", MIB, "uint8")
    view = old.view()
    assert quiet.holders() == []
    result = quiet.put("t", np.zeros((2, KIB), "u1")).reorder(dtype="int16")
    alias = quiet["t"].reshape(-1)  # which takes no memory of its own
    assert rows(quiet) == {
        ("pinned", ""): (0, MIB, 0),
        ("nameless", ""): (2, 4 * KIB, 2 * KIB),
        ("tensor", "t"): (1, 2 * KIB, 2 * KIB),
    }
    assert_adds_up(quiet)
    assert [(each.pid, each.reason, each.name, each.version, each.nbytes) for each in quiet.holders()] == [
        (os.getpid(), "view", "t", old.version, MIB),
        (os.getpid(), "nameless", None, None, 4 * KIB),
    ]
    del view, result, alias
    assert quiet.holders() == []


def test_replies_stay_small_and_still_add_up(quiet):
    arrays = {f"{number:04}": np.zeros(1 + number % 7, "u1") for number in range(2500)}
    total = sum(map(len, arrays.values()))
    quiet.put_many(arrays, prefix="m/", metadata={"text": "x" * 8000})
    found = quiet.usage("m/")
    assert Counter(each.kind for each in found) == {"tensor": 2000, "rest": 1}
    assert (sum(each.tensors for each in found), sum(each.nbytes for each in found)) == (2500, total)
    assert ("names", "") in rows(quiet)
    assert_adds_up(quiet)
    views = quiet.view_many("m/")
    quiet.delete_many("m/")
    found = quiet.holders()
    assert len(found) == 2001
    assert (sum(each.tensors for each in found), sum(each.nbytes for each in found)) == (len(views), total)


def test_each_process_that_views_a_value_is_listed_and_the_memory_counts_once(quiet):
    quiet.create("w", MIB, "uint8")
    code = "view = th.connect(sys.argv[1]).view('w'); print(flush=True); input()"
    with python(code, quiet.address, "--token=secret") as other:
        other.stdout.readline()
        view = quiet.view("w")
        quiet.delete("w")
        first, second = quiet.holders()
        assert (first.pid, first.name, first.nbytes, first.shared) == (other.pid, "w", MIB, False)
        assert (second.pid, second.name, second.nbytes, second.shared) == (os.getpid(), "w", view.nbytes, True)
        assert first.program.startswith("python")
        assert first.program.endswith(" -c")
        assert first.age > second.age > 0
        other.kill()
    assert [each.pid for each in quiet.holders()] == [os.getpid()]


def test_a_call_under_way_is_a_holder(quiet):
    with quiet.create("t", MIB, "uint8").edit():
        (holder,) = quiet.holders()
    assert (holder.pid, holder.reason, holder.nbytes) == (os.getpid(), "CopyFromHost", MIB)


def test_a_description_gives_the_lifetime_and_never_the_owners_secret(host_store):
    before = time.time()
    for name, options in {
        "kept": {},
        "transient": {"persist": False},
        "ttl": {"ttl": 60},
        "owned": {"owned": True},
    }.items():
        host_store.put(name, 1, **options)
    infos = {info.name: info for info in host_store.list()}
    assert all(before <= info.written <= time.time() for info in infos.values())
    assert [name for name, info in infos.items() if info.persist] == ["kept"]
    assert [name for name, info in infos.items() if info.ttl and 0 < info.ttl <= 60] == ["ttl"]
    assert [name for name, info in infos.items() if info.owner] == ["owned"]
    assert infos["owned"].owner.endswith(f"(pid {os.getpid()})" if host_store.transport == "local" else "127.0.0.1")
    assert ownership.owner().encode() not in host_store["owned"]._cached.info.SerializeToString()
    host_store["kept"].add_(1)
    assert host_store.list("kept")[0].written > infos["owned"].written


@pytest.mark.slow
def test_a_full_store_names_its_largest_holder_and_times_survive_a_restart(tmp_path):
    with Server("--data-dir", tmp_path, "--memory", "8M") as server, server.connect() as store:
        view = store.create("old", 6 * MIB, "uint8").view()
        store.delete("old")
        with pytest.raises(
            th.OutOfMemoryError, match=rf"largest holder on cpu is .*\(pid {os.getpid()}\), with 6.0 MiB"
        ):
            store.create("new", view.shape, "uint8")
        store.put("put", [1])
        store.put("updated", [1]).add_(1)
        store["put"].reorder(dtype="int8", into="derived")
        written = store.list()
        for end in (server.kill, server.stop):  # which leave them in the log, and then in a checkpoint
            end()
            server.start()
            assert eventually(store.list) == written


@pytest.mark.slow
def test_a_holder_in_another_container_introduces_itself(tmp_path):
    needs.require(can_unshare(), "root, to make namespaces")
    code = "store = th.embedded(device='cpu', socket=sys.argv[1]); print(flush=True); input()"
    with python(code, tmp_path / "s", prefix=["unshare", "--pid", "--mount-proc", "--kill-child"]) as container:
        container.stdout.readline()
        with th.connect(tmp_path / "s") as store:
            view = store.create("w", KIB).view()
            owner = store.put("w", 1, owned=True)._cached.info.owner
            (holder,) = store.holders()
        container.kill()
    assert (holder.pid, holder.nbytes, holder.program) == (None, view.nbytes, owner)
    assert f"(pid {os.getpid()} on " in owner
