"""Failing disks and lost devices. None may lose or alter a write that has returned."""

import errno
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tensorhold as th
from tensorhold_server.process import stopping
from tests.persistence.disk import MIB, bits, data_files, noise
from tests.persistence.file_operations import intercept
from tests.persistence.in_process import restored, serving
from tests.persistence.launched import Launched
from tests.persistence.power import Pending
from tests.persistence.rehearsal import Rehearsal
from tests.persistence.workload import Workload, differences, observe
from tests.servers import eventually, free_port, scrape

SCRIPT = ("put_batch", "put_live", "checkpoint", "add_array", "put", "delete", "checkpoint", "add_tensor")


def follow_script(rehearsal):
    for step in SCRIPT:
        before = len(rehearsal.states)
        try:
            rehearsal.disk.checkpoints.make() if step == "checkpoint" else rehearsal.write(step)
            rehearsal.flush()
        except th.FailedPreconditionError:
            del rehearsal.states[before:]
            assert not differences(observe(rehearsal.store), rehearsal.states[-1])
            rehearsal.seen["refused"] += 1
        except th.UnavailableError:
            pass
        if stopping.failure:
            rehearsal.seen["stopped"] += 1
            with pytest.raises(th.UnavailableError, match="the server is stopping, since it cannot write to"):
                rehearsal.store.put("any", [1])
            raise th.UnavailableError(stopping.failure)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "sync"), [(errno.EIO, "always"), (errno.ENOSPC, "always"), (errno.EIO, "background")], ids=str
)
def test_an_error_at_any_file_operation_refuses_the_write_or_stops_the_server_and_loses_nothing(
    tmp_path, monkeypatch, miniature, code, sync
):
    """No file is trusted after a sync of it has failed: in the rehearsal, later ones do nothing."""
    rehearsal, failed = Rehearsal(tmp_path, monkeypatch, sync=sync), []

    def fail_once(operation):
        if next(count) == target:
            failed.append(operation)
            raise OSError(code, os.strerror(code))

    rehearsal.before_operation = fail_once
    monkeypatch.setattr("tensorhold._transport.connection.RECONNECT_SECONDS", 0)
    for target in itertools.count():
        count, rehearsal.workload = itertools.count(), Workload(1, (9, 20))
        rehearsal.states, rehearsal.oldest = [{}], 0
        with suppress(th.FailedPreconditionError, th.UnavailableError):  # a start or a stop may fail too
            rehearsal.serve(Pending({}, {}), lambda: follow_script(rehearsal))
        rehearsal.cut_power(rehearsal.instants[-1:])
        if len(failed) == target:
            break
    assert {"allocate data", "sync data", "write log", "sync log", "rename manifest", "delete data"} <= {*failed}
    assert rehearsal.seen["refused"] > 10 < rehearsal.seen["stopped"]


def test_a_checkpoint_does_not_rely_on_the_file_of_a_commit_that_is_then_refused(folder, manual, monkeypatch):
    def checkpoint_and_fail(operation, file):
        if (operation, file) == ("sync", "") and armed:
            armed.clear()
            tensor.reshape((2, -1), into="a")  # whose bytes the unfinished commit has just written too
            disk.checkpoints.make()
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    armed = []
    intercept(folder, checkpoint_and_fail, monkeypatch.setattr)
    with serving(folder) as (store, disk):
        tensor = store.create("unsaved", (MIB,), "uint8", persist=False).fill_(7)
        armed.append(True)
        with pytest.raises(th.FailedPreconditionError, match="Input/output error"):
            store.copy("unsaved", "b")
        assert all(name in data_files(folder) for name in disk._index.files)
    with restored(folder) as store:
        assert list(store) == ["a"]
        assert store["a"].min() == 7


def test_failures_are_counted_and_a_failed_sync_of_the_log_stops_the_server(folder):
    port = free_port()
    with Launched(folder, "--metrics", port) as server, server.connect(timeout=20) as store:
        store.put("kept", [1])
        with server.fault("fail sync data"), pytest.raises(th.FailedPreconditionError, match=r"'kept'.*Input/output"):
            store.put("kept", noise(MIB))
        assert (store.get("kept").tolist(), data_files(folder)) == ([1], {})
        assert scrape(port)["tensorhold_save_failures_total",] == 1

        with ThreadPoolExecutor() as pool, server.fault("hold sync log"):
            pool.submit(store.put, "slow", [2])
            eventually(lambda: scrape(port)["tensorhold_save_lag_seconds",] > 0)
        assert scrape(port)["tensorhold_save_lag_seconds",] == 0

        with server.fault("fail sync log"):
            with pytest.raises(th.UnavailableError, match="Input/output error"):
                store.put("refused", [3])
            assert server.process.wait(60) != 0
        assert "Start it again to restore what is on disk" in server.log
    with restored(folder) as store:
        assert list(store) == ["kept", "slow"]


@pytest.mark.parametrize(
    ("method", "use"),
    [("map", lambda store: store["large"].fill_(1)), ("read", lambda store: store.flush())],
    ids=["in a write", "in a checkpoint"],
)
def test_a_lost_device_ends_the_server_and_loses_no_write_that_had_returned(folder, method, use):
    arrays = {"large": noise(MIB), "small": noise(9), "live": noise(8)}
    with Launched(folder, env={"LOSE_DEVICE": method}, _MOST_FILES=0) as server, server.connect(timeout=5) as store:
        for name, array in arrays.items():
            store.put(name, array, live=name == "live")  # which is no file here, so a flush makes a checkpoint
        with pytest.raises(th.TensorholdError):
            use(store)
        assert server.process.wait(60) != 0
        assert "a simulated fault" in server.log
    with restored(folder) as store:
        assert bits(store.get_many("")) == bits(arrays)
