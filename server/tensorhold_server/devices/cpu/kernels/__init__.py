"""Three numba loops, each specialised by linking in vector steps that are written for one recipe.

The server imports `recipes` and `library`. The other modules run in the compiler's process.
"""
