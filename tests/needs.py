"""What some tests need beyond the plain install. In CI, no_skips.py turns a skip into a failure."""

import functools
import importlib.util
import itertools
import os
import subprocess
import sys

import pytest

from tests.cuda_emulator import build

IN_CI = bool(os.environ.get("TENSORHOLD_TEST_NO_SKIPS"))

_PROBES = {
    "opencl": "import pyopencl; assert pyopencl.get_platforms()[0].get_devices()",
    "cuda": "import cupy; assert cupy.cuda.is_available()",
}


def require(present, what):
    if not present:
        pytest.skip(f"needs {what}")


def module(name):
    for package in itertools.accumulate(name.split("."), "{}.{}".format):  # `find_spec` imports those above
        require(importlib.util.find_spec(package), f"the {package} package")
    return importlib.import_module(name)


@functools.cache
def _has(kind):
    # In another process, so that this one may still fork.
    return subprocess.run([sys.executable, "-c", _PROBES[kind]], capture_output=True).returncode == 0


def device(name):
    if name.startswith("opencl"):
        require(_has("opencl"), "pyopencl and an OpenCL driver, such as PoCL")
    if name.startswith("cuda"):
        require(_has("cuda"), "a CUDA GPU and CuPy")
    return name


def cuda_torch():
    """The emulator cannot run it, so a test that calls this is marked `hardware`."""
    torch = module("torch")
    require(torch.cuda.is_available(), "a CUDA build of torch")
    return torch


def emulator():
    require(not build.missing(), f"{', '.join(build.missing())} for the CUDA emulator")


def model_file(repository, filename="model.safetensors"):
    hub = module("huggingface_hub")
    cached = hub.try_to_load_from_cache(repository, filename)
    if not isinstance(cached, str):
        require(IN_CI, f"a download: hf download {repository} {filename}")
        return hub.hf_hub_download(repository, filename)
    return cached


DEVICES = ["cpu", "opencl:0", pytest.param("cuda:0", marks=pytest.mark.gpu)]
