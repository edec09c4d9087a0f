"""The blocking client: the shared operations, and the parts of Python's syntax that cannot be awaited."""
