"""Saved and unsaved names that share memory."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests.persistence.disk import MIB, bits, bytes_written, data_files, noise
from tests.persistence.in_process import restored, serving
from tests.servers import Server, eventually

ARRAY = noise(2 * MIB) // 2  # so that it fits in int8 too


def check_restart(store, folder, names, held=ARRAY.nbytes):
    with restored(shutil.copytree(folder, folder.with_name("crashed")), 13 * MIB) as crashed:
        assert bits(crashed.get_many("")) == bits(store.get_many(names))
        assert crashed.info().devices["cpu"].held == held


def before_the_next_commit(disk, monkeypatch, action):
    """Run it once a write has chosen what to log, and before that write commits."""

    def reserve(*arguments):
        monkeypatch.setattr(disk.log, "reserve", real)
        action()
        real(*arguments)

    real = disk.log.reserve
    monkeypatch.setattr(disk.log, "reserve", reserve)


@pytest.mark.slow
@pytest.mark.parametrize("first_is_saved", [False, True])
def test_copies_of_an_unsaved_value_still_share_memory_after_a_crash(folder, first_is_saved):
    with Server("--memory", "8MiB", "--data-dir", folder) as server, server.connect() as store:
        store.put("a", np.ones(5 * MIB, np.uint8), ttl=None if first_is_saved else 3600)
        store.copy("a", "unsaved", ttl=3600)
        store.copy("unsaved", "b")
        store.put("c", store["unsaved"])
        server.kill()
        server.start()
        assert store.info().devices["cpu"].held == 5 * MIB
        assert store["b"].min() == store["c"].min() == 1


@pytest.mark.parametrize("gone", ["w", "backup"])
def test_a_new_name_shares_with_whichever_saved_name_is_left_even_if_that_is_locked(folder, manual, gone):
    with serving(folder) as (store, disk):
        nameless = store.put("w", ARRAY).reshape(-1)
        store.copy("w", "backup")
        store.delete(gone)
        (left,) = store
        with disk._registry.write_lock([left]):
            assert bytes_written(folder, lambda: store.put("flat", nameless)) < 512
            assert bytes_written(folder, lambda: store[left].reshape((2, -1), into="rows")) < 512
        check_restart(store, folder, [left, "flat", "rows"])


def test_an_unsaved_operand_that_shares_saved_memory_costs_only_a_name(saving, folder):
    store, _ = saving
    nameless, total = store.put("w", ARRAY).reshape(-1), store.create("total", ARRAY.shape, "uint8")
    assert bytes_written(folder, lambda: total.add_(nameless)) < 512
    assert bytes_written(folder, lambda: nameless.reorder(dtype="int8", into="cast")) < 512
    check_restart(store, folder, ["w", "total", "cast"], 3 * ARRAY.nbytes)


RACES = {  # what happens to the saved name, the names that are left, and their buffers
    "deleted": (lambda store: store.delete("w"), [], 1),
    "renamed": (lambda store: store.rename("w", "moved"), ["moved"], 1),
    "written": (lambda store: store["w"].add_(1), ["w"], 2),
}


@pytest.mark.parametrize("race", RACES)
@pytest.mark.parametrize("dtype", ["uint8", "int8"], ids=["shared", "computed"])
def test_a_write_whose_source_changes_just_before_it_commits_is_restored(folder, manual, monkeypatch, race, dtype):
    change, left, buffers = RACES[race]
    with serving(folder) as (store, disk):
        tensor = store.put("w", ARRAY)
        before_the_next_commit(disk, monkeypatch, lambda: change(store))
        tensor.reorder(dtype=dtype, into="result")
        assert store.get("result").tobytes() == ARRAY.tobytes()
        check_restart(store, folder, [*left, "result"], (buffers if dtype == "uint8" else 1 + len(left)) * ARRAY.nbytes)


def test_two_writes_that_save_the_same_unsaved_memory_at_once_keep_one_file(folder, manual, monkeypatch):
    with serving(folder) as (store, disk):
        tensor = store.put("unsaved", ARRAY, persist=False)
        before_the_next_commit(disk, monkeypatch, lambda: tensor.reshape(-1, into="a"))
        tensor.reshape(-1, into="b")
        assert len(data_files(folder)) == 1
        check_restart(store, folder, ["a", "b"])


def test_the_log_does_not_refer_to_a_name_that_a_checkpoint_will_save_as_a_later_write_leaves_it(folder, manual):
    def start_checkpoint_and_copy(*_):
        if not started:
            started.append(pool.submit(disk.checkpoints.make))
            eventually(lambda: disk._dirty.is_late("w"))
            started.append(pool.submit(store.put, "old", diff))
            wait(started[1:], 0.2)

    started = []
    with serving(folder) as (store, disk), ThreadPoolExecutor() as pool:
        tensor = store.create("w", (4,))
        diff = tensor.diff.fill_(3).reshape(-1)
        disk.before_write = start_checkpoint_and_copy
        tensor.update_(1, zero_diff=True)
        for each in started:
            each.result()
        assert store.get("old").tolist() == [3] * 4
        check_restart(store, folder, ["old", "w"], 32)


def test_a_file_goes_with_its_last_saved_name_though_an_unsaved_one_keeps_the_memory(saving, folder):
    store, checkpoint = saving
    for _ in range(3):
        nameless = store.put("frames", ARRAY).reshape(-1)
        store.flush()
        assert len(data_files(folder)) == 1
    store.delete("frames")
    assert not data_files(folder)
    store.put("again", nameless)
    assert bytes_written(folder, checkpoint) < 4096
    check_restart(store, folder, ["again"])
