"""Three numba loops, each specialised by linking in vector steps that are written for one recipe.

In the server, `library` finds the machine code for one of the `recipes`, and `calls` runs it. `compiler`
makes that code in a child process, from `loops` and the steps in `moves` and `folds`.
"""
