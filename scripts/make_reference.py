"""Prints docs/reference.md, from the client's docstrings. `make reference` writes it there."""

import inspect
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from unittest import mock

import tensorhold as th

HEAD = """\
<!-- Made from the docstrings by `make reference`. Change those, and not this file. -->

# Reference

Every public name, after `import tensorhold as th`. [The tensor API](tensors.md) has examples, the rules that calls
share, and Python's syntax, such as `store[name]` and `t += x`."""

SECTIONS = {
    "Connecting": ["connect", "embedded"],
    "Stores and tensors": ["Store", "Tensor", "Watch"],
    "Kernels": ["Kernel", "Event", "In", "Out", "InOut", "Local"],
    "Releases": ["Release", "OpenRelease", "ShardedTensor", "Shard"],
}
HAS_CONSTRUCTOR = (th.In, th.Out, th.InOut, th.Local, th.Shard)  # the others are only ever returned
FIELD = re.compile(r"^    (?P<name>[a-z]\w*): (?P<type>.+?)(?: = .+?)?(?:  # (?P<note>.*))?$", re.MULTILINE)


def page() -> Iterator[str]:
    """Its paragraphs."""
    errors = [name for name in th.__all__ if name.endswith("Error")]
    placed = {*errors, *(name for names in SECTIONS.values() for name in names)}
    sections = {**SECTIONS, "Results": [name for name in th.__all__ if name not in placed]}
    yield HEAD
    yield links([*sections, "PyTorch", "asyncio", "Errors"])
    for title, names in sections.items():
        yield f"## {title}"
        for name in names:
            yield from entry(f"th.{name}", getattr(th, name))

    yield "## PyTorch"
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in ("torch", "torch.utils.weak")}):
        module = import_module("tensorhold.torch")  # without PyTorch, which is optional and slow to import
    for name in module.__all__:
        yield from entry(f"th.torch.{name}", getattr(module, name))

    yield "## asyncio"
    yield "Each has the methods of the blocking one, to await. [asyncio](asyncio.md) has the forms that differ."
    yield table(["Name", "Meaning"], [(f"`th.aio.{name}`", doc(getattr(th.aio, name))) for name in th.aio.__all__])

    yield "## Errors"
    kinds = [getattr(th, name) for name in errors]
    rows = [(f"`th.{kind.__name__}`", bases(kind), doc(kind)) for kind in kinds]
    yield table(["Error", "Derives from", "Meaning"], rows)


def entry(name: str, thing: Any, level: int = 3, owner: str = "") -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if not inspect.isclass(thing) or thing in HAS_CONSTRUCTOR:
        yield f"`{name.rpartition('.')[2]}{signature(thing, owner)}`"
    yield doc(thing)
    if inspect.isclass(thing) and thing not in HAS_CONSTRUCTOR:
        yield from members(thing)


def members(kind: type) -> Iterator[str]:
    own = {name: member for name, member in inspect.getmembers(kind) if is_public(name, member)}
    fields = FIELD.finditer(inspect.getsource(kind)) if hasattr(kind, "__match_args__") else ()
    rows = [(f"`{field['name']}`", f"`{field['type']}`", field["note"] or "") for field in fields]
    if any(note for *_, note in rows):
        yield table(["Field", "Type", "Note"], rows)
    elif rows:
        yield "Fields: " + ", ".join(name if typed == "`Any`" else f"{name} ({typed})" for name, typed, _ in rows) + "."
    methods = {f"{kind.__name__}.{name}": member for name, member in own.items() if callable(member)}
    if rows := [(f"`{name}`", doc(member)) for name, member in own.items() if not callable(member)]:
        yield table(["Attribute", "Meaning"], rows)
    if len(methods) > 5:
        yield links(list(methods), shown=lambda name: f"`{name.partition('.')[2]}`")
    for name, method in methods.items():
        yield from entry(name, method, level=4, owner=kind.__name__)


def is_public(name: str, member: Any) -> bool:
    """Whether it is a method or a property of ours, and not of a base class such as dict."""
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    is_ours = inspect.isfunction(function) and function.__module__.startswith("tensorhold.")
    return is_ours and (name == "__call__" or not name.startswith("_"))


def signature(thing: Any, owner: str) -> str:
    """The parameters without their types, and the result's type unless that says nothing."""
    whole = inspect.signature(thing)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    result = inspect.formatannotation(whole.return_annotation)
    result = re.sub(r"~(\w+)Type", r"\1", result)  # a type variable, such as TensorType, is named after its class
    result = re.sub(r"'|\b(\w+\.)+", "", result).replace("Self", owner)
    says_nothing = inspect.isclass(thing) or result == "None" or re.search(r"\bAny\b|\[None\]", result)
    shown = str(inspect.Signature(parameters)).replace("'", '"').replace("Ellipsis", "...")
    return shown + ("" if says_nothing else f" -> {result}")


def bases(kind: type) -> str:
    return ", ".join(f"`{base.__name__}`" for base in kind.__bases__)


def doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__)


def links(headings: list[str], shown: Any = str) -> str:
    return " ·\n".join(f"[{shown(each)}](#{each.lower().replace('.', '').replace(' ', '-')})" for each in headings)


def table(heads: list[str], rows: list[tuple[str, ...]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in [heads, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---" * len(heads) + "|", *(f"| {line} |" for line in lines[1:])])


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    print("\n\n".join(page()))
