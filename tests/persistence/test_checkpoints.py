"""What a checkpoint writes, and what it leaves alone."""

import itertools
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.persistence.disk import MIB, bits, bytes_written, data_files, noise, saved
from tests.persistence.file_operations import intercept, kind_of
from tests.persistence.in_process import restored, serving
from tests.servers import eventually, nothing_is_pinned


def test_only_changed_buffers_are_written(saving, folder):
    store, checkpoint = saving
    store.put_many({name: noise(2 * MIB, seed) for seed, name in enumerate("abc")})
    assert bytes_written(folder, checkpoint) < 4096  # it lists the files that the commit wrote
    store["a"][0] = 1
    assert 2 * MIB < bytes_written(folder, checkpoint) < 2.1 * MIB
    store.rename("b", "renamed")
    store.copy("c", "alias").reshape_((2, -1))
    store.delete("c")
    assert bytes_written(folder, checkpoint) < 4096
    assert sum(data_files(folder).values()) < 6.1 * MIB
    assert bits(saved(folder)) == bits(store.get_many(""))


def test_values_that_go_by_themselves_are_not_saved_and_hide_what_they_replaced(saving, folder):
    store, checkpoint = saving
    store.put_many({"kept": [1], "timed": [2], "unsaved": [3]})
    checkpoint()
    store.put("timed", [4], ttl=600)
    store.put("unsaved", [5], persist=False)
    checkpoint()
    assert list(saved(folder)) == ["kept"]


def test_many_small_tensors_share_files_and_give_their_space_back(saving, folder):
    store, checkpoint = saving
    rows = noise(8000 * 256).reshape(-1, 256)
    store.put_many({f"row/{n}": row for n, row in enumerate(rows)})
    checkpoint()
    assert len(data_files(folder)) < 20
    store["row/7"].fill_(1)
    assert bytes_written(folder, checkpoint) < 16 << 10
    store.delete_many([f"row/{n}" for n in range(len(rows)) if n % 10])
    checkpoint()
    assert sum(data_files(folder).values()) < 3 * rows[::10].nbytes
    assert bits(saved(folder)) == bits({f"row/{n}": rows[n] for n in range(0, len(rows), 10)})


def test_many_small_checkpoints_do_not_pile_up_files(saving, folder):
    store, checkpoint = saving
    for n in range(60):
        store.put(str(n), [n])
        checkpoint()
        assert len(data_files(folder)) <= 16
    assert bits(saved(folder)) == bits({str(n): np.array([n]) for n in range(60)})


def test_the_directory_follows_a_dict_through_random_changes(saving, folder):
    store, checkpoint = saving
    chance, model = random.Random(1), {}
    for turn in range(300):
        name, other = chance.sample("abcdefghijkl", 2)
        action = chance.choice(["put", "copy", "rename", "delete", "fill", "ttl", "checkpoint"])
        if action == "checkpoint":
            checkpoint()
            assert bits(saved(folder)) == bits(model)
        elif action == "ttl":
            store.put(name, [0], ttl=600)
            model.pop(name, None)
        elif action == "put" or name not in model:
            model[name] = noise(chance.choice([0, 10, 400_000, 900_000, MIB]), turn)
            store.put(name, model[name])
        elif action == "fill":
            store[name].fill_(turn % 256)
            model[name] = np.full_like(model[name], turn % 256)
        elif action == "delete":
            store.delete(name)
            del model[name]
        else:
            getattr(store, action)(name, other)
            model[other] = model[name] if action == "copy" else model.pop(name)
    eventually(lambda: nothing_is_pinned(store))


def test_a_checkpoint_among_busy_writers_holds_one_moment(saving, folder):
    store, checkpoint = saving
    store.put_many({f"{team}/{n}": np.zeros(1 << 14, np.int64) for team in "xy" for n in range(3)})
    done = threading.Event()

    def count_in_turn(team):
        tensors = itertools.cycle([store[f"{team}/{n}"] for n in range(3)])
        while not done.is_set():
            next(tensors).add_(1)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(count_in_turn, team) for team in "xy"]
        try:
            for turn in range(6):
                floor = store.get("x/0")[0]
                store.put_many({f"filler/{n}": [turn] for n in range(600)})  # so that the moment takes a while
                checkpoint()
                found = saved(folder)
                assert found["x/0"][0] >= floor
                for team in "xy":
                    (a,), (b,), (c,) = (np.unique(found[f"{team}/{n}"]) for n in range(3))
                    assert a >= b >= c >= a - 1
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert floor > 0


