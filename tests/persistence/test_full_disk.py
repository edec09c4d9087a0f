"""On a file system that is really full, writes are refused and change nothing, and deletes work and free space."""

import errno
import itertools
import math
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.system import libc
from tensorhold_server.persistence import live_files
from tensorhold_server.persistence.entries import EntryBuilder
from tests import needs
from tests.persistence.disk import MIB, bits, noise, saved
from tests.persistence.file_operations import intercept, kind_of
from tests.persistence.in_process import ManualAlarm, override, restored, serving
from tests.persistence.launched import Launched
from tests.persistence.workload import KINDS, Workload, differences, observe
from tests.servers import COMMAND, Server, eventually

pytestmark = pytest.mark.usefixtures("manual")
either_sync = pytest.mark.parametrize("sync", ["always", "background"])


@contextmanager
def mounted(disk, kind):
    disk.mkdir()
    mount = ["mount", "-t", kind, "-o", "size=64m", kind, disk]
    done = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    needs.require(done, "root, with the right to mount a tmpfs")
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def folder(tmp_path):
    with mounted(tmp_path / "disk", "tmpfs") as disk:
        yield disk / "data"


@pytest.fixture
def no_fallocate(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(libc, "fallocate", unsupported)


@pytest.fixture
def no_live_files(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(live_files, "_MOST_FILES", 0)


def fill(folder, left=0):
    """As some other program would."""
    with (folder.parent / "filler").open("ab", 0) as file, suppress(OSError):
        while True:
            file.write(bytes(MIB))
    assert free(folder) == 0
    os.truncate(file.name, os.path.getsize(file.name) - left)


def fill_the_reserve_too(folder):
    """As a program might while the server spends it. Then no checkpoint fits."""
    (folder / "tensorhold-reserve").unlink()
    fill(folder)


def free(folder):
    return shutil.disk_usage(folder).free


def reserve_mib(folder):
    return (folder / "tensorhold-reserve").stat().st_size // MIB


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


@pytest.mark.parametrize(("taken", "files"), [(0, 2), (10, 0), (40, 0)])
def test_live_tensors_get_the_files_that_fit_at_a_start(folder, monkeypatch, taken, files):
    arrays = {name: noise(9 * MIB, ord(name)) for name in "ab"}
    with monkeypatch.context() as patch, serving(folder) as (store, _):
        patch.setattr(live_files, "_MOST_FILES", 0)
        for name, array in arrays.items():
            store.put(name, array, live=True)
    (folder / "tensorhold-reserve").unlink()
    (folder.parent / "filler").write_bytes(bytes(taken * MIB))
    with serving(folder) as (store, _):
        assert bits(store.get_many("")) == bits(arrays)
        assert (folder / "manifest.json").read_text().count('"live": true') == files
    assert bits(saved(folder)) == bits(arrays)
    assert len(list(folder.glob("*.safetensors"))) == 3


@pytest.mark.parametrize("left", [0, 100 << 10, 264 << 10, MIB])
def test_a_directory_of_format_1_opens_on_a_full_disk_and_takes_writes_once_there_is_room(
    format_1, folder, tmp_path, left
):
    before = crashed(folder, tmp_path)
    fill(folder, left)
    with serving(folder) as (store, _):
        assert not differences(observe(store), before)
        with pytest.raises(th.DiskFullError):
            store["counter"].add_(1)
        assert not differences(crashed(folder, tmp_path), before)
        (folder.parent / "filler").unlink()
        store["counter"].add_(1)
        assert crashed(folder, tmp_path)["counter"].data.tolist() == [42]


def test_a_first_log_that_does_not_fit_leaves_a_start_room_for_its_token(format_1, folder):
    (folder / "token").unlink(missing_ok=True)
    fill(folder, left=200 << 10)
    with Server("--data-dir", folder) as server, server.connect("grpc") as store:
        assert list(store)


def test_a_high_water_mark_that_did_not_fit_is_written_once_there_is_room(format_1, folder):
    (folder / "tensorhold-version").unlink(missing_ok=True)
    fill(folder)
    with Server("--data-dir", folder, "--no-auth") as server, server.connect() as store:
        (folder.parent / "filler").unlink()
        version = store.put("x", [1], persist=False).version
        eventually(lambda: int((folder / "tensorhold-version").read_text() or 0) > version)


def test_the_reserve_leaves_a_start_room_for_its_token(folder):
    with serving(folder) as (store, _):
        store.put("kept", [1])
    fill(folder)
    with Server("--data-dir", folder) as server, server.connect() as store:
        assert (list(store), (folder / "token").exists()) == (["kept"], True)


def test_a_start_that_cannot_save_where_it_put_a_tensor_serves_reads_and_deletes_until_it_can(
    folder, tmp_path, monkeypatch
):
    """Otherwise a restart would replay the update on the live file, and every later restart would add it again."""

    def no_room_for_data(operation, file):
        if full and (operation, kind_of(file)) == ("allocate", "data"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serving(folder) as (store, _):
        store.put("live", [1], live=True)
        store.put("doomed", [2])
    full = True
    intercept(folder, no_room_for_data, monkeypatch.setattr)
    monkeypatch.setattr(live_files, "_MOST_FILES", 0)
    with serving(folder) as (store, _):
        for write in (lambda: store["live"].add_(1), store.flush):
            with pytest.raises(th.DiskFullError):
                write()
        store.delete("doomed")
        assert (list(store), store.get("live").tolist()) == (["live"], [1])
        full = False
        ManualAlarm.ring("checkpoints")
        store["live"].add_(1)
        assert '"live": true' not in (folder / "manifest.json").read_text()
        assert {name: held.data.tolist() for name, held in crashed(folder, tmp_path).items()} == {"live": [2]}


@pytest.mark.parametrize(("rows", "fits"), [(20, True), (30, False)])
def test_an_update_claims_room_again_if_a_checkpoint_has_used_it(folder, tmp_path, monkeypatch, rows, fits):
    def checkpoint_first(builder):
        monkeypatch.setattr(EntryBuilder, "fill", real)
        disk.checkpoints.make()
        real(builder)

    real = EntryBuilder.fill
    with serving(folder) as (store, disk):
        table = store.create("table", (rows, MIB), "uint8")
        monkeypatch.setattr(EntryBuilder, "fill", checkpoint_first)
        with suppress(th.DiskFullError):
            table.add_(1, index=0)
        assert (table.max(), reserve_mib(folder)) == (fits, 16 + rows * fits)
        store.put("small", [1])
        assert crashed(folder, tmp_path)["table"].data.max() == fits


def test_a_live_tensor_with_no_file_needs_room_only_twice(folder, no_live_files):
    with serving(folder) as (store, disk):
        table = store.put("table", np.zeros((20, MIB), np.uint8), live=True)
        for turn in (1, 2):
            table.add_(1, index=0)
            store.put("small", [turn])
            assert reserve_mib(folder) == 36
            disk.checkpoints.make()
            assert saved(folder)["table"].max() == turn


def test_editing_a_live_tensor_with_no_file_needs_room_only_for_the_new_bytes(folder):
    with Launched(folder, _MOST_FILES=0) as server, server.connect() as store:
        with store.put("table", np.zeros(14 * MIB, np.uint8), live=True).edit() as array:
            array[:] = noise(14 * MIB)
        server.stop()
    assert np.array_equal(saved(folder)["table"], noise(14 * MIB))


def test_live_zeros_with_no_file_are_refused_unless_they_fit_twice(folder, no_live_files):
    with serving(folder) as (store, _):
        with pytest.raises(th.DiskFullError):
            store.create("large", (30 * MIB,), "uint8", live=True)
        table = store.put("table", np.zeros(14 * MIB, np.uint8), live=True)
        with pytest.raises(th.DiskFullError):
            table.diff.fill_(1)


def test_an_invalid_update_leaves_the_reserve_as_it_was(folder):
    with serving(folder) as (store, _):
        table = store.put("table", np.zeros((20, MIB), np.uint8))
        with pytest.raises(th.OutOfRangeError):
            table.add_(1, index=99)
        assert reserve_mib(folder) == 16


def test_writes_leave_the_reserve_alone_while_it_is_large_enough(folder, monkeypatch):
    files = []
    with serving(folder) as (store, _):
        intercept(folder, lambda _, file: files.append(kind_of(file)), monkeypatch.setattr)
        store.put("large", noise(2 * MIB))
        store.put("small", noise(100_000))
        assert {*files} == {"data", "log", "directory"}


def test_a_row_update_does_not_write_the_reserve_on_a_file_system_with_no_fallocate(tmp_path):
    with mounted(tmp_path / "disk", "ramfs") as disk:
        with serving(folder := disk / "data") as (store, _):
            store.put("table", np.zeros((20, MIB), np.uint8)).add_(1, index=0)
            assert reserve_mib(folder) == 16
        assert saved(folder)["table"].max() == 1


@either_sync
def test_with_no_fallocate_other_writes_still_leave_room_for_the_checkpoint(folder, no_fallocate, sync):
    with serving(folder, sync) as (store, disk):
        store.put("table", np.zeros((15, MIB), np.uint8)).add_(1, index=0)
        disk.checkpoints._paused_until = math.inf  # so that the table stays unsaved
        with pytest.raises(th.DiskFullError):
            store.create("zeros", (20 * MIB,), "uint8")
        arrays = put_until_full(store, 2 * MIB, 2)
        assert (len(arrays), reserve_mib(folder)) == (8, 16)
    assert saved(folder).keys() == {"table", *arrays}
