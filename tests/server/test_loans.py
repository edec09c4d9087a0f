"""A view keeps little but itself in use, and costs the others nothing."""

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.servers import eventually, python

MIB = 1 << 20


def pinned(store):
    return store.info().devices["cpu"].pinned


def locks_on_the_file_of(view):
    """The kernel walks them all for each new one."""
    address = view.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, _, device, inode, *_ = line.split()
            if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
                break
    with open("/proc/locks") as locks:
        return sum(f" {device}:{inode} " in line for line in locks)


def test_one_view_of_a_batch_keeps_only_a_few_small_neighbours(local_store, settled):
    arrays = {"large": np.ones(20 * MIB, "uint8"), "loss": np.arange(4.0), "other": np.ones(3 * MIB, "uint8")}
    arrays |= {f"medium/{n}": np.full(MIB // 8, n) for n in range(12)}
    arrays |= {f"small/{n}": np.full(4000, n) for n in range(400)}
    for kept in "loss", "medium/5", "other":
        local_store.put_many(arrays, prefix="m/")
        views = local_store.view_many("m/")
        assert all(np.array_equal(views[name], array) for name, array in arrays.items())
        view = views[kept]
        del views
        local_store.delete_many("m/")
        eventually(lambda: pinned(local_store) <= 3 * MIB)
        local_store.put_many({name: np.zeros_like(array) for name, array in arrays.items()}, prefix="m/")
        assert np.array_equal(view, arrays[kept])
        del view
        settled(local_store)


def test_a_batch_of_many_sizes_is_viewed_under_the_usual_limit_on_descriptors(local_store):
    sizes = [16] * 3000 + [70_000] * 1000 + [2 * MIB + 1] * 10
    local_store.put_many({str(n): np.full(size, n % 251, "uint8") for n, size in enumerate(sizes)}, prefix="m/")
    code = """
        import resource
        store = th.connect(sys.argv[1], transport="local")
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(all(view[0] == view[-1] == int(name) % 251 for name, view in store.view_many("m/").items()))
    """
    with python(code, local_store.address) as client:
        assert client.stdout.read() == "True\n"


@pytest.mark.parametrize("nbytes", [16, MIB])
def test_many_views_take_few_of_the_kernels_locks_and_all_end(local_store, settled, nbytes):
    count = 1500 if nbytes < MIB else 5
    local_store.put_many({str(n): np.full(nbytes // 4, n, "int32") for n in range(count)})
    views = [local_store.view(str(n % count)) for n in range(1500)]
    assert 0 < locks_on_the_file_of(views[-1]) < 300
    for n in 0, count - 1:
        local_store[str(n)].add_(1)
    local_store.delete_many(list(local_store))
    local_store.put_many({str(n): np.full(nbytes // 4, -1, "int32") for n in range(count)})
    assert all(view[0] == view[-1] == n % count for n, view in enumerate(views))
    del views
    settled(local_store)


@pytest.mark.gpu
def test_a_tiny_view_of_a_gpu_keeps_no_large_slab():
    with th.embedded(device=needs.device("cuda:0")) as store:
        store.put_many({"weights": np.ones(MIB, "uint8"), "loss": np.arange(4.0)}, prefix="m/")
        loss = store.view_many("m/", "cupy")["loss"]
        store.delete_many("m/")
        eventually(lambda: store.info().devices["cuda:0"].reserved <= 4 * MIB)
        assert loss.tolist() == [0, 1, 2, 3]
