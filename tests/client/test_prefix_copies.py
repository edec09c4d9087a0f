"""`copy_many` and `rename_many`, and versions that share their tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tensorhold.v1 import store_pb2 as pb
from tests.servers import Server, eventually

MIB = 1 << 20


def contents(store):
    return {name: array.tolist() for name, array in store.get_many("").items()}


def held(store):
    return sum(device.held for device in store.info().devices.values())


def test_a_kept_copy_rolls_a_prefix_back_in_one_commit(store):
    store.put_many({"w": [1, 2], "b": [3]}, prefix="m/", metadata={"step": "12"}, layout="C")
    store["m/w"].diff.fill_(5)
    store.copy_many("m/", "m@12/")
    store["m/w"] += 1
    latest = store.put_many({"extra": [0]}, prefix="m/")
    with store.watch("m/") as commits:
        version = store.copy_many("m@12/", "m/", replace=True, if_version=latest)
        assert next(commits) == th.Commit(version, ["m/b", "m/w"], ["m/extra"])
    assert contents(store) == {"m/b": [3], "m/w": [1, 2], "m@12/b": [3], "m@12/w": [1, 2]}
    restored = store["m/w"]
    assert (restored.version, restored.layout, restored.metadata) == (version, "C", {"step": "12"})
    assert restored.diff[:].tolist() == [5, 5]


def test_versions_cost_only_the_tensors_in_which_they_differ(store):
    store.put_many({str(number): np.full(MIB, number, np.uint8) for number in range(4)}, prefix="v1/")
    before = held(store)
    store.copy_many("v1/", "kept/")
    store.rename_many("kept/", "moved/")
    assert held(store) == before
    tensors = {info.name.removeprefix("v1/"): store[info.name] for info in store.list("v1/")}
    store.put_many(tensors | {"2": np.full(MIB, 9, np.uint8)}, prefix="v2/")
    assert held(store) == before + MIB
    assert [array[-1] for array in store.get_many("v2/").values()] == [0, 1, 9, 3]


@pytest.mark.parametrize(
    ("verb", "src", "dst", "replace", "expected"),
    [
        ("copy", "a/", "c/", False, {"a/x": 1, "a/b/x": 2, "c/x": 1, "c/b/x": 2, "c/y": 3}),
        ("copy", "a/", "a/b/", False, {"a/x": 1, "a/b/x": 1, "a/b/b/x": 2, "c/y": 3}),
        ("copy", "a/", "a/", True, {"a/x": 1, "a/b/x": 2, "c/y": 3}),
        ("copy", "", "c/", True, {"a/x": 1, "a/b/x": 2, "c/a/x": 1, "c/a/b/x": 2, "c/c/y": 3}),
        ("rename", "a/", "c/", True, {"c/x": 1, "c/b/x": 2}),
        ("rename", "a/", "a/b/", False, {"a/b/x": 1, "a/b/b/x": 2, "c/y": 3}),
        ("rename", "a/b/", "a/", True, {"a/x": 2, "c/y": 3}),
        ("rename", "a/", "a/", False, {"a/x": 1, "a/b/x": 2, "c/y": 3}),
        ("rename", "c/", "", False, {"a/x": 1, "a/b/x": 2, "y": 3}),
    ],
)
def test_every_name_is_read_as_it_was_before_the_commit(local_store, verb, src, dst, replace, expected):
    local_store.put_many({"a/x": 1, "a/b/x": 2, "c/y": 3})
    getattr(local_store, f"{verb}_many")(src, dst, replace=replace)
    assert contents(local_store) == expected


@pytest.mark.parametrize(
    ("verb", "arguments", "options", "error", "message"),
    [
        ("copy", ("none/", "a/"), {"replace": True}, th.NotFoundError, "cannot copy 'none/': no tensor's name"),
        ("copy", ("a/", "c"), {"replace": True}, th.InvalidArgumentError, "must end in '/'"),
        ("copy", ("a/b/", "a/"), {"replace": True}, th.InvalidArgumentError, "would delete it"),
        ("copy", ("a/", "c/"), {"if_version": 0}, th.VersionConflictError, "required not to exist"),
        ("copy", ("a", "c/"), {}, th.InvalidArgumentError, "'aw' would become 'c/w'"),
        ("rename", ("a/", "c"), {}, th.InvalidArgumentError, "'a/w' would become 'cw'"),
        ("copy", ("a/", "n" * 1021 + "/"), {}, th.InvalidArgumentError, "over the limit"),
        ("copy", ("a/", "<unnamed>/"), {}, th.InvalidArgumentError, "reserved"),
        ("copy", (["a/x"], "c/"), {}, th.InvalidArgumentError, "a prefix is a string"),
        ("rename", ("a", "c/"), {}, th.InvalidArgumentError, "cannot rename 'a': .* must end in '/'"),
        ("rename", ("a/", "new/"), {"if_version": 7}, th.VersionConflictError, "does not exist"),
    ],
)
def test_a_refused_one_changes_nothing(local_store, verb, arguments, options, error, message):
    version = local_store.put_many({"a/x": 1, "a/b/x": 2, "c/y": 3})
    with pytest.raises(error, match=message):
        getattr(local_store, f"{verb}_many")(*arguments, **options)
    assert local_store.info().version == version


def test_it_shares_a_commit_with_nothing_else(local_store):
    local_store.put("a/x", 1)
    request = pb.CommitRequest(prefix_copy={"source": "a/", "into": "b/"}, delete_prefix="a/")
    with pytest.raises(th.InvalidArgumentError, match="no other field"):
        local_store._run(local_store._connection.call("Commit", request))


def test_a_rename_keeps_a_value_live_and_a_copy_has_a_lifetime_of_its_own(local_store):
    view = local_store.create("a/x", 1, "int8", live=True).view()
    local_store.copy_many("a/", "copy/")
    local_store.copy_many("a/", "brief/", ttl=0.01)
    local_store.rename_many("a/", "b/")
    view[0] = 7
    eventually(lambda: contents(local_store) == {"b/x": [7], "copy/x": [0]})


def test_no_write_is_lost_while_prefixes_are_renamed_both_ways(local_store):
    def move(src, dst):
        while not writer.done():
            try:
                local_store.rename_many(src, dst)
            except th.NotFoundError:
                continue

    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(lambda: [local_store.put(f"a/{number}", number) for number in range(150)])
        list(pool.map(move, ["a/", "b/"], ["b/", "a/"]))
    assert sorted(contents(local_store).values()) == list(range(150))


@pytest.mark.slow
def test_copies_survive_a_kill_and_take_no_more_disk_or_memory(tmp_path):
    def disk():
        return sum(path.stat().st_size for path in tmp_path.glob("*.safetensors"))

    with Server("--data-dir", tmp_path) as server, server.connect() as store:
        store.put_many({"w": np.full(4 * MIB, 3, np.uint8), "b": [1]}, prefix="m/")
        before = disk(), held(store)
        store.copy_many("m/", "kept/")
        store.copy_many("m/", "unsaved/", persist=False)
        version = store.rename_many("m/", "moved/")
        server.kill()
        server.start()
        assert list(store) == ["kept/b", "kept/w", "moved/b", "moved/w"]
        assert (store.view_many("moved/").version, store["kept/w"].min()) == (version, 3)
        assert (disk(), held(store)) == before
