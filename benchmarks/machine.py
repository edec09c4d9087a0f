"""The hardware and the versions that figures were measured on."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.data import GIB

_PACKAGES = re.compile(
    r"tensorhold|numpy|llvmlite|grpcio|protobuf|ray|vineyard|redis|hiredis|pyarrow|torch|opencv.*|safetensors|pyopencl|cupy.*"
)


def describe() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / GIB
    installed = {found.name: found.version for found in metadata.distributions() if _PACKAGES.fullmatch(found.name)}
    if redis := re.search(r"v=(\S+)", _output("redis-server", "--version")):
        installed["redis-server"] = redis[1]
    return {
        "CPU": f"{model[1] if model else platform.machine()}, {cores} cores, {memory:.0f} GiB",
        "GPU": _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader") or "none",
        "System": f"Linux {platform.release()}, Python {platform.python_version()}",
        "Versions": ", ".join(f"{name} {version}" for name, version in sorted(installed.items())),
    }


def _output(*command: str) -> str:
    done = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
    return "; ".join(done.stdout.splitlines()) if done and done.returncode == 0 else ""
