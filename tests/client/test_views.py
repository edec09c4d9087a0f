"""Views, live tensors and mirrors, within one process."""

import gc

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.oracle import assert_same_bits, sample
from tests.servers import Server, eventually


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_view_outlasts_writes_overwrites_deletion_and_close(store, count, settled):
    values = sample(count)
    with th.connect(store.address, transport=store.transport) as other:
        tensor = other.put("t", values)
        view = tensor.view()[1:]
        tensor.scale_(2)[0] = 5
        other.put("t", np.zeros(count, np.float32))
        other.delete("t")
    store.put("reuse", np.ones(count, np.float32))
    assert_same_bits(view, values[1:])
    del view
    settled(store)


def test_two_views_are_the_same_memory_and_deleted_bytes_count_while_viewed(local_store, settled):
    local_store.put("t", np.ones(1 << 20))
    views = [local_store.view("t", copy=False) for _ in range(3)]
    local_store.delete("t")
    usage = local_store.info().devices["cpu"]
    assert (usage.held, usage.pinned, usage.used) == (0, 8 << 20, 8 << 20)
    del views
    settled(local_store)


def test_numpy_refuses_to_write_through_a_view(store):
    view = store.put("t", np.ones(4)).view()
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 2
    own = store.view("t", copy=True)
    own[0] = 2
    assert store.get("t")[0] == 1


def test_a_view_cannot_be_made_writable(local_store):
    with pytest.raises(ValueError, match="WRITEABLE"):
        local_store.put("t", np.ones(4)).view().flags.writeable = True


def test_a_write_through_a_torch_view_reaches_nobody_else(host_store):
    needs.module("torch")
    tensor = host_store.put("t", np.ones(1 << 20, np.float32))
    other = tensor.view("torch")
    assert tensor.view("torch").add_(1).sum() == 2 << 20
    assert other.sum() == tensor.view("torch").sum() == tensor.sum() == 1 << 20


def test_copy_false_is_refused_over_grpc(server_on):
    with (
        th.connect(server_on("cpu"), transport="grpc") as store,
        pytest.raises(th.FailedPreconditionError, match="only the local socket lends"),
    ):
        store.put("t", [1], owned=True).view(copy=False)


def test_text_among_torch_views_is_a_numpy_array(store):
    needs.module("torch")
    store.put_many({"labels": np.array([["né", "猫"]]), "one": np.array(b"abc"), "x": np.ones(2)}, prefix="m/")
    views = store.view_many("m/", "torch")
    assert (views["labels"].tolist(), views["one"].item(), views["x"].is_floating_point()) == (
        [["né", "猫"]],
        b"abc",
        True,
    )
    assert not views["labels"].flags.writeable
    assert store.view_many("m/", "torch", copy=True)["labels"].flags.writeable
    with pytest.raises(th.InvalidArgumentError, match="torch has no type for U2"):
        store.view("m/labels", "torch")


def test_dlpack_gives_numpy_and_torch_the_tensor(host_store):
    torch = needs.module("torch")
    values = sample((3, 4))
    tensor = host_store.put("t", values)
    assert_same_bits(np.from_dlpack(tensor), values)
    assert not np.from_dlpack(tensor).flags.writeable
    for name in ("float32", "bfloat16", "float8_e5m2"):
        assert torch.equal(
            torch.from_dlpack(tensor.reorder(dtype=name)).float(),
            torch.from_numpy(values).to(getattr(torch, name)).float(),
        )
    torch.utils.dlpack.from_dlpack(tensor.__dlpack__()).zero_()
    assert_same_bits(tensor.copy_to_host(), values)


def test_a_view_of_the_wrong_kind_is_refused(local_store):
    tensor = local_store.put("t", ["text"])
    for call, cause in [
        (lambda: tensor.view("jax"), "kind is"),
        (lambda: tensor.view("torch"), "no type for U4"),
        (lambda: tensor.view("numpy", device="cuda:0"), "cannot lie on cuda:0"),
        (lambda: tensor.view("cupy"), "no CUDA GPU|cannot be imported|no dtype U4"),
    ]:
        with pytest.raises(th.TensorholdError, match=cause):
            call()


def test_every_holder_of_a_live_tensor_sees_every_write(local_store):
    tensor = local_store.create("t", (4, 4), live=True)
    first, second, gradient = tensor.view(), tensor.view(), tensor.diff.view()
    frozen = local_store.copy("t", "frozen"), tensor.reshape(-1)
    first[0] = 1
    tensor.add_(1)[3] = 5
    with tensor.edit() as array:
        array[2] = 4
    assert second[:, 0].tolist() == [2, 1, 4, 5]
    gradient[...] = 1
    tensor.copy_from_host(np.full((4, 4), 3)).update_(zero_diff=True).reshape_(-1)
    assert (first.sum(), gradient.sum()) == (32, 0)
    assert [(copy.live, copy.asum()) for copy in frozen] == [(False, 0)] * 2
    for call in (lambda: tensor.resize_(99), lambda: tensor.reorder_(dtype="int8")):
        with pytest.raises(th.FailedPreconditionError, match="never moves"):
            call()


