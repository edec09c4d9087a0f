"""Each module is one table: its docstring's first line is the title, and `rows(bench)` gives the rows."""

import importlib
from types import ModuleType

NAMES = [
    "same-host",
    "remote",
    "asyncio-client",
    "durable",
    "cpu-reorder",
    "first-minute",
    "cpu-reduce",
    "in-place",
    "rows",
    "appends",
    "launch",
    "files",
    "footprint",
    "cliffs",
    "cluster",
    "gpu",
    "width",
]


def table(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def title(name: str) -> str:
    return (table(name).__doc__ or name).splitlines()[0].rstrip(".")
