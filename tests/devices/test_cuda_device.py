"""`cuda:N` on the stand-in driver. Its launches go to the same kernels' OpenCL builds."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorhold._shared import libc
from tensorhold._shared.errors import FailedPreconditionError
from tensorhold._shared.spec import make_spec
from tensorhold_server.devices import open_device, open_devices
from tensorhold_server.devices.base import DeviceLostError, Span
from tensorhold_server.devices.gpu import maps, reductions, sweeps
from tensorhold_server.devices.gpu.device import Address
from tensorhold_server.devices.gpu.program import Launch
from tensorhold_server.plan.map import Affine, plan_reorder
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle
from tests.devices.conftest import Rig, opened
from tests.devices.recording_cuda import GRANULARITY, UUIDS, Driver, ServerCuPy

KERNELS = [
    maps.STRIDED_MAP,
    maps.TILED_TRANSPOSE,
    sweeps.ROW_REDUCE,
    sweeps.COLUMN_REDUCE,
    reductions.MERGE_STATES,
]


@pytest.fixture
def driver(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Driver(monkeypatch)


@pytest.fixture(autouse=True)
def cupy(driver, monkeypatch):
    def run(name, blocks, arguments):
        opencl, cl = opened("opencl:0"), needs.module("pyopencl")

        def buffer(address):
            memory = libc.bytes_at(int(address), {**stand_in.sizes, **driver.reserved}[address])
            return cl.Buffer(opencl._context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

        src, src_start, dst, dst_start, tables, plan = arguments
        launch = Launch(next(kernel for kernel in KERNELS if kernel.name == name), (), blocks, plan.tobytes())
        source, target = Address(buffer(src), src_start), Address(buffer(dst), dst_start)
        with opencl._queue() as queue:
            queue.launch(opencl._function(launch, False), launch, source, target, buffer(tables))

    needs.module("cupy")
    stand_in = ServerCuPy(run)
    monkeypatch.setattr(importlib.import_module("tensorhold_server.devices.cuda"), "cupy", stand_in)
    return stand_in


@pytest.mark.parametrize("nbytes", [0, 1, 1 << 20, (1 << 20) + 1, (70 << 20) + 3])
def test_transfers_wait_for_each_pinned_buffer_and_need_at_most_two(cupy, nbytes):
    device = open_device("cuda:1")
    data, back = oracle.noise((nbytes,), "uint8"), np.empty(nbytes, np.uint8)
    slab = device.allocate(nbytes + 263)
    device.write(Span(slab, 256, nbytes + 7), 7, data)
    assert np.array_equal(libc.bytes_at(slab.buffer + 263, nbytes), data)
    device.read(Span(slab, 256, nbytes + 7), 7, back)
    assert np.array_equal(back, data)
    assert len(cupy.pinned) <= 4
    assert max(cupy.pinned, default=0) <= 16 << 20
    assert cupy.device == 1
    device.free(slab)


def test_host_memory_is_locked_once_copied_directly_and_unlocked_before_it_is_freed(cupy):
    host, device, nbytes = opened("cpu"), open_device("cuda:0"), 8 << 20
    window, span = host.allocate(nbytes), Span(device.allocate(nbytes), 0, nbytes)
    device.expect_copies(window)
    unlock, data = window.unlock, oracle.noise((nbytes // 2,), "uint8")
    device.expect_copies(window)
    assert (window.unlock, cupy.locked) == (unlock, {window.host.ctypes.data: nbytes})
    window.host[: len(data)] = data
    device.write(span, 0, window.host[: len(data)])
    device.read(span, 0, window.host[len(data) :])
    assert np.array_equal(window.host[len(data) :], data)
    host.free(window)
    device.free(span.slab)
    assert (cupy.locked, cupy.pinned) == ({}, [])


def test_frames_are_normalised_and_reduced(driver):
    needs.device("opencl:0")
    rig = Rig(open_device("cuda:0"))
    frames, scale, bias = oracle.sample((4, 120, 160, 3), "uint8"), *oracle.sample((2, 3))
    src = make_spec(frames.dtype, frames.shape, "NHWC")
    dst = src.with_layout("NCHW").with_dtype(scale.dtype)
    result = rig.map(plan_reorder(src, dst, None, Affine(scale, bias), 3), frames, dst)
    oracle.assert_same_bits(result, (frames * scale + bias).transpose(0, 3, 1, 2))
    oracle.assert_close(rig.reduce(plan_reduce(src, "std", (0, 1, 2)), frames)[0], frames.std((0, 1, 2)))
    rig.release()
    assert driver.holds_nothing()


def test_slabs_are_exported_and_share_one_ledger(driver):
    device = open_device("cuda:0")
    first, second = device.allocate(1), device.allocate(GRANULARITY + 1)
    assert (first.nbytes, second.nbytes, device.uuid) == (GRANULARITY, 2 * GRANULARITY, UUIDS[0])
    assert first.file == second.file
    assert os.fstat(first.file).st_size == 0
    device.write(Span(second, 0, 2), 0, np.array([5, 6], np.uint8))
    with open(device.export(second), "rb") as exported:
        assert exported.read(2) == b"\5\6"
    device.free(first)
    device.free(second)
    assert driver.holds_nothing()


@pytest.mark.parametrize(
    "step", ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemMap"]
)
def test_a_gpu_that_cannot_lend_still_serves_and_says_why(driver, caplog, step):
    driver.failures[step] = [801]
    rig = Rig(open_device("cuda:0"))
    assert f"{step} failed with CUDA_ERROR_NOT_SUPPORTED" in caplog.text
    assert driver.holds_nothing()
    span = rig.upload(np.arange(9))
    assert (span.slab.file, rig.device.export(span.slab)) == (None, None)
    assert rig.download(span, np.int64, (9,)).tolist() == list(range(9))
    rig.release()


def test_a_full_gpu_gives_up_its_pool_before_it_refuses(driver, cupy):
    device = open_device("cuda:0")
    driver.failures["cuMemCreate"] = [2, 2, 2]
    with pytest.raises(MemoryError):
        device.allocate(1)
    device.free(device.allocate(1))
    assert cupy.pool_trims == 2


@pytest.mark.parametrize(("status", "error"), [(2, MemoryError), (700, DeviceLostError), (1, RuntimeError)])
def test_only_a_sticky_error_loses_the_device(cupy, status, error):
    device = open_device("cuda:0")
    cupy.failure = needs.module("cupy").cuda.runtime.CUDARuntimeError(status)
    with pytest.raises(error):
        device.allocate(1)


def test_short_lived_threads_reuse_one_stream(cupy):
    device = open_device("cuda:0")
    span = Span(device.allocate(8), 0, 8)
    for _ in range(20):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(device.write, span, 0, np.ones(8, np.uint8)).result()
    assert len(cupy.streams) == 1
    device.free(span.slab)


def test_auto_takes_the_gpus_that_work_and_a_named_one_must(driver):
    driver.failures["cuMemCreate"] = [2, 2]
    with pytest.raises(FailedPreconditionError, match=r"cuda:0: Stand-in is not usable: .*out of memory"):
        open_device("cuda:0")
    assert [device.name for device in open_devices(["auto"])] == ["cuda:1", "cpu"]
    with pytest.raises(FailedPreconditionError, match=r"no such GPU.*cuda:1 \(Stand-in\)"):
        open_device("cuda:2")
