"""Three numba loops, each specialised by linking in vector steps that are written for one kernel key.

In the server, `library` finds the machine code for one of the `kernel_keys`, and `calls` runs it. `compiler`
is the child process in which `build` makes that code, from `loops` and the steps in `moves` and `folds`.
"""
