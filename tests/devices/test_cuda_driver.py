"""The driver calls that share GPU memory: their order, and their unwinding after each failure."""

import os
import sys

import pytest

from tensorhold._shared import cuda, libc
from tensorhold._shared.errors import FailedPreconditionError
from tests.devices.recording_cuda import GRANULARITY, UUIDS, Driver

MAP = ["cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"]
UNMAP = ["cuMemUnmap", "cuMemAddressFree", "cuMemRelease"]
CREATE = ["cuMemGetAllocationGranularity", "cuMemCreate", *MAP]
ATTACH = ["cuMemImportFromShareableHandle", *MAP]


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


def test_memory_is_created_shared_and_released_in_the_drivers_order(driver):
    gpu = cuda.gpus()[1]
    mine = gpu.create(GRANULARITY + 1)
    libc.bytes_at(mine.address, 3)[:] = 7
    fd = mine.export()
    theirs = gpu.attach(fd, mine.nbytes, writable=False)
    os.close(fd)
    assert mine.nbytes == 2 * GRANULARITY
    assert driver.mapped == {mine.address: 3, theirs.address: 1}
    mine.close()
    assert libc.bytes_at(theirs.address, 4).tolist() == [7, 7, 7, 0]
    theirs.close()
    closing = ["cuCtxSynchronize", *UNMAP]
    assert driver.memory_calls() == [*CREATE, "cuMemExportToShareableHandle", *ATTACH, *closing, *closing]
    assert driver.calls.count("cuDevicePrimaryCtxRetain") == 1
    assert driver.holds_nothing()


@pytest.mark.parametrize("step", CREATE)
@pytest.mark.parametrize(("status", "error"), [(2, MemoryError), (801, FailedPreconditionError)])
def test_a_failed_creation_undoes_the_steps_before_it(driver, step, status, error):
    driver.failures[step] = [status]
    with pytest.raises(error, match=f"out of memory|{step} failed with CUDA_ERROR_NOT_SUPPORTED"):
        cuda.gpus()[0].create(1)
    done = CREATE.index(step)
    assert driver.memory_calls() == CREATE[: done + 1] + UNMAP[4 - done :]
    assert driver.holds_nothing()


@pytest.mark.parametrize("step", ATTACH)
def test_a_failed_import_leaves_only_the_callers_descriptor(driver, step):
    gpu = cuda.gpus()[0]
    mine = gpu.create(1)
    fd = mine.export()
    mine.close()
    driver.failures[step] = [1]
    with pytest.raises(cuda.DriverError, match=step):
        gpu.attach(fd, GRANULARITY, writable=True)
    os.close(fd)
    assert driver.holds_nothing()


def test_memory_is_released_even_after_a_kernel_has_faulted(driver):
    mapping = cuda.gpus()[0].create(1)
    driver.failures["cuCtxSynchronize"] = [700]
    with pytest.raises(cuda.DriverError, match="ILLEGAL_ADDRESS"):
        mapping.close()
    assert driver.holds_nothing()


def test_listing_the_gpus_starts_no_context(driver):
    assert [(gpu.uuid, gpu.name) for gpu in cuda.gpus()] == [(uuid, "Stand-in") for uuid in UUIDS]
    assert "cuDevicePrimaryCtxRetain" not in driver.calls


@pytest.mark.parametrize(
    ("status", "cause"), [(100, "no CUDA GPU"), (3, "use the spawn"), (803, "SYSTEM_DRIVER_MISMATCH")]
)
def test_a_driver_that_cannot_start_says_why(driver, status, cause):
    driver.failures["cuInit"] = [status]
    with pytest.raises(FailedPreconditionError, match=cause):
        cuda.device_count()


def test_no_gpu_and_no_driver_are_named(driver):
    driver.gpus = 0
    with pytest.raises(FailedPreconditionError, match=r"^no CUDA GPU is visible$"):
        cuda.device_count()

    def missing_library(flags):
        raise RuntimeError

    driver.cuInit = missing_library
    with pytest.raises(FailedPreconditionError, match=r"^no NVIDIA driver is installed$"):
        cuda.device_count()


def test_missing_bindings_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(FailedPreconditionError, match="cuda12 or cuda13"):
        cuda.device_count()
