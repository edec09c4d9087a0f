"""The driver calls that share GPU memory: their order, and their unwinding after each failure."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.system import cuda, libc
from tests import cuda_emulator, needs
from tests.servers import python

GRANULARITY = 2 << 20
MAP = ["cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"]
UNMAP = ["cuMemUnmap", "cuMemAddressFree", "cuMemRelease"]
CREATE = ["cuMemGetAllocationGranularity", "cuMemCreate", *MAP]
ATTACH = ["cuMemImportFromShareableHandle", *MAP]


def about_memory(names):
    return [name for name in names if name.startswith("cuMem") or name in cuda_emulator.SYNCS]


@pytest.mark.emulated(gpus=2)
def test_memory_is_created_shared_and_released_in_the_drivers_order(emulator):
    ones = np.ones(3, np.uint8)
    with emulator.recording() as names:
        gpu = cuda.gpus()[1]
        mine = gpu.create(GRANULARITY + 1)
        libc.bytes_at(mine.address, 3)[:] = 7
        fd = mine.export()
        theirs = gpu.attach(fd, mine.nbytes, writable=False)
        os.close(fd)
        mine.close()
        assert libc.bytes_at(theirs.address, 3).tolist() == [7, 7, 7]
        with pytest.raises(cuda.DriverError, match="INVALID_VALUE"):  # since it is read-only
            gpu.upload(theirs.address, ones.ctypes.data, 3)
        theirs.close()
    closing = ["cuCtxSynchronize", *UNMAP]
    expected = [*CREATE, "cuMemExportToShareableHandle", *ATTACH, *closing, "cuMemcpyHtoD", *closing]
    assert (about_memory(names), mine.nbytes) == (expected, 2 * GRANULARITY)
    assert (names.count("cuDevicePrimaryCtxRetain"), emulator.contexts()) == (1, {1})
    assert emulator.holds_nothing()


@pytest.mark.emulated
def test_a_failed_creation_undoes_the_steps_before_it(emulator):
    for done, step in enumerate(CREATE):
        for status, error, text in ((2, MemoryError, "out of memory"), (801, cuda.DriverError, f"{step}.*SUPPORTED")):
            emulator.inject(step, status)
            with emulator.recording() as names, pytest.raises(error, match=text):
                cuda.gpus()[0].create(1)
            assert about_memory(names) == CREATE[: done + 1] + UNMAP[4 - done :]
            assert emulator.holds_nothing()


@pytest.mark.emulated
def test_a_failed_import_leaves_only_the_callers_descriptor(emulator):
    gpu = cuda.gpus()[0]
    mine = gpu.create(1)
    fd = mine.export()
    mine.close()
    for step in ATTACH:
        emulator.inject(step, 1)
        with pytest.raises(cuda.DriverError, match=step):
            gpu.attach(fd, GRANULARITY, writable=True)
        assert emulator.holds_nothing()
    os.close(fd)


@pytest.mark.emulated
def test_every_step_of_a_release_is_tried_even_after_a_kernel_has_faulted(emulator):
    mapping = cuda.gpus()[0].create(1)
    emulator.inject("cuCtxSynchronize", 700)
    with emulator.recording() as names, pytest.raises(cuda.DriverError, match="ILLEGAL_ADDRESS"):
        mapping.close()
    assert about_memory(names) == ["cuCtxSynchronize", *UNMAP]


@pytest.mark.emulated(gpus=2, mig=True)
def test_listing_the_gpus_starts_no_context_and_tells_mig_instances_apart(emulator):
    assert [(gpu.uuid, gpu.name) for gpu in cuda.gpus()] == [(emulator.uuid(n), "Emulated GPU") for n in range(2)]
    assert emulator.contexts() == set()


@pytest.mark.emulated(gpus=0)
def test_a_driver_that_cannot_start_says_why(emulator):
    for status, cause in ((0, "^no CUDA GPU is visible$"), (803, "SYSTEM_DRIVER_MISMATCH")):
        emulator.inject("cuInit", status)
        with pytest.raises(FailedPreconditionError, match=cause):
            cuda.device_count()


@pytest.mark.gpu
def test_a_forked_child_is_told_to_spawn():
    needs.device("cuda:0")
    program = "from tensorhold._common.system import cuda; cuda.gpus(); os.wait() if os.fork() else cuda.gpus()"
    with python(program, stderr=subprocess.STDOUT) as process:
        assert "use the spawn start method" in process.stdout.read()


@pytest.mark.emulated
def test_a_missing_driver_is_named(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # which hides any real one, and cannot be loaded
    program = "from tensorhold._common.system import cuda; cuda.device_count()"
    with python(program, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}, stderr=subprocess.STDOUT) as process:
        assert process.stdout.read().endswith(": no NVIDIA driver is installed\n")


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(FailedPreconditionError, match="cuda12 or cuda13"):
        cuda.device_count()
