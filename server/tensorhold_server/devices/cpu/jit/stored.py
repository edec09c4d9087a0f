"""Machine code on disk and in memory."""

import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from tensorhold._common.tensor import dtypes
from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey
from tensorhold_server.devices.cpu.jit.target import processor

_DIGEST_BYTES = hashlib.sha256().digest_size
# Everything but the kernel key that the code depends on, so that no stale kernel is ever found.
_FILES = (*sorted(Path(__file__).parent.glob("*.py")), Path(dtypes.__file__))
_INPUTS = [path.read_bytes() for path in _FILES], llvmlite.__version__, processor()
_EDITION = hashlib.sha256(repr(_INPUTS).encode()).hexdigest()[:32]
_linking = threading.Lock()


def symbols(key: KernelKey) -> tuple[str, str]:
    """The names of a kernel's two functions."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return f"kernel_{digest}", f"shares_{digest}"


def _path(key: KernelKey) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "tensorhold", "kernels", _EDITION, symbols(key)[0])


def save(key: KernelKey, code: bytes) -> None:
    with suppress(OSError, RuntimeError):  # without a cache, or a home, the next start compiles again
        path = _path(key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)


def load(key: KernelKey) -> bytes | None:
    """The saved code, if it is whole and nobody else could have put it there."""
    with suppress(OSError, RuntimeError), _path(key).open("rb") as file:
        digest, code = file.read(_DIGEST_BYTES), file.read()
        if os.fstat(file.fileno()).st_uid in (0, os.geteuid()) and digest == hashlib.sha256(code).digest():
            return code
    return None


@cache
def _engine() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def link(key: KernelKey, code: bytes) -> list[int]:
    """The addresses of the kernel's functions, which stay in memory for good."""
    with _linking:
        _engine().add_object_file(binding.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return list(map(_engine().get_function_address, symbols(key)))
