"""Atomic batches and compare-and-swap."""

import random

import numpy as np
import pytest

import tensorhold as th
from tests.oracle import assert_same_bits, noise
from tests.servers import python

ARRAYS = {
    "scalar": noise((), "int64"),
    "empty": noise((0, 3), "float32"),
    "odd": noise((7,), "uint8"),
    "text": noise((2,), "U3"),
    "half": noise((300, 301), "bfloat16"),
    "large": noise((700_001,), "float32"),
}


@pytest.mark.parametrize("count", [4, 6])
def test_a_batch_is_one_version_and_comes_back_whole(store, count):
    arrays = dict(list(ARRAYS.items())[:count])
    version = store.put_many(arrays, prefix="m/", metadata={"step": "1"})
    for snapshot in (store.get_many("m/"), store.view_many("m/")):
        assert (snapshot.version, list(snapshot)) == (version, sorted(arrays))
        for key, array in arrays.items():
            assert_same_bits(snapshot[key], array)
            assert (snapshot.infos[key].version, snapshot.infos[key].metadata) == (version, {"step": "1"})
    assert list(store.get_many(["m/odd", "m/empty"])) == ["m/odd", "m/empty"]
    assert (store.view_many("none/"), store.get_many([]).version) == ({}, 0)


def test_a_batch_is_viewed_through_a_mapping_for_every_few_mebibytes(local_store):
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum("memfd:tensorhold" in line for line in maps)

    local_store.put_many({str(i): np.full(2000 * i, i) for i in range(100)})
    before = mappings()
    views = local_store.view_many("")
    assert 1 <= mappings() - before <= sum(view.nbytes for view in views.values()) >> 21
    assert [views[str(i)].sum() for i in range(100)] == [2000 * i * i for i in range(100)]


def test_replace_deletes_the_prefixs_other_names_and_no_others(host_store):
    host_store.put_many({"m/a": 1, "m/b": 2, "m2/a": 3})
    host_store.put_many({"b": 4, "c": 5}, prefix="m/", replace=True)
    assert list(host_store) == ["m/b", "m/c", "m2/a"]
    for prefix in ("m", ""):
        with pytest.raises(th.InvalidArgumentError, match="must end in '/'"):
            host_store.put_many({}, prefix=prefix, replace=True)
        with pytest.raises(th.InvalidArgumentError, match="must end in '/'"):
            host_store.delete_many(prefix)
    with pytest.raises(KeyError):
        host_store.delete_many(["m2/a", "absent"])
    assert (host_store.delete_many("m/"), list(host_store)) == (2, ["m2/a"])


def test_tied_arrays_are_stored_once_and_written_apart(store, device):
    weight = np.arange(4.0).reshape(2, 2)
    store.put_many({"embed": weight, "head": weight[...], "flipped": weight.T})
    assert store.info().devices[device].held == 2 * weight.nbytes
    store["head"].fill_(0)
    assert_same_bits(list(store.get_many("").values()), [weight, weight.T, 0 * weight])


def test_arrays_made_on_the_fly_are_not_taken_for_tied(host_store):
    host_store.put_many({str(i): [i] for i in range(50)})
    assert sorted(int(array[0]) for array in host_store.get_many("").values()) == list(range(50))


def test_a_batch_with_one_bad_member_writes_nothing(host_store, settled):
    version = host_store.put_many({"m/a": 1})
    for bad in ({"b": object()}, {"x" * 2000: 1}, {"b": np.broadcast_to(0, (1 << 45,))}):
        with pytest.raises(th.TensorholdError):
            host_store.put_many({"a": np.zeros(1 << 18), **bad}, prefix="m/", replace=True)
    assert host_store.get_many("m/", if_version=version) == {"a": 1}
    settled(host_store)


def edit(tensor, version):
    with tensor.edit(if_version=version):
        pass


