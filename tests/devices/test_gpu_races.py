"""Small cases of every GPU kernel under Oclgrind, which reports races and stray accesses that give the right result.

Oclgrind is an OpenCL driver, and a process has only the drivers that it started with. So the tests run this module.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorhold._common.tensor.index import parse_index, select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices import open_device
from tensorhold_server.devices.gpu import program
from tensorhold_server.plan.map import plan_gather, plan_scatter
from tests import needs
from tests.devices.conftest import Rig, waiting
from tests.devices.test_gpu_kernels import check_reorder
from tests.devices.test_reductions import check
from tests.oracle import assert_same_bits, sample

KERNELS = {path.stem for path in Path(program.__file__).parent.glob("src/*.h") if "KERNEL void" in path.read_text()}


def transposes(rig):
    check_reorder(rig, sample((1, 3, 16, 16), "uint8"), "NHWC", "NCHW", "float32")
    check_reorder(rig, sample((1, 67, 5, 13), "float16"), "NCHW", "NHWC")
    check_reorder(rig, sample((1, 6, 8, 24), "float32"), "NCHW", "NCHW4c")


def strided_maps(rig):
    check_reorder(rig, sample((2, 5, 3, 67), "uint8"), "NCHW", "NCHW", "float16")
    table, rows = sample((9, 35), "uint8"), select((9, 35), parse_index(np.s_[np.array([7, 0, 3]), 1::2]))
    spec, dense = make_spec(table.dtype, table.shape), make_spec(table.dtype, rows.shape)
    assert_same_bits(rig.map(plan_gather(spec, rows, spec.dtype), table, dense), table[[7, 0, 3], 1::2])
    values, expected = sample(rows.shape, "uint8", seed=1), table.copy()
    expected[[7, 0, 3], 1::2] = values
    assert_same_bits(rig.map(plan_scatter(dense, spec, rows), values, table), expected)


def row_reductions(rig):
    check(rig, sample((3, 1001), "float32"), "var", (1,))
    check(rig, sample((2, 4099), "uint8"), "argmax", (1,))


def column_reductions(rig):
    check(rig, sample((301, 3), "uint8"), "sum", (0,))
    check(rig, sample((2, 6, 5, 16), "float16"), "std", (0, 2, 3), "NCHW4c")


CASES = {case.__name__: case for case in (transposes, strided_maps, row_reductions, column_reductions)}


def run_cases(names, removed):
    """In the general programs and then the specialised ones, without the text `removed`. Prints each that ran."""
    text = program._text
    program._text = lambda name: text(name).replace(removed, "")
    rig = Rig(device := open_device("opencl:0"))
    assert "Oclgrind" in device.description
    for case in names:
        CASES[case](rig)
    device.specialise_from, device.programs.get_if_ready = 0, waiting(device.programs)
    for case in names:
        CASES[case](rig)
    print(*{each.kernel.name for each in device._functions})


def under_oclgrind(folder, *cases, removed=""):
    """The finished process, and Oclgrind's reports, which do not change its status."""
    needs.module("pyopencl")
    needs.require(shutil.which("oclgrind"), "oclgrind")
    library = Path(shutil.which("oclgrind")).parents[1] / "lib/oclgrind/liboclgrind-rt-icd.so"
    (folder / "oclgrind.icd").write_text(str(library))
    variables = {
        "OCL_ICD_VENDORS": str(folder),
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",  # its optimiser gives wrong results
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",  # two writes of the same value are a race too
        "OCLGRIND_LOG": str(folder / "reports"),
        "OCLGRIND_MAX_ERRORS": "3",
        "OCLGRIND_NUM_THREADS": "1",
        "PYOPENCL_NO_CACHE": "1",
    }
    command = [sys.executable, "-m", __name__, removed, *cases]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | variables, capture_output=True, text=True)
    return done, (folder / "reports").read_text()


@pytest.mark.races
def test_no_kernel_races_or_strays(tmp_path):
    done, reports = under_oclgrind(tmp_path, *CASES)
    assert not reports, reports
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == KERNELS


@pytest.mark.races
@pytest.mark.parametrize("case", ["transposes", "row_reductions"])
def test_a_kernel_without_its_barrier_is_reported(tmp_path, case):
    _, reports = under_oclgrind(tmp_path, case, removed="BARRIER;")
    assert "data race" in reports


if __name__ == "__main__":
    run_cases(sys.argv[2:], removed=sys.argv[1])
