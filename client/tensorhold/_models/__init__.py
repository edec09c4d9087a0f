"""Structures that hold many arrays, taken apart into named tensors and put together again. None of it does I/O."""
