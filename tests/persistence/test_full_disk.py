"""On a file system that is really full, writes are refused and change nothing, and deletes work and free space."""

import itertools
import math
import os
import shutil
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.persistence.disk import MIB, bits, noise
from tests.persistence.in_process import override, restored, serving
from tests.persistence.launched import Launched
from tests.persistence.workload import KINDS, Workload, differences, observe
from tests.servers import COMMAND, Server

pytestmark = pytest.mark.usefixtures("manual")
either_sync = pytest.mark.parametrize("sync", ["always", "background"])


@pytest.fixture
def folder(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]
    mounted = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    needs.require(mounted, "root, with the right to mount a tmpfs")
    yield disk / "data"
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(folder):
    """As some other program would."""
    with (folder.parent / "filler").open("ab", 0) as file, suppress(OSError):
        while True:
            file.write(bytes(MIB))
    assert free(folder) == 0


def fill_the_reserve_too(folder):
    """As a program might while the server spends it. Then no checkpoint fits."""
    (folder / "tensorhold-reserve").unlink()
    fill(folder)


def free(folder):
    return shutil.disk_usage(folder).free


def use_up_the_log(store):
    """It has room in hand, which small writes take first."""
    tensor = store["sink"]
    for count in (200_000, 10_000, 500, 1):
        with suppress(th.FailedPreconditionError):
            while True:
                tensor[:count] = noise(count)
    with suppress(th.FailedPreconditionError):
        while True:
            store.put("z", False)  # which asks for the least


def crashed(folder, tmp_path):
    """The state that a restart would find now."""
    with restored(copy := shutil.copytree(folder, tmp_path / "crashed")) as store:
        state = observe(store)
    shutil.rmtree(copy)
    return state


@either_sync
def test_writes_of_every_kind_are_refused_and_change_nothing(folder, tmp_path, sync):
    workload, state = Workload(3, (9, 520), "work/"), {}
    with serving(folder, sync) as (store, _):
        for kind in ("put_batch", *["put"] * 4, "put_live", "put_live"):
            state = workload.next(state, [kind]).run(store, state)
        store.put("sink", noise(20 * MIB))[0] = 1
        store.flush()
        fill_the_reserve_too(folder)
        use_up_the_log(store)
        before = observe(store)
        for kind in sorted(set(KINDS) - {"delete", "delete_batch", "put_unsaved", "copy_unsaved"}) * 2:
            with pytest.raises(
                th.FailedPreconditionError, match=r"No space left on device.* Free over \d.* MiB.*persist=False"
            ):
                workload.next(state, [kind]).call(store)
        assert not differences(observe(store), before)
        store.put("unsaved", noise(2 * MIB), persist=False).add_(1)
        store.flush()
        assert not differences(crashed(folder, tmp_path), before)
        store.delete("sink")
        store.put("again", [1])


@pytest.mark.slow
@either_sync
def test_deletes_work_and_free_space_also_after_a_restart(folder, tmp_path, sync):
    row = noise(256)
    with serving(folder, sync) as (store, disk):
        store.put_many({f"large/{number}": noise(2 * MIB, number) for number in range(3)})
        store.put_many({f"small/{number}": noise(60_000, number) for number in range(100)})
        store.put_many({f"many/{noise(20, number).tobytes().hex()}": row.copy() for number in range(12_000)})
        store.put("live", noise(2 * MIB), live=True)
        disk.checkpoints.make()
        store["large/1"].reorder(dtype="int8", into="derived")  # until a checkpoint, that needs the file of its source

        def frees(delete):
            fill(folder)
            delete()
            store.flush()
            return free(folder)

        assert frees(lambda: store.delete_many(["large/1", "derived"])) >= MIB
        assert frees(lambda: store.delete("large/0")) >= MIB
        assert frees(lambda: store.delete_many("many/")) >= 3 * MIB
        fill(folder)
    with serving(folder, sync) as (store, _):
        assert frees(lambda: [store.delete(f"small/{number}") for number in range(1, 100)]) >= 4 * MIB
        assert frees(lambda: store.delete("large/2")) >= MIB
        store.put("again", np.ones(1000))
        store.flush()
        assert list(crashed(folder, tmp_path)) == ["again", "live", "small/0"]


def put_until_full(store, nbytes, batch):
    """Returns the arrays that were accepted."""
    arrays = {}
    with suppress(th.DiskFullError):
        for start in itertools.count(step=batch):
            more = {f"small/{number}": noise(nbytes, number) for number in range(start, start + batch)}
            store.put_many(more)
            arrays |= more
    return arrays


@pytest.mark.parametrize(("batch", "sync"), [(1, "always"), (8, "background")], ids=["in the log", "in shared files"])
def test_the_space_of_any_small_tensors_can_be_used_again(folder, tmp_path, sync, batch):
    with serving(folder, sync) as (store, _):
        arrays = put_until_full(store, 300_000, batch)
        assert len(arrays) * 300_000 > 43 * MIB  # of the 48 that are not kept in reserve
        fill(folder)
        store.delete_many(doomed := list(arrays)[::4])  # which leaves no file empty, or even half empty
        arrays = {name: array for name, array in arrays.items() if name not in doomed}
        store.put("large", arrays.setdefault("large", noise(len(doomed) * 300_000 - MIB)))
        store.flush()
        assert bits({name: held.data for name, held in crashed(folder, tmp_path).items()}) == bits(arrays)


