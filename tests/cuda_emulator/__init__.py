"""A CUDA driver on host memory, under which the real CuPy, cuda-bindings and NVRTC run. See README.md."""

import array
import fcntl
import os
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests import kernel_cache
from tests.cuda_emulator import build

SYNCS = frozenset(
    {"cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize"}
    | {"cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize"}
)


class Settings(NamedTuple):
    gpus: int = 1
    memory_mib: int = 4096  # of each GPU
    capability: int = 90
    exports: bool = True  # whether memory can be shared with other processes
    exclusive: bool = False  # the compute mode in which only one process may have a context on a GPU
    mps: bool = False  # whether processes share each GPU through MPS, which makes an exclusive one open to all
    mig: bool = False  # whether the GPUs are instances of one card
    backwards: bool = False  # whether a kernel's blocks and threads run from last to first


class Call(NamedTuple):
    pid: int
    name: str  # without a suffix such as _v2
    gpu: int  # the calling thread's current one, as its process numbers them, or -1
    status: int


def environment(folder, **settings):
    """The variables that put a process, and its children, on a new emulated machine, with its state in `folder`."""
    Path(folder, "injected").mkdir(parents=True)
    Path(folder, "trace").touch()
    kernel_cache.share_with(build.CACHE)
    own = {
        **{name: int(value) for name, value in Settings(**settings)._asdict().items()},
        "folder": folder,
        "kernels": build.kernel_folder(),
        "python": sys.executable,
        "translator": build.HERE / "ptx",
    }
    searched = {"LD_LIBRARY_PATH": build.driver_folder(), "PYTHONPATH": build.HERE / "site"}
    return {
        **{f"CUDA_EMULATOR_{name.upper()}": str(value) for name, value in own.items()},
        **{name: os.pathsep.join(filter(None, [str(first), os.getenv(name)])) for name, first in searched.items()},
        **kernel_cache.environment(build.CACHE),
        "CUDA_CACHE_DISABLE": "1",
        "CUPY_ACCELERATORS": "",  # CUB needs warp shuffles
    }


def running():
    """The emulator that this process is on, if it is on one."""
    return Emulator(folder) if (folder := os.environ.get("CUDA_EMULATOR_FOLDER")) else None


class Emulator:
    """What the processes on an emulated machine have done, and what their next calls will meet.

    Where a method takes a `pid`, the default is this process, and `...` stands for every process.
    """

    def __init__(self, folder):
        self._folder = Path(folder)

    @staticmethod
    def uuid(number):
        """Of the machine's GPU of that number, whatever a process calls it."""
        return bytes(0 if i % 5 == 4 else 0x80 + 16 * number + i for i in range(16))

    def calls(self, pid=None):
        """In order. A context's start and end show as the calls contextCreated and contextDestroyed."""
        lines = (self._folder / "trace").read_text().split("\n")[:-1]
        calls = (Call(int(caller), name, int(gpu), int(status)) for caller, name, gpu, status in map(str.split, lines))
        return [call for call in calls if pid is ... or call.pid == (pid or os.getpid())]

    @contextmanager
    def recording(self, pid=None):
        """Gives a list that, after the block, holds the names of the calls made during it."""
        names, before = [], len(self.calls(pid))
        try:
            yield names
        finally:
            names += [call.name for call in self.calls(pid)[before:]]

    def contexts(self, pid=None):
        """The GPUs on which the process has a context, as it numbers them."""
        calls = Counter((call.name, call.gpu) for call in self.calls(pid))
        return {gpu for _, gpu in calls if calls["contextCreated", gpu] > calls["contextDestroyed", gpu]}

    def mappings(self, pid=None):
        """How many the process has open, of those that cuMemMap makes."""
        done = self._successes(pid)
        return done["cuMemMap"] - done["cuMemUnmap"]

    def holds_nothing(self, pid=None):
        """Whether the process has given back every mapping, reservation, handle and pushed context."""
        done = self._successes(pid)
        return (
            done["cuMemMap"] == done["cuMemUnmap"]
            and done["cuMemAddressReserve"] == done["cuMemAddressFree"]
            and done["cuMemCreate"] + done["cuMemImportFromShareableHandle"] == done["cuMemRelease"]
            and done["cuCtxPushCurrent"] == done["cuCtxPopCurrent"]
        )

    def inject(self, name, *statuses, pid=None):
        """The next calls of that name do nothing, and return these statuses in turn. A 0 lets a call through.

        A status that cuda.h calls fatal, such as 700 or 721, then fails the process's later calls too.
        """
        path = self._folder / "injected" / (name if pid is ... else f"{name}.{pid or os.getpid()}")
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.truncate(0)
            file.write(array.array("i", reversed(statuses)))

    def _successes(self, pid):
        return Counter(call.name for call in self.calls(pid) if not call.status)
