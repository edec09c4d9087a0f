"""Vectorised kernels, each written in LLVM's IR for one kernel key.

`library` finds the machine code for one of the `kernel_keys`, and `calls` runs it. Where there is none yet, `build`
writes one of the `loops` around the steps in `moves` or `folds`, and `compiler`, a child process, compiles that.
"""
