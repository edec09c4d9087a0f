"""When the CPU's kernels are compiled, and where they are kept. Each start is a process of its own."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import tensorhold_server
from tensorhold_server.devices.cpu.jit import stored

PRELUDE = """
import os, sys, numpy as np, psutil
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.cpu import CpuDevice
from tensorhold_server.plan.map import plan_reorder
from tests.devices.conftest import Rig
from tests.devices.test_maps import awkward
from tests.devices.test_reductions import check
from tests.oracle import assert_same_values, cast, sample

rig = Rig(CpuDevice())
compilers = psutil.Process().children

def convert(array, dtype):
    expected = cast(array, dtype)
    src, dst = make_spec(array.dtype, array.shape), make_spec(expected.dtype, array.shape)
    assert_same_values(rig.map(plan_reorder(src, dst), array, dst), expected)
"""
LARGE_SUM = "check(rig, sample(1 << 18), 'sum'); rig.device.kernels.wait(); print(len(compilers()))"


@pytest.fixture
def start(tmp_path):
    def start(script, **variables):
        root = Path(__file__).parents[2]
        env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-c", PRELUDE + script]
        return subprocess.check_output(command, cwd=root, env=env, text=True).split()

    return start


def test_small_tensors_need_no_compiler(start):
    script = "check(rig, sample(9999), 'var'); convert(sample(9999), 'f2')\n"
    assert start(script + "print(len(compilers()), 'llvmlite' in sys.modules)") == ["0", "False"]


@pytest.mark.slow
def test_a_second_start_compiles_nothing(start):
    assert start(LARGE_SUM) == ["1"]
    assert start(LARGE_SUM) == ["0"]


@pytest.mark.slow
def test_a_damaged_or_stale_kernel_is_never_loaded(start, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load = "from tensorhold_server.devices.cpu.jit import stored; print(stored.load('kernel key'))"
    stored.save("kernel key", b"code")
    copy = shutil.copytree(Path(tensorhold_server.__file__).parent, tmp_path / "tensorhold_server")
    assert start(load, PYTHONPATH=str(tmp_path)) == ["b'code'"]
    with (copy / "devices/cpu/jit/casts.py").open("a") as file:
        file.write("# edited\n")
    assert start(load, PYTHONPATH=str(tmp_path)) == ["None"]

    (kernel,) = (tmp_path / "cache").rglob("kernel_*")
    kernel.write_bytes(kernel.read_bytes()[:-1])
    assert stored.load("kernel key") is None


@pytest.mark.slow
def test_a_plain_cpu_with_no_cache_maps_on_numpy_and_then_on_the_kernel(start):
    script = """
from tensorhold_server.devices.cpu import general
from llvmlite import binding
binding.get_host_cpu_name, binding.get_host_cpu_features = lambda: "generic", binding.FeatureMap
halves, floats = np.arange(1 << 18).astype('u2').view('f2'), np.tile(awkward(np.dtype('f4')), 99)[: 1 << 17]
convert(halves, 'f4'), convert(floats, 'f2')
print(rig.device.kernels.wait(0), rig.device.kernels.wait())
del general.map_box
convert(halves, 'f4'), convert(floats, 'f2')
"""
    assert start(script, XDG_CACHE_HOME=os.devnull) == ["False", "True"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("build.source = lambda key: 'no IR'", "parsing error"),
        ("run_instead('kill -9 $$')", "crashed or hung"),
        ("run_instead('exec sleep 100'); library.COMPILE_SECONDS = 0.1", "crashed or hung"),
        ("sys.modules['llvmlite'] = None", "llvmlite"),
    ],
    ids=["refusing", "crashing", "hanging", "no LLVM"],
)
def test_a_compiler_that_does_not_work_is_logged_once_and_changes_no_answer(start, tmp_path, capfd, fault, cause):
    script = f"""
from tensorhold_server.devices.cpu.jit import library
{"from tensorhold_server.devices.cpu.jit import build" if "build" in fault else ""}
def run_instead(command):
    sys.executable = {str(tmp_path / "python")!r}
    print("#!/bin/sh", command, sep=os.linesep, file=open(sys.executable, "w"))
    os.chmod(sys.executable, 0o700)
{fault}
for _ in range(2):
    check(rig, sample(1 << 18), 'var'), convert(sample(1 << 18), 'f2')
    rig.device.kernels.wait()
print(len(compilers()))
"""
    assert start(script) == ["0"]
    log = capfd.readouterr().err
    assert log.count("cannot compile") == 1
    assert cause in log
    assert "Traceback" not in log


@pytest.mark.slow
def test_a_compiler_ends_with_a_killed_server(start):
    script = """
convert(sample(1 << 18), "f2")
rig.device.kernels.wait()
print(compilers()[0].pid, flush=True)
os._exit(0)
"""
    (pid,) = map(int, start(script))
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
