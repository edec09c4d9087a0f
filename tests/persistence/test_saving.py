"""What a save writes, and what it leaves alone."""

import itertools
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.persistence.disk import MIB, bits, bytes_written_by_flush, data_files, noise, saved
from tests.servers import Server, eventually, nothing_is_pinned


def test_only_changed_buffers_are_written(saving):
    store, folder = saving
    store.put_many({name: noise(2 * MIB, seed) for seed, name in enumerate("abc")})
    assert 6 * MIB < bytes_written_by_flush(store, folder) < 6.1 * MIB
    store["a"][0] = 1
    assert 2 * MIB < bytes_written_by_flush(store, folder) < 2.1 * MIB
    store.rename("b", "renamed")
    store.copy("c", "alias").reshape_((2, -1))
    store.delete("c")
    assert bytes_written_by_flush(store, folder) < 4096
    assert sum(data_files(folder).values()) < 6.1 * MIB
    assert bits(saved(folder)) == bits(store.get_many(""))


def test_a_live_tensor_is_written_when_a_view_has_changed_it_and_only_then(saving):
    store, folder = saving
    view = store.create("live", (MIB,), "uint8", live=True).view()
    store.flush()
    assert bytes_written_by_flush(store, folder) < 4096
    view[-1] = 9
    store.flush()
    assert saved(folder)["live"][-1] == 9


def test_values_that_go_by_themselves_are_not_saved_and_hide_what_they_replaced(saving):
    store, folder = saving
    store.put_many({"kept": [1], "timed": [2], "owned": [3]})
    store.flush()
    store.put("timed", [4], ttl=600)
    store.put("owned", [5], owned=True)
    nameless = store["kept"].reshape((1, 1))
    store.flush()
    assert list(saved(folder)) == ["kept"]
    assert nameless.shape == (1, 1)


def test_many_small_tensors_share_files_and_give_their_space_back(saving):
    store, folder = saving
    rows = noise(20_000 * 256).reshape(-1, 256)
    store.put_many({f"row/{n}": row for n, row in enumerate(rows)})
    store.flush()
    assert len(data_files(folder)) < 50
    store["row/7"].fill_(1)
    assert bytes_written_by_flush(store, folder) < 16 << 10
    store.delete_many([f"row/{n}" for n in range(len(rows)) if n % 10])
    store.flush()
    assert sum(data_files(folder).values()) < 3 * rows[::10].nbytes
    assert bits(saved(folder)) == bits({f"row/{n}": rows[n] for n in range(0, len(rows), 10)})


def test_many_small_flushes_do_not_pile_up_files(saving):
    store, folder = saving
    for n in range(60):
        store.put(str(n), [n])
        assert store.flush() == store.info().version
        assert len(data_files(folder)) <= 16
    assert bits(saved(folder)) == bits({str(n): np.array([n]) for n in range(60)})


def test_the_directory_follows_a_dict_through_random_changes(saving):
    store, folder = saving
    chance, model = random.Random(1), {}
    for turn in range(600):
        name, other = chance.sample("abcdefghijkl", 2)
        action = chance.choice(["put", "copy", "rename", "delete", "fill", "ttl", "flush"])
        if action == "flush":
            store.flush()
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


def test_a_save_among_busy_writers_holds_one_moment(saving):
    store, folder = saving
    store.put_many({f"{team}/{n}": np.zeros(1 << 14, np.int64) for team in "xy" for n in range(3)})
    done = threading.Event()

    def count_in_turn(team):
        tensors = itertools.cycle([store[f"{team}/{n}"] for n in range(3)])
        while not done.is_set():
            next(tensors).add_(1)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(count_in_turn, team) for team in "xy"]
        try:
            for turn in range(12):
                floor = store.get("x/0")[0]
                store.put_many({f"filler/{n}": [turn] for n in range(600)})  # so that the moment takes a while
                store.flush()
                found = saved(folder)
                assert found["x/0"][0] >= floor
                for team in "xy":
                    (a,), (b,), (c,) = (np.unique(found[f"{team}/{n}"]) for n in range(3))
                    assert a >= b >= c >= a - 1
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert floor > 0


def test_a_file_that_goes_missing_under_the_server_is_written_again(saving):
    store, folder = saving
    arrays = {"large": noise(MIB), "small": noise(9)}
    store.put_many(arrays)
    store.flush()
    gone, cut = data_files(folder)
    (folder / gone).unlink()
    (folder / cut).write_bytes(b"")
    store.flush()
    assert bits(saved(folder)) == bits(arrays)
    (folder / "manifest.json").unlink()
    store.flush()
    assert bits(saved(folder)) == bits(arrays)


def test_the_directory_and_its_files_are_private(saving):
    store, folder = saving
    store.put("a", [1])
    store.flush()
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
        store.flush()
        store.delete("a")
    assert [(folder / name).read_text() for name in theirs] == theirs
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_calls_go_on_during_a_save_and_a_write_that_needs_its_memory_waits(folder, faults):
    with (
        Server("--data-dir", folder, "--memory", "20MiB") as server,
        server.connect() as store,
        ThreadPoolExecutor() as pool,
    ):
        old, new = noise(12 * MIB, 1), noise(12 * MIB, 2)
        store.put("a", old)
        with faults("hold", "create"):
            flush = pool.submit(store.flush)
            eventually(lambda: faults.steps)
            assert store.put("small", [1]).sum() == 1
            store.delete("a")
            put = pool.submit(store.put, "b", new)
            with pytest.raises(TimeoutError):
                put.result(0.2)
        assert flush.result() < put.result().version
        assert bits(saved(folder)) == bits({"a": old})

        with faults("hold", "create"):  # no room for a copy, so it is written in place afterwards
            flush = pool.submit(store.flush)
            eventually(lambda: faults.steps)
            fill = pool.submit(store["b"].fill_, 3)
            with pytest.raises(TimeoutError):
                fill.result(0.2)
        assert flush.result() < fill.result().version
        assert np.array_equal(saved(folder)["b"], new)

        with faults("hold", "sync-file"):  # the disk is still at work, and the memory is free already
            flush = pool.submit(store.flush)
            eventually(lambda: "sync-file" in faults.steps)
            store.delete("b")
            store.put("c", old)
        flush.result()
