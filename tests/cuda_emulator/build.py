"""Builds the driver on demand, under build/. Each product's folder is named after a digest of its sources."""

import fcntl
import functools
import hashlib
import importlib.metadata
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build/cuda-emulator"
CACHE = BUILD / "cache"  # the emulator's cubins hold PTX, so they must never reach a cache that a real GPU reads
_PACKAGES = ("cupy-cuda13x", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-crt")
_FLAGS = [
    "-std=c++20",
    "-O1",
    "-Wall",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wl,-Bsymbolic,-soname,libcuda.so.1",
]


@functools.cache
def missing():
    """The tools and packages that the emulator needs and this machine lacks."""
    absent = [tool for tool in ("gcc", "g++") if not shutil.which(tool)]
    return absent + [name for name in _PACKAGES if not any(importlib.metadata.distributions(name=name))]


@functools.cache
def driver_folder():
    """The folder that holds libcuda.so.1."""
    folder = _folder("driver", HERE.glob("driver/*"))
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so.1").exists():
            headers = importlib.metadata.distribution("nvidia-cuda-crt").locate_file("nvidia/cu13/include")
            sources = sorted(HERE.glob("driver/*.cpp"))
            subprocess.run(["g++", *_FLAGS, "-isystem", headers, *sources, "-o", folder / "unfinished"], check=True)
            (folder / "unfinished").rename(folder / "libcuda.so.1")
    return folder


@functools.cache
def kernel_folder():
    """Where the driver keeps translated kernels."""
    return _folder("kernels", [*HERE.glob("ptx/*.*"), HERE / "driver/launch.h"])


def _folder(name, sources):
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()
    folder = BUILD / f"{name}-{digest[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
