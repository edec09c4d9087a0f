"""The CPU that kernels are compiled for: this one, unless numba's own variables name another."""

import os
from functools import cache

from llvmlite import binding


@cache
def processor() -> tuple[str, str]:
    """Its name and its features, in LLVM's words."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def converts_halves() -> bool:
    """Without an instruction for float16, LLVM calls a run-time library that Python does not have."""
    return "+f16c" in processor()[1] or binding.get_process_triple().startswith("aarch64")


def new_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name, features = processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=2, codemodel="jitdefault", jit=True)
