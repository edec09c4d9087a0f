"""What fits the quota can be written, whatever was deleted before, and deleted tensors' memory goes back."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.system.libc import PAGE
from tests.oracle import noise
from tests.servers import Server, eventually

MIB = 1 << 20
QUOTA = 256 * MIB
MOST_RESERVED = QUOTA + QUOTA // 32 + (64 + 2 * 16) * MIB  # the overdraft, and two slabs
SIZES = {"bytes to pages": (1, 100_000), "pages to MiB": (4000, 4 * MIB)}


def scatter(store, sizes, total, keep=0.1):
    """Put tensors of random sizes and delete most. Returns those that are left."""
    rng, source, arrays = random.Random(0), noise((8 * MIB,), "uint8"), {}
    while (total := total - (size := rng.randint(*sizes))) > 0:
        arrays[f"t/{len(arrays)}"] = source[rng.randrange(4 * MIB) :][:size]
    store.put_many(arrays)
    doomed = rng.sample(list(arrays), int(len(arrays) * (1 - keep)))
    store.delete_many(doomed)
    return {name: arrays[name] for name in arrays.keys() - doomed}


def assert_intact(store, arrays):
    found = store.get_many(list(arrays))
    assert [name for name, array in arrays.items() if not np.array_equal(found[name], array)] == []


def take_the_rest(store, device):
    usage = store.info().devices[device]
    return store.create("rest", usage.limit - usage.used, "uint8")


def slab_bytes(device):
    return (256 if device.startswith("cuda") else 16) * MIB


def shared_bytes(pid):
    """What a process's memory files really take, by the kernel's count."""
    files = [fd.stat() for fd in Path(f"/proc/{pid}/fd").iterdir() if "memfd:tensorhold" in os.path.realpath(fd)]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_all_of_the_quota_can_be_used_after_most_tensors_are_deleted(device, sizes):
    with th.embedded(device=device, memory=QUOTA) as store:
        left = scatter(store, sizes, QUOTA - 8 * MIB, keep=0.3)
        assert not take_the_rest(store, device)[::4099].any()
        assert_intact(store, left)


@pytest.mark.slow
def test_views_keep_their_place_while_the_memory_around_them_goes_back():
    with Server("--memory", QUOTA) as server, server.connect("local") as store:
        left = scatter(store, (1, 60_000), QUOTA - 8 * MIB)
        views = {name: store.view(name) for name in sorted(left)[::5]}
        take_the_rest(store, "cpu").fill_(1)
        assert shared_bytes(server.process.pid) == store.info().devices["cpu"].reserved <= MOST_RESERVED + MIB
        assert all(np.array_equal(view, left[name]) for name, view in views.items())
        assert_intact(store, left)


def test_large_tensors_start_at_a_page_among_small_ones(local_store):
    local_store.put_many({str(n): np.zeros(MIB + n if n % 2 else n, "uint8") for n in range(40)})
    assert {local_store.view(str(n)).ctypes.data % PAGE for n in range(1, 40, 2)} == {0}


@pytest.mark.slow
def test_memory_goes_back_unasked_while_the_tensors_that_move_are_read_and_written():
    with Server() as server, server.connect("local") as store, ThreadPoolExecutor(1) as threads:
        left = {name: array.copy() for name, array in scatter(store, (1, 60_000), 160 * MIB).items()}
        done = threading.Event()

        def work():
            rng = random.Random(1)
            while not done.wait(0.001):
                name = rng.choice(list(left))
                left[name] ^= 1
                store[name][...] = left[name]
                assert np.array_equal(store.get(name), left[name])

        worker = threads.submit(work)
        try:
            eventually(lambda: shared_bytes(server.process.pid) <= 48 * MIB, 60)
        finally:
            done.set()
        worker.result()
        assert_intact(store, left)


@pytest.mark.slow
def test_a_batch_that_fits_its_slabs_badly_fills_the_quota(device):
    """A restart allocates all that was saved as one such batch. Four of these leave a fifth of a host slab empty."""
    array, quota = np.ones(13 * MIB // 4, "uint8"), 768 * MIB
    with th.embedded(device=device, memory=quota) as store:
        store.put_many({str(n): array[: array.size - n] for n in range(quota // array.nbytes)})
        assert store.info().devices[device].reserved <= quota + quota // 32 + 64 * MIB + 2 * slab_bytes(device)
        assert all(store[str(n)][-1] == 1 for n in range(len(store)))