def test_a_file_that_goes_missing_under_the_server_is_written_again(saving, folder):
    store, checkpoint = saving
    arrays = {"large": noise(MIB), "small": noise(9)}
    store.put_many(arrays)
    checkpoint()
    gone, *cut = data_files(folder)
    (folder / gone).unlink()
    for name in cut:
        (folder / name).write_bytes(b"")
    checkpoint()
    assert bits(saved(folder)) == bits(arrays)
    (folder / "manifest.json").unlink()
    checkpoint()
    assert bits(saved(folder)) == bits(arrays)


def test_the_directory_and_its_files_are_private(saving, folder):
    store, checkpoint = saving
    store.put("a", [1])
    checkpoint()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_files_that_are_not_ours_are_left_alone(folder):
    folder.mkdir()
    folder.chmod(0o755)
    theirs = ["model.safetensors", "tensorhold-notes.safetensors", "manifest.json.tmp", "0001.safetensors"]
    for name in theirs:
        (folder / name).write_text(name)
    with th.embedded(data_dir=folder, device="cpu") as store:
        store.put("a", [1])
        store.delete("a")
    assert [(folder / name).read_text() for name in theirs] == theirs
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_a_checkpoint_beside_writes_in_place_is_exact_and_row_updates_make_no_second_copy(
    folder, manual, monkeypatch, tmp_path
):
    def before(operation, file):
        if operation == "write" and kind_of(file) == "data" and writes:
            writes.pop()()
            spare.append(store.info().devices["cpu"].pinned)

    def update_rows():
        rows = chance.choice(len(table), 50, replace=False)
        tensor.add_(np.ones((50, 1000), np.int32), index=rows)
        table[rows] += 1

    def update_all():
        tensor.scale_(3)
        table[...] *= 3

    chance, writes, spare = np.random.default_rng(0), [], []
    intercept(folder, before, monkeypatch.setattr)
    with serving(folder) as (store, disk):
        table = chance.integers(1000, size=(4000, 1000), dtype=np.int32)
        tensor = store.put("table", table)
        for beside in ([update_rows] * 4, [update_rows, update_all, update_rows]):
            update_rows()
            at_the_cut, writes[:], spare[:] = table.copy(), beside, []
            disk.checkpoints.make()
            assert not writes
            assert (max(spare) < MIB) == (update_all not in beside)
            assert bits(saved(folder)) == bits({"table": at_the_cut})
        with restored(shutil.copytree(folder, tmp_path / "crashed")) as crashed:
            assert np.array_equal(crashed.get("table"), table)


def test_a_checkpoint_keeps_its_bytes_from_a_write_to_an_unsaved_name_that_shared_them(folder, manual, monkeypatch):
    def before(operation, file):
        if (operation, kind_of(file)) == ("create", "data") and store.get("a") == 0:
            store["a"].add_(1)
            store["unsaved"].add_(100)

    intercept(folder, before, monkeypatch.setattr)
    with serving(folder) as (store, disk):
        store.put("a", [0])
        store.copy("a", "unsaved", persist=False)
        disk.checkpoints.make()
        assert (saved(folder)["a"], store.get("a")) == (0, 1)


def test_calls_go_on_during_a_checkpoint_and_a_write_that_needs_its_memory_waits(folder, manual, monkeypatch):
    def start_and_see_it_wait(write):
        waiting.append(pool.submit(write))
        with pytest.raises(TimeoutError):
            waiting[-1].result(0.2)

    def replace():
        assert store.put("small", [1]).sum() == 1
        store.delete("a")
        start_and_see_it_wait(lambda: store.put("b", new))

    def before(operation, file):
        if (operation, kind_of(file)) == ("create", "data") and beside:
            beside.pop()()

    old, new, beside, waiting = noise(12 * MIB, 1), noise(12 * MIB, 2), [], []
    intercept(folder, before, monkeypatch.setattr)
    with serving(folder, memory=20 * MIB) as (store, disk), ThreadPoolExecutor() as pool:
        store.put("a", old).add_(0)
        beside.append(replace)
        disk.checkpoints.make()
        waiting.pop().result().add_(0)
        assert bits(saved(folder)) == bits({"a": old})

        beside.append(lambda: start_and_see_it_wait(lambda: store["b"].fill_(3)))  # there is no room for a copy
        disk.checkpoints.make()
        assert waiting.pop().result().max() == 3
        assert np.array_equal(saved(folder)["b"], new)
