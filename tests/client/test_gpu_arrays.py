"""GPU arrays and mappings on the stand-in driver, with torch's CPU tensors posing as a GPU's."""

import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from tensorhold import _gpu
from tensorhold._shared import cuda, libc
from tensorhold._shared.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from tests import needs, oracle
from tests.devices.recording_cuda import GRANULARITY, UUIDS, Driver, client_cupy
from tests.oracle import assert_same_bits, noise

DTYPES = [*oracle.NUMBERS, np.dtype("complex64"), np.dtype("complex128")]
FLOAT32 = np.dtype("float32")


class Pin:
    pass


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


@pytest.fixture
def cupy(driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", client_cupy(driver))
    return sys.modules["cupy"]


@pytest.fixture
def torch(driver, monkeypatch):
    def as_tensor(memory, device):
        interface = memory.__cuda_array_interface__
        assert (device, interface["typestr"], interface["data"][1]) == ("cuda:1", "|u1", False)
        return torch.from_numpy(libc.bytes_at(interface["data"][0], *interface["shape"], owner=memory))

    torch = needs.module("torch")
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, ordinal: tensor.clone())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda ordinal: driver.run_queued())
    return torch


@pytest.fixture(params=["cupy", "torch"])
def kind(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def lend(driver):
    """Maps one slab of the second GPU, which `lend.bytes` shows as its server sees it."""
    slab = cuda.gpus()[1].create(1)
    fd = slab.export()

    def lend(writable=False, pin=None):
        return _gpu.GpuMapping(fd, slab.nbytes, UUIDS[1], writable=writable, pin=pin)

    lend.bytes = libc.bytes_at(slab.address, slab.nbytes)
    yield lend
    os.close(fd)
    slab.close()
    if driver.mapped:
        gc.collect()
    assert driver.holds_nothing()


def transposed(x):
    return x.over(x.host.T) if hasattr(x, "over") else x.T


def test_importing_loads_no_gpu_package():
    code = "import sys, tensorhold._gpu; print({'cupy', 'torch', 'cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)], ids=str)
def test_every_dtype_goes_to_the_gpu_and_back_bit_for_bit(kind, shape):
    for dtype in DTYPES:
        array = noise(shape, dtype)
        array.flags.writeable = False
        x = _gpu.from_host(array, kind)
        assert _gpu.describe(x) == (dtype, shape)
        assert_same_bits(_gpu.to_host(transposed(x) if shape else x), array.T)


@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)], ids=str)
def test_an_array_of_a_mapping_shows_the_servers_bytes(kind, lend, shape):
    mapping = lend()
    for dtype in DTYPES:
        array = noise(shape, dtype)
        lend.bytes[512 : 512 + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        assert_same_bits(_gpu.to_host(mapping.array(512, dtype, shape, kind)), array)


@pytest.mark.parametrize("ordinal", [0, 1])
def test_copy_in_writes_any_strides_densely_from_any_gpu_or_the_host(kind, lend, ordinal):
    mapping = lend(writable=True)
    for dtype in DTYPES:
        array = noise((3, 5), dtype)
        mapping.copy_in(256, transposed(_gpu.from_host(array, kind, ordinal)))
        assert lend.bytes[256 : 256 + array.nbytes].tobytes() == array.T.tobytes()
        mapping.copy_in(1024, array)
        assert lend.bytes[1024 : 1024 + array.nbytes].tobytes() == array.tobytes()


def test_queued_work_is_waited_for_before_a_read_and_a_freeze(cupy, driver, lend):
    x, mapping = _gpu.from_host(np.zeros(4, np.uint8), "cupy"), lend(writable=True)
    driver.queued.append(lambda: x.host.fill(1))
    assert _gpu.to_host(x).tolist() == [1] * 4
    driver.queued.append(lambda: x.host.fill(2))
    mapping.copy_in(0, x)
    assert lend.bytes[:4].tolist() == [2] * 4
    edited = mapping.array(0, x.dtype, (4,), "cupy")
    driver.queued.append(lambda: edited.host.fill(3))
    mapping.freeze()
    assert lend.bytes[:4].tolist() == [3] * 4
    assert driver.mapped[edited.data.ptr] == 1
    with pytest.raises(FailedPreconditionError, match="read-only"):
        mapping.copy_in(0, x)


def test_the_pin_outlives_the_last_array_and_then_the_mapping(kind, driver, lend):
    pin, calls_at_release = Pin(), []
    weakref.finalize(pin, lambda: calls_at_release.extend(driver.memory_calls()[-4:]))
    x = transposed(lend(pin=pin).array(0, FLOAT32, (2, 2), kind))
    del pin
    assert (len(driver.mapped), calls_at_release) == (2, [])
    del x
    assert calls_at_release == ["cuCtxSynchronize", "cuMemUnmap", "cuMemAddressFree", "cuMemRelease"]


def test_a_forked_child_leaves_the_driver_alone(driver, lend, monkeypatch):
    mapping = lend()
    calls = len(driver.calls)
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        mapping.close()
    assert len(driver.calls) == calls
    mapping._mapping.close()


def test_nothing_reaches_outside_a_mapping_or_into_a_closed_one(kind, lend):
    mapping = lend(writable=True)
    for offset in (-4, GRANULARITY - 4):
        with pytest.raises(OutOfRangeError, match=f"8 bytes at {offset}"):
            mapping.array(offset, FLOAT32, (2,), kind)
    with pytest.raises(OutOfRangeError):
        mapping.copy_in(GRANULARITY, np.zeros(1))
    with pytest.raises(InvalidArgumentError, match="has no dtype U3: ask for kind='numpy'"):
        mapping.array(0, np.dtype("U3"), (2,), kind)
    mapping.close()
    mapping.close()
    with pytest.raises(FailedPreconditionError, match="no longer mapped"):
        mapping.freeze()


def test_only_the_same_elements_are_tied(kind):
    x, twin = (_gpu.from_host(np.ones((2, 2)), kind) for _ in range(2))
    assert _gpu.identity(x) == _gpu.identity(transposed(transposed(x)))
    assert len({_gpu.identity(each) for each in (x, twin, transposed(x))}) == 3


def test_torchs_lazy_and_sparse_tensors_are_not_taken_for_their_memory(torch):
    x = torch.tensor([1 + 2j], requires_grad=True)
    assert _gpu.to_host(x.conj()).tolist() == [1 - 2j]
    assert _gpu.identity(x) != _gpu.identity(x.conj())
    with pytest.raises(InvalidArgumentError, match="to_dense"):
        _gpu.describe(torch.eye(2).to_sparse())


def test_other_libraries_arrays_are_recognised_by_their_protocols(cupy, monkeypatch):
    class Exporter(SimpleNamespace):
        __dlpack__ = None

        def __dlpack_device__(self):
            if self.device is None:
                raise BufferError
            return self.device, 0

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    x = _gpu.from_host(np.arange(3), "cupy")
    for array in (x, Exporter(array=x, device=2), SimpleNamespace(array=x, __cuda_array_interface__={})):
        assert _gpu.is_gpu_array(array)
        assert _gpu.to_host(array).tolist() == [0, 1, 2]
    assert not any(map(_gpu.is_gpu_array, (np.ones(1), [1], 1, Exporter(device=1), Exporter(device=None))))


def test_a_host_tensor_is_no_gpu_array():
    assert not _gpu.is_gpu_array(needs.module("torch").ones(1))


def test_real_cupy_arrays_hold_the_mapping_and_every_dtype(lend, monkeypatch, driver):
    monkeypatch.setattr(needs.module("cupy").cuda, "is_available", lambda: True)
    for dtype in DTYPES:
        x = lend().array(256, dtype, (3, 5), "cupy")
        assert x.data.ptr - 256 in driver.mapped
        assert (_gpu.is_gpu_array(x), _gpu.describe(x), x.data.device_id) == (True, (dtype, (3, 5)), 1)


def test_a_gpu_is_found_by_its_uuid_or_not_at_all(driver):
    assert [_gpu.can_map(uuid) for uuid in (*UUIDS, bytes(16))] == [True, True, False]
    with pytest.raises(FailedPreconditionError, match="CUDA_VISIBLE_DEVICES"):
        _gpu.GpuMapping(0, GRANULARITY, bytes(16), writable=False, pin=None)
    driver.failures["cuInit"] = [3]
    assert not _gpu.can_map(UUIDS[0])


def test_a_missing_package_or_gpu_names_the_remedy(cupy, monkeypatch):
    cupy.cuda.is_available = lambda: False
    with pytest.raises(FailedPreconditionError, match=r"finds no CUDA GPU.*kind='numpy'"):
        _gpu.from_host(np.ones(1), "cupy")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(FailedPreconditionError, match="cuda12 or cuda13"):
        _gpu.from_host(np.ones(1), "cupy")
    with pytest.raises(InvalidArgumentError, match="'cupy' or 'torch'"):
        _gpu.from_host(np.ones(1), "jax")
