"""Kills, failing disks and lost devices. None may lose or alter what was saved."""

import contextlib
import http.client
import os
import re
import subprocess

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.persistence.disk import MIB, bits, data_files, fingerprint, noise, saved
from tests.servers import Server, free_port

STEPS = [
    *("create", "written") * 2,
    *("sync-file",) * 2,
    *("create", "sync-file", "sync-directory", "rename", "sync-directory"),
    *("delete",) * 2,
]
RENAME = STEPS.index("rename") + 1


def generation(number):
    return {"large": noise(MIB, number), "small": np.array([number]), f"only in {number}": np.array([1])}


def publish(store, number):
    store.put_many(generation(number), prefix="model/", replace=True)


def on_disk(folder):
    return bits({name.removeprefix("model/"): array for name, array in saved(folder).items()})


def metric(address, name):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        return float(re.search(rf"^tensorhold_{name} (.*)", connection.getresponse().read().decode(), re.M)[1])


def test_a_kill_at_each_step_of_a_save_leaves_one_whole_moment(folder, faults):
    with Server("--data-dir", folder) as server:
        with server.connect() as store:
            publish(store, 0)
            store.flush()
        for step in (3, 4, *range(6, 12), 13):  # where two files take the same step, the second's
            with server.connect() as store:
                publish(store, step)
            with faults("kill", step):
                server.stop()  # the last save is the same as any other
            assert (server.process.returncode, faults.steps) == (-9, STEPS[:step])
            with server.start().connect() as store:
                assert bits(store.get_many("model/")) == bits(generation(step if step > RENAME else 0))
            assert len(data_files(folder)) == 2
            assert not list(folder.glob("*.tmp"))


def test_an_error_at_each_step_fails_the_flush_and_the_next_one_makes_up_for_it(folder, faults):
    address = f"127.0.0.1:{free_port()}"
    with Server("--data-dir", folder, "--metrics", address) as server, server.connect() as store:
        publish(store, 0)
        store.flush()
        for step in range(1, len(STEPS) + 1):
            publish(store, step)
            with faults("fail", step), pytest.raises(th.FailedPreconditionError, match="Input/output error"):
                store.flush()
            assert on_disk(folder) == bits(generation(step if step > RENAME else step - 1))
            assert metric(address, "save_failures_total") == step
            assert (metric(address, "save_lag_seconds") > 0) == (STEPS[step - 1] != "delete")
            store.flush()
            assert metric(address, "save_lag_seconds") == 0
            assert on_disk(folder) == bits(generation(step))
            assert len(data_files(folder)) == 2


@pytest.fixture
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    mounted = os.geteuid() == 0 and subprocess.run(mount, capture_output=True).returncode == 0
    needs.require(mounted, "root, with the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", folder], check=True)


def test_a_full_disk_fails_loudly_and_keeps_the_last_save(small_disk):
    kept = {"kept": noise(2 * MIB)}
    with Server("--data-dir", small_disk) as server:
        with server.connect() as store:
            store.put_many(kept)
            store.flush()
            store.put("too much", noise(3 * MIB))
            with pytest.raises(th.FailedPreconditionError, match=r"No space left.*free some space"):
                store.flush()
            assert len(data_files(small_disk)) == 1
            store.delete("too much")
            kept["fits"] = store.put("fits", noise(MIB)).copy_to_host()
            store.flush()
            store.put("too much", noise(3 * MIB))
        assert server.stop() != 0
        assert "No space left" in server.log

        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(4 * MIB))
        with server.start().connect() as store:
            assert bits(store.get_many("")) == bits(kept)


@pytest.mark.parametrize(
    ("method", "use"), [("map", lambda store: store["model/large"].fill_(1)), ("read", lambda store: store.flush())]
)
def test_a_lost_device_ends_the_server_with_no_further_save(folder, faults, method, use):
    with Server("--data-dir", folder, env={"LOSE_DEVICE": method}) as server, server.connect(timeout=5) as store:
        publish(store, 0)
        store.flush()
        before = {path: found for path, found in fingerprint(folder).items() if path != folder}
        publish(store, 1)
        store.put("live", [1], live=True)  # a save reads it through the device
        with pytest.raises(th.TensorholdError):
            use(store)
        assert server.process.wait(60) != 0
        assert "a simulated fault" in server.log
    assert {path: found for path, found in fingerprint(folder).items() if path != folder} == before
