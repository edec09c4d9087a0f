"""CUDA C to machine code. CuPy's own compiler would flush subnormals to zero, whatever it is told."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from tensorhold._common.errors import FailedPreconditionError, KernelError

EXACT = ("--ftz=false", "--fmad=false")
_OLDEST_OF_CUDA_12 = 50


class Compiled(NamedTuple):
    code: bytes
    log: str


def compile_cuda(source: str, arch: str, options: Sequence[str] = ()) -> Compiled:
    """A cubin for an `arch` such as sm_90, or PTX for one such as compute_90. Needs no GPU, and releases
    the GIL. Source that does not compile raises KernelError, with the log."""
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={arch}", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise KernelError(log.strip() or status.name)
        if arch.startswith("compute_"):
            return Compiled(_output(program, "PTX").rstrip(b"\0"), log)
        return Compiled(_output(program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def check_capability(capability: int) -> None:
    """Refuse a GPU that this NVRTC has no code generator for. `capability` is such as 90, for 9.0."""
    supported, (major, minor) = _call("nvrtcGetSupportedArchs"), _call("nvrtcVersion")
    if capability in supported:
        return
    if capability >= min(supported):
        remedy = "Install tensorhold with the cuda13 extra" if major < 13 else "Upgrade the nvidia-cuda-nvrtc package"
    elif capability >= _OLDEST_OF_CUDA_12:
        remedy = "Install tensorhold with the cuda12 extra, in place of cuda13"
    else:
        remedy = "It is too old for CUDA 12 too"
    raise FailedPreconditionError(
        f"CUDA {major}.{minor} does not compile for compute capability {capability / 10}. {remedy}"
    )


def cached_cubin(source: str, arch: str) -> bytes:
    """With exact arithmetic. Where the cache cannot be written, each process compiles for itself."""
    key = hashlib.sha256(repr((source, arch, EXACT, _call("nvrtcVersion"))).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tensorhold", "cubins")
    with suppress(OSError):
        saved = (folder / key).read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():  # the driver trusts what it loads
            return saved[32:]
    cubin = compile_cuda(source, arch, EXACT).code
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(file.name, folder / key)
    return cubin


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *outputs = getattr(nvrtc, name)(*arguments)
    except RuntimeError as error:  # the bindings load the library at their first call
        raise FailedPreconditionError(
            "the NVRTC library is missing: install tensorhold with the cuda12 or cuda13 extra"
        ) from error
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return outputs[0] if len(outputs) == 1 else outputs


def _output(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)
