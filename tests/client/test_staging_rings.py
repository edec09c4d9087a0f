"""Transfers between host arrays and a GPU, through the local socket's window."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.system import parallel
from tests import needs
from tests.oracle import assert_same_bits, noise, sample
from tests.servers import Server, eventually, python

SLOT = 2 << 20


@pytest.fixture(params=needs.DEVICES[1:])
def device(request):
    return needs.device(request.param)


@pytest.fixture
def transport():
    return "local"


@pytest.mark.parametrize("nbytes", [SLOT - 1, 3 * SLOT, 3 * SLOT + 1, 4 * SLOT, (150 << 20) + 7])
def test_any_number_of_turns_comes_back_whole(store, nbytes):
    values = noise((nbytes,), "uint8")
    tensor = store.put("t", values)
    assert_same_bits(tensor.copy_to_host(), values)
    assert tensor[-9:].tobytes() == values[-9:].tobytes()  # not through the window


def test_a_batch_of_any_strides_and_devices_shares_one_window(store):
    arrays = {f"b/{n}": sample((n * 211, 997), seed=n)[:, :: n % 3 + 1] for n in range(8)}
    store.put_many(arrays)
    store["b/3"].reorder_(device="cpu")
    for name, array in store.get_many(list(arrays)).items():
        assert_same_bits(array, arrays[name])
    out = np.empty(arrays["b/6"].shape[::-1], np.float32).T
    assert_same_bits(store.get("b/6", out=out), arrays["b/6"])


def test_a_transfer_takes_little_host_memory_and_a_killed_one_changes_nothing(store, settled):
    store.put("t", [1])
    code = """
        from tensorhold._common.system import parallel
        parallel.copy = lambda *_: (print("copying"), sys.stdin.read())
        th.connect(sys.argv[1]).put("t", np.zeros(400 << 20, "uint8"))
    """
    with python(code, store.address) as writer:
        writer.stdout.readline()
        assert 0 < store.info().devices["cpu"].used <= 48 << 20
        writer.kill()
    settled(store)
    assert store.get("t").tolist() == [1]


def test_a_client_that_stalls_is_dropped_and_sends_it_all_again(device, monkeypatch):
    values, copy = noise((7 * SLOT,), "uint8"), parallel.copy
    with th.embedded(device=device, lease=2) as store:
        store.put("t", values)

        def stall_once(dst, src):
            monkeypatch.undo()
            eventually(lambda: store.info().devices[device].used == values.nbytes)
            copy(dst, src)

        monkeypatch.setattr(parallel, "copy", stall_once)
        store.put("t", ~values)
        assert_same_bits(store.get("t"), ~values)


@pytest.mark.parametrize("file", ["x.safetensors", "x.npz", "x.npy", "x.binaryproto"])
def test_a_file_is_saved_and_loaded_through_a_window(store, settled, tmp_path, file):
    values = sample((2500, 1001))
    store.put("out/x", values)
    store.save(tmp_path / file, prefix="out/")
    store.load(tmp_path / file, prefix="in/")
    (loaded,) = store.get_many("in/").values()
    assert_same_bits(loaded, values)
    settled(store)


def test_many_transfers_at_once_fit_beside_a_full_host(device, monkeypatch):
    values, copy, everyone = noise((70 << 20,), "uint8"), parallel.copy_bytes, threading.Barrier(8)
    began = set()

    def copy_together(dst, src):
        if threading.get_ident() not in began:
            began.add(threading.get_ident())
            everyone.wait(20)
        copy(dst, src)

    with th.embedded(device=device, memory="128MiB") as store, ThreadPoolExecutor(8) as threads:
        store.put("t", values)
        store.create("ballast", 128 << 20, "uint8", device="cpu")
        monkeypatch.setattr(parallel, "copy_bytes", copy_together)
        assert all(threads.map(lambda _: np.array_equal(store.get("t"), values), range(8)))


def test_a_clean_stop_lets_a_download_finish(device, monkeypatch):
    values, copy = noise((7 * SLOT,), "uint8"), parallel.copy

    def stop_the_server(dst, src):
        monkeypatch.undo()
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not socket.exists())
        copy(dst, src)

    with Server("--device", device) as server, server.connect("local") as store:
        store.put("t", values)
        socket = Path(store.info().socket)
        monkeypatch.setattr(parallel, "copy", stop_the_server)
        assert_same_bits(store.get("t"), values)
        assert server.process.wait(60) == 0