def test_small_tensors_free_their_space_beside_a_large_one_that_was_changed_in_place(folder, tmp_path):
    with serving(folder) as (store, _):
        table = store.put("table", expected := noise(18 * MIB).copy())
        table[0] = expected[0] = 1
        for number in range(10):
            store.put(f"small/{number}", noise(500_000))
        fill(folder)
        store.delete_many("small/")
        assert free(folder) > 5_000_000
        assert np.array_equal(crashed(folder, tmp_path)["table"].data, expected)


def test_updates_never_fill_a_disk_that_holds_the_table_twice(folder, tmp_path):
    with serving(folder) as (store, _):
        table = store.put("table", np.zeros((40, MIB // 2), np.uint8))
        for turn in range(80):
            table.add_(np.ones(MIB // 2, np.uint8), index=turn % 40)
        assert (crashed(folder, tmp_path)["table"].data == 2).all()


def test_a_write_that_no_checkpoint_could_hold_is_refused_with_that_cause(folder):
    with serving(folder) as (store, _):
        table, before = store.put("table", np.zeros((30, MIB), np.uint8)), free(folder)
        for write in (
            lambda: table.fill_(1),
            lambda: table.diff.fill_(1),
            lambda: table.append_(np.zeros(MIB, np.uint8)),
            lambda: table.reorder(dtype="int8", into="other"),
            lambda: store.create("other", table.shape, "uint8"),
        ):
            with pytest.raises(th.DiskFullError, match=r"for the 3\d.* MiB that it would add to the next checkpoint"):
                write()
        assert (list(store), table.max()) == (["table"], 0)
        assert free(folder) > before - MIB


def test_every_name_can_be_deleted_in_turn_while_checkpoints_fail_and_other_writes_take_none_of_that_room(
    folder, monkeypatch
):
    override({"RESERVE_BYTES": 32 << 10, "_DELETE_BYTES": 4096, "_GROWTH_BYTES": 16 << 10}, monkeypatch.setattr)
    names = [f"small/{number:0200}" for number in range(600)]  # whose deletes take five times that reserve
    with serving(folder) as (store, disk):
        store.put_many({name: [1] for name in names})
        store.put("table", noise(2 * MIB))
        store.create("sink", (200_000,), "uint8")
        disk.checkpoints.make()
        disk.checkpoints._paused_until = math.inf
        fill(folder)
        use_up_the_log(store)
        logs = set(folder.glob("*.log"))
        for number, name in enumerate(names):
            store.delete(name)
            if number % 20 == 0:
                fill(folder)
                use_up_the_log(store)
        assert set(folder.glob("*.log")) == logs
        store.delete("table")
        assert free(folder) > MIB
        store.put("again", [1])


@pytest.mark.slow
@pytest.mark.parametrize("most_files", [0, 16], ids=["in memory", "mapped"])
def test_a_refused_launch_changes_no_live_tensor_and_leaves_room_for_deletes(folder, most_files):
    needs.device("opencl:0")
    source = "kernel void f(global float *a, global float *y) { a[0] += 1; y[0] += 1; }"
    with Launched(folder, "--allow-kernels", _MOST_FILES=most_files) as server, server.connect() as store:
        kernel = store.kernel(source, "f", [th.InOut("float32")] * 2)
        live, small = store.create("live", (4,), live=True), store.create("small", (16 << 10,))
        large = store.create("large", (3 * MIB,))
        kernel(live, large, global_size=1).wait()
        large[1] = 1
        fill_the_reserve_too(folder)
        with pytest.raises(th.FailedPreconditionError, match="No space left"):
            kernel(live, large, global_size=1).wait()
        accepted = 0
        with suppress(th.FailedPreconditionError):
            while True:
                kernel(live, small, global_size=1).wait()
                accepted += 1
        assert accepted < 32  # what the log had in hand, and nothing from the reserve
        assert (live[0], small[0], large[0]) == (1 + accepted, accepted, 1)
        store.delete("small")
        server.kill()
    with restored(folder) as store:
        assert (list(store), store["live"][0], store["large"][0]) == (["large", "live"], 1 + accepted, 1)


def test_a_full_disk_has_an_error_and_an_exit_code_of_its_own(folder, tmp_path):
    np.save(tmp_path / "x.npy", noise(2 * MIB))
    with Server("--data-dir", folder) as server:
        fill(folder)
        environment = {**os.environ, "TENSORHOLD_ADDRESS": server.address}
        done = subprocess.run([*COMMAND, "put", tmp_path / "x.npy"], env=environment, capture_output=True, text=True)
        for transport in ("local", "tcp", "grpc"):
            with server.connect(transport) as store, pytest.raises(th.DiskFullError):
                store.put("x", noise(2 * MIB))
    assert (done.returncode, "No space left" in done.stderr) == (7, True)
