"""The CPU that kernels are compiled for."""

from functools import cache

from llvmlite import binding


@cache
def processor() -> tuple[str, str]:
    """Its name and its features, in LLVM's words."""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def converts_halves() -> bool:
    """Without an instruction for float16, LLVM calls a run-time library that Python does not have."""
    return "+f16c" in processor()[1] or binding.get_process_triple().startswith("aarch64")