@pytest.mark.parametrize("device", needs.DEVICES[1:], indirect=True)
def test_a_mirror_is_shared_made_once_a_version_and_dropped_when_memory_is_short(device):
    with th.embedded(device=device, memory="20MiB") as store:

        def mirrored():
            return store.info().devices["cpu"].mirrored

        tensor = store.put("t", np.ones(1 << 20))
        first, second = tensor.view(), tensor.view()
        assert mirrored() == store.info().devices["cpu"].used == 8 << 20
        assert (tensor.scale_(2).view()[0], first[0], second[0]) == (2, 1, 1)
        del first, second
        gc.collect()
        assert mirrored() == 8 << 20
        store.create("large", 15 << 20, "uint8", device="cpu")
        assert mirrored() == 0
        with pytest.raises(th.FailedPreconditionError, match="misses later writes"):
            store.create("live", 4, live=True).view()


def test_a_batch_of_scattered_buffers_is_lent_under_one_lock(local_store, settled):
    def locks():
        with open("/proc/self/maps") as maps, open("/proc/locks") as held:
            inodes = {line.split()[4] for line in maps if "memfd:tensorhold" in line}
            return sum(line.split()[5].rpartition(":")[2] in inodes for line in held)

    settled(local_store)
    local_store.put_many({f"{part}/{i}": [i] for i in range(500) for part in "ab"})
    views = local_store.view_many("a/")
    assert locks() == 1
    local_store.delete_many("a/")
    local_store.put_many({f"c/{i}": [-1] for i in range(500)})
    assert sorted(int(view[0]) for view in views.values()) == list(range(500))
    del views
    settled(local_store)


def test_a_buffer_stays_until_the_last_of_its_many_loans_ends(local_store, settled):
    tensor = local_store.put("t", np.ones(100))
    views = [tensor.view() for _ in range(9)]
    for keep in (4, 0):
        views = [views[keep], *(tensor.view() for _ in range(9))][:1]
    local_store.delete("t")
    assert local_store.info().devices["cpu"].pinned == 800
    del views
    settled(local_store)


def test_one_small_view_does_not_keep_the_rest_of_its_batch(local_store):
    local_store.put_many({"w": np.ones(32 << 20, np.uint8), "loss": np.ones(4, np.float32)}, prefix="m/")
    loss = local_store.view_many("m/")["loss"]
    local_store.delete_many("m/")
    eventually(lambda: local_store.info().devices["cpu"].pinned < 1 << 20)
    assert loss.sum() == 4


def test_a_snapshot_has_its_groups_version_and_each_tensor_its_own(host_store):
    written = host_store.put_many({"a": 1, "b": 2}, prefix="m/")
    host_store.delete("m/b")
    for snapshot in (host_store.get_many("m/"), host_store.view_many("m/")):
        assert (snapshot.version, snapshot.infos["a"].version) == (host_store.info().version, written)
    assert (host_store.view_many(["m/a"]).version, host_store.view_many("none/").version) == (written, 0)


def test_a_restart_that_leaves_a_live_view_stale_is_reported_once(tmp_path):
    with Server("--data-dir", tmp_path) as server, server.connect("local") as store, server.connect("local") as other:
        saved = store.create("saved", 1, "int64", live=True)
        views = [saved.view(), saved.diff.view(), other.view("saved")]
        other.create("dropped", 1, live=True, persist=False).view()
        stale = store.create("passing", 1, live=True, persist=False).view()
        server.stop()
        server.start()
        assert "dropped" not in other
        other.create("passing", 1, live=True, persist=False)
        with pytest.raises(th.FailedPreconditionError, match=r"live tensor 'passing' is stale.*View it again"):
            saved += 1
        saved += 1
        assert [view[0] for view in (*views, stale)] == [1, 0, 1, 0]


def test_a_value_that_is_not_to_persist_goes_with_the_server(tmp_path):
    with Server("--data-dir", tmp_path / "data") as server, server.connect() as store:
        kept, passing = store.put("kept", [1, 2]), {"persist": False}
        store.put("put", [1], **passing), store.put_many({"many": [1]}, **passing), store.create("new", 1, **passing)
        store.copy("kept", "copy", **passing), kept.sum(into="sum", **passing)
        kept.reshape(2, into="reshaped", **passing), kept.reorder(into="reordered", **passing)
        np.save(tmp_path / "file.npy", [1])
        store.load(tmp_path / "file.npy", **passing)
        assert len(store) == 9
        server.stop()
        server.start()
        assert list(store) == ["kept"]
