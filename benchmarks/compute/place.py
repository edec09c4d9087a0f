"""Where a row computes, and how arrays and libraries are readied there."""

import importlib
import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.data import GIB, MIB, Array, noise, raw, same, stamp
from benchmarks.rows import Skip, Target
from benchmarks.timing import Side
from tests import cuda_emulator

EMULATED = bool(cuda_emulator.running())  # then the GPU's rows are only rehearsed, at small sizes

_MEANS = {"reorder": 2.5, "reduce": 4}  # the targets for the CPU

Setting = tuple[str, Callable[[], Any]]  # the end of a label, and what selects it


class Cpu:
    device, kind, library, floor = "cpu", "numpy", "NumPy", "memcpy, 1 thread"
    pooled: tuple[str, ...] = ("NumPy", "PyTorch", "OpenCV")  # only the best of these counts

    @property
    def xp(self) -> Any:
        return np

    def targets(self, group: str, nbytes: int) -> list[Target]:
        return [Target(self.pooled, 0.9, _MEANS[group], group) if nbytes >= 64 * MIB else Target(self.pooled)]

    def repeats(self, nbytes: int) -> int:
        """How many times a case is repeated along its first axis, which spares the oracle a huge one."""
        return 1

    def torch(self, bench: Bench) -> Any:
        return bench.optional("torch")

    def threads(self, set_count: Callable[[int], Any]) -> Iterator[Setting]:
        for count in sorted({1, len(os.sched_getaffinity(0))}):
            yield f"{count} thread{'s' * (count > 1)}", partial(set_count, count)

    def finish(self) -> None:
        """Wait for queued work."""

    def to_host(self, array: Any) -> Any:
        return array

    def repeated(self, array: Array, repeats: int, axis: int = 0) -> Any:
        rows = self.xp.asarray(raw(array)).reshape(math.prod(array.shape[:axis]), -1)
        shape = [extent * repeats if i == axis else extent for i, extent in enumerate(array.shape)]
        return (self.xp.tile(rows, (1, repeats)) if repeats > 1 else rows).view(array.dtype).reshape(shape)

    def copying(self, nbytes: int) -> Side:
        """The floor under work that reads and writes so many bytes in all."""
        repeats = self.repeats(min(nbytes, 64 * MIB))
        source = self.repeated(noise((max(nbytes // 2 // repeats, 2),)), repeats)
        out = self.xp.ones_like(source)
        return Side(lambda: (self.copy(out, source), self.finish()), lambda _: same(out, source), partial(stamp, out))

    def copy(self, out: Any, source: Any) -> None:
        np.copyto(out, source)


class Gpu(Cpu):
    device, kind, library, floor = "cuda:0", "cupy", "CuPy", "device copy"
    pooled = ()

    @property
    def xp(self) -> Any:
        if reason := why_no_gpu():
            raise Skip(reason)
        return importlib.import_module("cupy")

    def targets(self, group: str, nbytes: int) -> list[Target]:
        return [Target((self.floor,), 0.8), Target(("CuPy",), None, 2, group), Target(("PyTorch",), 1, 1, group)]

    def repeats(self, nbytes: int) -> int:
        return 2 if EMULATED else -(-4 * GIB // nbytes)

    def torch(self, bench: Bench) -> Any:
        torch = bench.optional("torch")
        if torch and not torch.cuda.is_available():
            return bench.note("left out PyTorch: it is not a CUDA build")
        return torch

    def threads(self, set_count: Callable[[int], Any]) -> Iterator[Setting]:
        yield "CUDA", lambda: None

    def finish(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    def to_host(self, array: Any) -> Any:
        return array.get()

    def copy(self, out: Any, source: Any) -> None:
        out.data.copy_from_device(source.data, source.nbytes)


CPU, GPU = Cpu(), Gpu()


@cache
def why_no_gpu() -> str | None:
    try:
        return None if importlib.import_module("cupy").cuda.is_available() else "CuPy finds no CUDA GPU"
    except ImportError:
        return "no CUDA GPU can be used without CuPy"


def as_torch(torch: Any, array: Any) -> Any:
    """The same memory, in any dtype, from NumPy or CuPy."""
    return torch.from_dlpack(raw(array)).view(getattr(torch, array.dtype.name)).reshape(array.shape)
