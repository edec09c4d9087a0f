"""What a write waits for, and what it costs the disk."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.persistence.disk import MIB, bytes_written, noise
from tests.persistence.in_process import ManualAlarm, override, serving
from tests.persistence.launched import Launched
from tests.servers import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Launched(tmp_path_factory.mktemp("server") / "data") as server:
        yield server


def test_readers_and_unsaved_writes_do_not_wait_for_a_sync(server, transport):
    with server.connect(transport, timeout=60) as store, ThreadPoolExecutor() as pool:
        tensor = store.put(transport, [1])
        with server.fault("hold sync log"):
            write = pool.submit(tensor.add_, 1)
            eventually(lambda: "sync log" in server.steps)
            assert (
                store.get(transport)
                == store.view(transport)
                == store[transport].sum()
                == tensor.reshape((1, 1))[0]
                == 2
            )
            assert transport in list(store)
            for life in ({"persist": False}, {"ttl": 600}, {"owned": True}):
                store.put("unsaved", noise(2 * MIB), **life).add_(1)
                store.copy(transport, "unsaved", **life).add_(tensor)
            store.delete("unsaved")
            assert not write.done()
        write.result()


@pytest.mark.parametrize("names", [16, 1])
def test_sixteen_writers_share_a_sync(server, transport, names):
    with server.connect(transport, timeout=60) as store, ThreadPoolExecutor(16) as pool:
        store.put_many({str(number): [0] for number in range(names)}, prefix="count/", replace=True)
        tensors = [store[f"count/{number % names}"] for number in range(16)]
        with server.fault("watch all"):
            server.order("hold sync log")
            writes = [pool.submit(tensor.add_, 1) for tensor in tensors]
            eventually(lambda: sum(store.get_many("count/").values()) == 16)
            assert not any(write.done() for write in writes)
            server.order("watch all")
            assert all(write.result().version for write in writes)
        assert 1 <= server.steps.count("write log") <= 2


SMALL_WRITES = {
    "row": lambda store: store["table"].assign_([3, 900], np.ones((2, 1024), np.float32)),
    "append_": lambda store: store["table"].append_(np.ones((2, 1024), np.float32)),
    "rename": lambda store: store.rename("table", "other"),
    "copy": lambda store: store.copy("table", "other"),
    "put of a tensor": lambda store: store.put("other", store["table"]),
    "create": lambda store: store.create("other", (1024, 1024)),
    "scale_": lambda store: store["table"].scale_(2),
    "update_": lambda store: store["table"].update_(0.5),
    "add_ of a tensor": lambda store: store["table"].add_(store["table"].diff),
    "reorder": lambda store: store["table"].reorder(axes=(1, 0), into="other"),
    "reorder_": lambda store: store["table"].reorder_(dtype="float16"),
    "resize_": lambda store: store["table"].resize_((1025, 1024)),
}


@pytest.mark.parametrize("kind", SMALL_WRITES)
def test_the_disk_pays_only_for_what_a_write_says(saving, folder, kind):
    store, _ = saving
    store.create("table", (1024, 1024)).diff.fill_(1)
    rows = 2 * 4096 if kind in ("row", "append_") else 0
    assert rows < bytes_written(folder, lambda: SMALL_WRITES[kind](store)) < rows + 512


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["always", "background"])
def test_the_directory_stays_bounded_under_endless_overwrites(folder, manual, monkeypatch, sync):
    override({"LEAST_GAIN": 4 * MIB}, monkeypatch.setattr)
    large, small, peak = noise(MIB), noise(50_000), 0
    with serving(folder, sync) as (store, disk):
        due = []
        monkeypatch.setattr(disk.checkpoints._alarm, "by", due.append)
        table = store.create("table", (100, 50_000), "uint8")
        for turn in range(120):
            store.put("large", large)
            store.put("small", small)
            table[turn % 100] = small
            if turn % 4 == 0:
                table.add_(store.put("unsaved", np.broadcast_to(small, (100, 50_000)), persist=False))
            ManualAlarm.ring("log writer")
            peak = max(peak, sum(path.stat().st_size for path in folder.glob("tensorhold-*.*")))
            if due:
                due.clear()
                ManualAlarm.ring("checkpoints")
        assert len(disk._index.logged) < 20
    assert peak < 24 * MIB  # of the 280 MiB that were written