GUARDED = [
    lambda s, t, v: s.put("g/t", [[1.0]], if_version=v),
    lambda s, t, v: s.put_many({"t": [1.0]}, prefix="g/", if_version=v),
    lambda s, t, v: s.put_many({"g/t": [1.0]}, if_version=v),
    lambda s, t, v: s.get("g/t", if_version=v),
    lambda s, t, v: s.view("g/t", if_version=v),
    lambda s, t, v: s.get_many("g/", if_version=v),
    lambda s, t, v: s.view_many(["g/t"], if_version=v),
    lambda s, t, v: s.delete("g/t", if_version=v),
    lambda s, t, v: s.delete_many("g/", if_version=v),
    lambda s, t, v: s.copy("other", "g/t", if_version=v),
    lambda s, t, v: s.rename("other", "g/t", if_version=v),
    lambda s, t, v: s["other"].reorder(into="g/t", if_version=v),
    lambda s, t, v: s["other"].sum(into="g/t", if_version=v),
    lambda s, t, v: t.copy_from_host([[2.0]], if_version=v),
    lambda s, t, v: t.copy_to_host(if_version=v),
    lambda s, t, v: t.read(0, if_version=v),
    lambda s, t, v: t.assign_(0, 1, if_version=v),
    lambda s, t, v: t.reshape(-1, if_version=v),
    lambda s, t, v: t.reshape_(-1, if_version=v),
    lambda s, t, v: t.resize_(3, if_version=v),
    lambda s, t, v: t.reorder_(dtype="f2", if_version=v),
    lambda s, t, v: t.mean(if_version=v),
    lambda s, t, v: t.stats(if_version=v),
    lambda s, t, v: t.fill_(1, if_version=v),
    lambda s, t, v: t.diff.scale_(2, if_version=v),
    lambda s, t, v: t.add_([1], if_version=v),
    lambda s, t, v: t.update_(if_version=v),
    lambda s, t, v: edit(t, v),
]


def test_if_version_guards_every_write_and_read(host_store):
    for call in GUARDED:
        stale = host_store.put("other", [[0.0]]).version
        tensor = host_store.put("g/t", [[0.0]])
        for wrong in (stale, 0):
            with pytest.raises(th.VersionConflictError, match=f"is at version {tensor.version}"):
                call(host_store, tensor, wrong)
        assert host_store.info().version == tensor.version
        call(host_store, tensor, tensor.version)


def test_versions_do_not_repeat_after_a_delete(host_store):
    first = host_store.put("t", [1], if_version=0)
    host_store.delete("t")
    with pytest.raises(th.VersionConflictError, match="does not exist"):
        host_store.put("t", [2], if_version=first.version)
    assert host_store.put("t", [2], if_version=0).version > first.version


HISTORY = """
    import random, time

    store, role = th.connect(sys.argv[1], transport=sys.argv[2]), sys.argv[3]
    for _ in range(20_000):
        time.sleep(random.random() / 50)
        snapshot = store.view_many("h/")
        counts = {int(n) for array in snapshot.values() for n in (array.min(), array.max())}
        count = counts.pop()
        if counts or sorted(snapshot) != sorted(["large", "small", f"parity{count % 2}"]):
            print("torn")
        if role == "writer":
            arrays = {"large": np.full(200_000, count + 1), "small": [count + 1], f"parity{(count + 1) % 2}": count + 1}
            try:
                print(count + 1, store.put_many(arrays, prefix="h/", replace=True, if_version=snapshot.version))
            except th.VersionConflictError:
                pass
"""


@pytest.mark.slow
def test_a_history_of_writers_readers_and_kills_has_no_torn_snapshot_and_no_lost_update(local_store, settled):
    store, rng, said, versions = local_store, random.Random(5), [], []
    store.put_many({"large": np.zeros(200_000, int), "small": [0], "parity0": 0}, prefix="h/")

    def start(role, transport):
        return python(HISTORY, store.address, transport, role), role, transport

    def kill(client):
        client.kill()
        said.extend(client.communicate()[0].splitlines())

    with store.watch("h/") as commits:
        clients = [
            start(role, transport) for role in ("writer", "writer", "reader") for transport in ("local", "tcp", "grpc")
        ]
        try:
            for _ in range(8):
                versions += [next(commits).version for _ in range(rng.randrange(20, 80))]
                client, *kind = clients.pop(rng.randrange(len(clients)))
                kill(client)
                clients.append(start(*kind))
        finally:
            for client, *_ in clients:
                kill(client)
        settled(store)
        final = store.get_many("h/")
        versions += [next(commits).version for _ in range(final["small"][0] - len(versions))]
    assert "torn" not in said
    assert versions[-1] == final.version  # every commit raised the count by exactly one
    acknowledged = [tuple(map(int, line.split())) for line in said if len(line.split()) == 2]
    assert acknowledged
    assert all(versions[count - 1] == version for count, version in acknowledged)
