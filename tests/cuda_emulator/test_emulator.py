"""The emulator keeps CUDA's rules, and so fails a program that breaks them. Each forgotten wait here is on purpose."""

import os

import numpy as np
import pytest

from tensorhold._common.system import cuda
from tests import needs
from tests.servers import python

FILL = 'extern "C" __global__ void fill(int *out, int value) { out[threadIdx.x] = value; }'
SHOW_GPUS = """
    from tensorhold._common.system import cuda
    try:
        print(*(gpu.uuid.hex() for gpu in cuda.gpus()))
    except th.FailedPreconditionError as error:
        print(error)
"""


@pytest.fixture
def cupy():
    return needs.module("cupy")


def fill(cupy, address, value, stream):
    cupy.RawKernel(FILL, "fill")((1,), (4,), (np.uint64(address), np.int32(value)), stream=stream)


def zeros(cupy):
    array = cupy.zeros(4, np.int32)
    array.device.synchronize()
    return array


@pytest.mark.emulated
def test_a_stream_sees_anothers_work_only_if_it_is_ordered_after_it(cupy):
    x, default = zeros(cupy), cupy.cuda.Stream.null
    blocking, writer, reader = cupy.cuda.Stream(), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    fill(cupy, x.data.ptr, 1, writer)
    assert (x.get(reader)[0], x.get(default)[0], writer.done) == (0, 0, False)
    reader.wait_event(writer.record())
    fill(cupy, x.data.ptr, 2, writer)
    assert x.get(reader)[0] == 1
    x.device.synchronize()

    fill(cupy, x.data.ptr, 3, blocking)
    assert (x.get(reader)[0], x.get(default)[0]) == (2, 3)
    fill(cupy, x.data.ptr, 4, default)
    assert (x.get(reader)[0], x.get(blocking)[0]) == (3, 4)


@pytest.mark.emulated
def test_pinned_memory_is_copied_late_and_pageable_memory_at_once(cupy):
    x, stream, runtime = zeros(cupy), cupy.cuda.Stream(non_blocking=True), cupy.cuda.runtime
    pinned, pageable = np.frombuffer(cupy.cuda.alloc_pinned_memory(16), np.int32, 4), np.zeros(4, np.int32)
    for host, arrives in ((pageable, 1), (pinned, 2)):
        host[:] = 1
        runtime.memcpyAsync(x.data.ptr, host.ctypes.data, 16, runtime.memcpyDefault, stream.ptr)
        host[:] = 2
        assert x.get(stream)[0] == arrives
    for host, before_the_wait in ((pageable, 2), (pinned, 0)):
        host[:] = 0
        runtime.memcpyAsync(host.ctypes.data, x.data.ptr, 16, runtime.memcpyDefault, stream.ptr)
        assert host[0] == before_the_wait
        stream.synchronize()
        assert host[0] == 2
    pageable[:] = 3
    runtime.memcpy(x.data.ptr, pageable.ctypes.data, 16, runtime.memcpyDefault)  # which returns before it has landed
    assert (x.get(stream)[0], x.get()[0]) == (2, 3)


@pytest.mark.emulated
def test_unmapping_does_not_wait_so_a_queued_kernel_faults_for_good(cupy):
    mapping, driver = cuda.gpus()[0].create(1), needs.module("cuda.bindings.driver")
    fill(cupy, mapping.address, 1, cupy.cuda.Stream.null)
    assert driver.cuMemUnmap(mapping.address, mapping.nbytes) == (0,)
    for call in (cupy.cuda.runtime.deviceSynchronize, cupy.cuda.runtime.memGetInfo):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
            call()


@pytest.mark.emulated
def test_a_capture_replays_unless_a_sync_of_the_whole_gpu_invalidates_it(cupy):
    x, stream, error = zeros(cupy), cupy.cuda.Stream(non_blocking=True), cupy.cuda.runtime.CUDARuntimeError
    stream.begin_capture()
    fill(cupy, x.data.ptr, 1, stream)
    graph = stream.end_capture()
    assert x.get(stream)[0] == 0
    graph.launch(stream)
    assert x.get(stream)[0] == 1

    stream.begin_capture()
    with pytest.raises(error, match="CaptureUnsupported"):
        x.device.synchronize()
    with pytest.raises(error, match="CaptureInvalidated"):
        stream.end_capture()


@pytest.mark.emulated(gpus=2)
def test_a_process_sees_the_gpus_that_its_environment_names(emulator):
    first, second = (emulator.uuid(number).hex() for number in range(2))
    expected = {"1,0": f"{second} {first}", f"GPU-{second[:8]}": second, "0,2,1": first, "": "no CUDA GPU is visible"}
    for visible, seen in expected.items():
        with python(SHOW_GPUS, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible}) as process:
            assert process.stdout.read().strip() == seen


@pytest.mark.emulated(gpus=2, exclusive=True)
def test_an_exclusive_gpu_refuses_a_second_process(emulator, cupy):
    cupy.cuda.Device(1).use()
    program = "import cupy; cupy.cuda.Device(0).use(); cupy.cuda.Device(1).use()"
    with python(program) as other:
        assert other.wait() == 1
    assert (emulator.contexts(), emulator.contexts(other.pid)) == ({1}, {0})
    assert [call.status for call in emulator.calls(other.pid) if call.name == "cudaSetDevice"] == [0, 46]


@pytest.mark.emulated
def test_injected_statuses_come_in_turn_and_a_fatal_one_stays(emulator, cupy):
    def status():
        try:
            cupy.cuda.runtime.memGetInfo()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            return error.status
        return 0

    emulator.inject("cudaMemGetInfo", 1, 0, 721)
    assert [status() for _ in range(4)] == [1, 0, 721, 721]
