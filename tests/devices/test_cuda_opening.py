"""Which GPUs open, what they then offer, and which errors end them."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.system import cuda
from tensorhold_server.devices import open_device
from tensorhold_server.devices.base import DeviceLostError
from tests import needs
from tests.devices.conftest import Rig
from tests.devices.test_gpu_kernels import check_reorder
from tests.devices.test_reductions import check
from tests.oracle import sample
from tests.servers import Server


@pytest.mark.emulated(capability=61)
def test_a_card_that_cuda_13_has_dropped_is_told_of_the_cuda12_extra(emulator):
    with pytest.raises(th.FailedPreconditionError, match=r"cuda:0.*capability 6\.1.*the cuda12 extra"):
        open_device("cuda:0")
    assert not emulator.contexts()


@pytest.mark.parametrize(("capability", "remedy"), [(37, "too old for CUDA 12"), (990, "Upgrade")])
def test_a_card_that_no_extra_knows_is_refused_with_the_cause(capability, remedy):
    needs.module("cuda.bindings")
    with pytest.raises(th.FailedPreconditionError, match=remedy):
        needs.module("tensorhold_server.devices.gpu.nvrtc").check_capability(capability)


@pytest.mark.emulated
def test_a_gpu_that_cannot_run_a_kernel_does_not_open(emulator):
    emulator.inject("cuLaunchKernel", 209)
    with pytest.raises(th.FailedPreconditionError, match=r"cannot open cuda:0: .* is not usable: CUDA_ERROR"):
        open_device("cuda:0")
    assert emulator.holds_nothing()


@pytest.mark.emulated
def test_a_warmed_gpu_loads_no_program_for_small_work(emulator):
    rig = Rig(open_device("cuda:0"))
    rig.device.warm()
    assert rig.device.programs.wait(120)
    with emulator.recording() as names:
        check_reorder(rig, sample((2, 16, 9, 16)), "NCHW", "NHWC")
        check(rig, sample((99, 70)), "var", (0,))
        check(rig, sample((9, 70)), "sum", (1,))
    assert "cuLaunchKernel" in names
    assert not [name for name in names if name.startswith("cuModule")]


def test_every_error_after_which_cuda_h_demands_a_new_process_is_fatal():
    fatal = needs.module("cupy") and needs.module("tensorhold_server.devices.cuda").FATAL
    header = Path(needs.module("cuda.pathfinder").find_nvidia_header_directory("cudart"), "cuda.h").read_text()
    comments = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*CUDA_ERROR_\w+\s*=\s*(\d+)", header, re.DOTALL)
    demanded = {int(code) for comment, code in comments if "relaunched" in comment}
    assert {700, 721, 810, 911} <= demanded <= fatal


@pytest.mark.emulated
def test_a_client_that_mps_has_terminated_loses_its_device(emulator):
    rig = Rig(open_device("cuda:0"))
    emulator.inject("cuLaunchKernel", 810)
    with pytest.raises(DeviceLostError, match="cuda:0 failed"):
        check(rig, sample(9), "sum")


@pytest.mark.emulated(gpus=2, mig=True)
def test_instances_of_one_card_have_their_own_uuids(emulator):
    assert [gpu.uuid for gpu in cuda.gpus()] == [emulator.uuid(0), emulator.uuid(1)]


@pytest.mark.parametrize(
    "cause",
    [
        pytest.param("exclusive-process mode", marks=pytest.mark.emulated(exclusive=True)),
        pytest.param("cannot lend its memory", marks=pytest.mark.emulated(exports=False)),
    ],
    ids=["exclusive", "no exports"],
)
def test_a_gpu_that_others_cannot_map_says_so_and_is_viewed_in_host_memory(emulator, cause):
    array = sample(300_000)
    with Server("--device", "cuda:0") as server, server.connect("local") as store:
        tensor = store.put("t", array)
        assert tensor.device == "cuda:0"
        np.testing.assert_array_equal(tensor.view("torch").numpy(), array)
        assert cause in server.log
        assert not emulator.contexts()


@pytest.mark.emulated(exclusive=True, mps=True)
def test_under_mps_an_exclusive_gpu_still_lends_its_memory(emulator):
    with th.embedded(device="cuda:0") as store:
        assert store.put("t", np.arange(5)).view("cupy").get().tolist() == [0, 1, 2, 3, 4]
    assert "cuMemImportFromShareableHandle" in [call.name for call in emulator.calls()]
