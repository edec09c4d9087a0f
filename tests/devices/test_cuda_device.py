"""What `cuda:N` asks of the driver, and what it makes of the driver's failures."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.system import libc
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices import open_device, open_devices
from tensorhold_server.devices.base import DeviceLostError, Span
from tensorhold_server.plan.map import Affine, plan_reorder
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle
from tests.devices.conftest import Rig, opened
from tests.devices.test_cuda_driver import GRANULARITY


@pytest.mark.emulated(gpus=2)
def test_transfers_wait_for_each_pinned_buffer_and_need_at_most_two(emulator):
    cupy, device, pinned = needs.module("cupy"), open_device("cuda:1"), []
    cupy.cuda.set_pinned_memory_allocator(lambda size: pinned.append(size) or cupy.cuda.PinnedMemoryPool().malloc(size))
    for nbytes in (0, 1, 1 << 20, (1 << 20) + 1, (70 << 20) + 3):
        data, back = oracle.noise((nbytes,), "uint8"), np.empty(nbytes, np.uint8)
        slab = device.allocate(nbytes + 263)
        device.write(Span(slab, 256, nbytes + 7), 7, data)
        assert np.array_equal(libc.bytes_at(slab.buffer + 263, nbytes), data)
        device.read(Span(slab, 256, nbytes + 7), 7, back)
        assert np.array_equal(back, data)
        device.free(slab)
    assert pinned == [1 << 20] * 4 + [16 << 20] * 4
    assert emulator.contexts() == {1}


@pytest.mark.emulated
def test_host_memory_is_locked_once_copied_directly_and_unlocked_before_it_is_freed(emulator):
    host, device, nbytes = opened("cpu"), open_device("cuda:0"), 8 << 20
    ring, span = host.allocate(nbytes), Span(device.allocate(nbytes), 0, nbytes)
    data = oracle.noise((nbytes // 2,), "uint8")
    with emulator.recording() as names:
        device.expect_copies(ring)
        device.expect_copies(ring)
        ring.host[: len(data)] = data
        device.write(span, 0, ring.host[: len(data)])
        device.read(span, 0, ring.host[len(data) :])
        assert np.array_equal(ring.host[len(data) :], data)
        host.free(ring)
    expected = ["cudaHostRegister", "cudaMemcpyAsync", "cudaMemcpyAsync", "cudaHostUnregister"]
    assert [name for name in names if name.startswith(("cudaHost", "cudaMemcpy"))] == expected


@pytest.mark.emulated(gpus=2)
def test_the_second_gpu_computes_without_touching_the_first(emulator):
    rig = Rig(open_device("cuda:1"))
    frames, scale, bias = oracle.sample((4, 120, 160, 3), "uint8"), *oracle.sample((2, 3))
    src = make_spec(frames.dtype, frames.shape, "NHWC")
    dst = src.with_layout("NCHW").with_dtype(scale.dtype)
    result = rig.map(plan_reorder(src, dst, None, Affine(scale, bias), 3), frames, dst)
    oracle.assert_same_bits(result, (frames * scale + bias).transpose(0, 3, 1, 2))
    oracle.assert_close(rig.reduce(plan_reduce(src, "std", (0, 1, 2)), frames)[0], frames.std((0, 1, 2)))
    rig.release()
    assert (emulator.contexts(), emulator.holds_nothing()) == ({1}, True)


@pytest.mark.emulated
def test_slabs_are_exported_and_share_one_loan_file(emulator):
    device = open_device("cuda:0")
    first, second = device.allocate(1), device.allocate(GRANULARITY + 1)
    assert (first.nbytes, second.nbytes, device.uuid) == (GRANULARITY, 2 * GRANULARITY, emulator.uuid(0))
    assert first.file == second.file
    assert os.fstat(first.file).st_size == 0
    device.write(Span(second, 0, 2), 0, np.array([5, 6], np.uint8))
    with open(fd := device.export(second), "rb"):
        assert os.pread(fd, 2, 0) == b"\5\6"
    device.free(first)
    device.free(second)
    assert emulator.holds_nothing()


@pytest.mark.emulated
def test_a_gpu_that_cannot_lend_still_serves_and_says_why(emulator, caplog):
    for step in ("cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemMap"):
        emulator.inject(step, 801)
        rig = Rig(open_device("cuda:0"))
        assert f"{step} failed with CUDA_ERROR_NOT_SUPPORTED" in caplog.text
        assert emulator.holds_nothing()
        span = rig.upload(np.arange(9))
        assert (span.slab.file, rig.device.export(span.slab)) == (None, None)
        assert rig.download(span, np.int64, (9,)).tolist() == list(range(9))
        rig.release()


@pytest.mark.emulated(memory_mib=64)
def test_a_full_gpu_gives_up_its_pool_before_it_refuses():
    device = open_device("cuda:0")
    needs.module("cupy").empty(48 << 20, np.uint8)  # the pool keeps it
    device.allocate(48 << 20)
    with pytest.raises(MemoryError):
        device.allocate(48 << 20)


@pytest.mark.emulated
def test_only_a_fatal_status_loses_the_device(emulator):
    rig = Rig(open_device("cuda:0"))
    for status, error in ((2, MemoryError), (1, RuntimeError)):
        emulator.inject("cudaMemcpyAsync", status)
        with pytest.raises(error):
            rig.upload(np.arange(9))
        assert rig.download(rig.upload(np.arange(9)), np.int64, (9,))[8] == 8
    emulator.inject("cudaMemcpyAsync", 700)
    with pytest.raises(DeviceLostError):
        rig.upload(np.arange(9))


@pytest.mark.emulated
def test_short_lived_threads_reuse_one_stream(emulator):
    device = open_device("cuda:0")
    span = Span(device.allocate(8), 0, 8)
    for _ in range(20):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(device.write, span, 0, np.ones(8, np.uint8)).result()
    assert [call.name for call in emulator.calls()].count("cudaStreamCreate") == 1


@pytest.mark.emulated(gpus=2)
def test_auto_takes_the_gpus_that_work_and_a_named_one_must(emulator):
    emulator.inject("cuMemCreate", 2, 2)
    with pytest.raises(FailedPreconditionError, match=r"cuda:0: Emulated GPU is not usable: .*out of memory"):
        open_device("cuda:0")
    assert [device.name for device in open_devices(["auto"])] == ["cuda:1", "cpu"]
    with pytest.raises(FailedPreconditionError, match=r"no such GPU.*cuda:1 \(Emulated GPU\)"):
        open_device("cuda:2")
