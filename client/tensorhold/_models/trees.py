"""Nested dicts, lists and tuples as named arrays, plus one more array that holds the rest as JSON.

In that JSON a list, a string, a number, a bool and None stand for themselves. Everything else is an object with one
member, which says what it is:

    {"dict": [[key, value], ...]}    {"tuple": [value, ...]}    {"tensor": name}
    {"complex": [real, imaginary]}   {"scalar": [NumPy dtype, number]}
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorhold._arrays.sources import on_host
from tensorhold._calls.handle import Handle
from tensorhold._calls.requests import builder
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, quote
from tensorhold._common.tensor.dtypes import UINT8, as_dtype, dtype_name

STRUCTURE = ".tree"  # the name of the array that holds the JSON
MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_NAME_BYTES = 512  # half of what a name may have, which leaves the rest for prefixes
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__")

_Path: TypeAlias = tuple[str | int, ...]


@builder
def flatten(tree: Any) -> dict[str, Any]:
    """The arrays by name, with the structure among them."""
    flattener = _Flattener()
    structure = json.dumps(flattener.visit(tree, ()), ensure_ascii=False, separators=(",", ":"))
    return flattener.arrays | {STRUCTURE: np.frombuffer(structure.encode(errors="surrogatepass"), UINT8)}


class _Flattener:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {STRUCTURE: None}
        self._repeats = Counter[str]()
        self._values = 0

    def visit(self, value: Any, path: _Path) -> Any:
        """What stands for the value in the JSON."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise InvalidArgumentError(f"a tree has at most {MAX_VALUES} values. Make arrays of its long lists")
        if isinstance(value, np.generic) and not isinstance(value, str | bytes | np.void):
            return {"scalar": [dtype_name(as_dtype(value.dtype)), self.visit(value.item(), path)]}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, Mapping | list | tuple):
            return self._container(value, path)
        if isinstance(value, Handle) or any(hasattr(type(value), protocol) for protocol in _ARRAY_PROTOCOLS):
            self.arrays[name := self._free_name(path)] = value
            return {"tensor": name}
        raise _refusal(
            path, f"is a {type(value).__name__}. A tree holds dicts, lists, tuples, arrays, numbers, strings and None"
        )

    def _container(self, container: Mapping[Any, Any] | list[Any] | tuple[Any, ...], path: _Path) -> Any:
        if len(path) == MAX_DEPTH:
            raise _refusal(path, f"is nested over {MAX_DEPTH} levels deep, or contains itself")
        if not isinstance(container, Mapping):
            items = [self.visit(item, (*path, position)) for position, item in enumerate(container)]
            return items if isinstance(container, list) else {"tuple": items}
        pairs = []
        for key, item in container.items():
            if isinstance(key, np.integer):
                key = int(key)
            if not isinstance(key, str | int):
                raise _refusal(path, f"has a key that is a {type(key).__name__}. Keys are strings or integers")
            pairs.append([key, self.visit(item, (*path, key))])
        return {"dict": pairs}

    def _free_name(self, path: _Path) -> str:
        """The path, numbered if it is taken. Names need only be readable, since the JSON has the keys themselves."""
        name = stem = _spelled(path).encode(errors="backslashreplace")[:_NAME_BYTES].decode(errors="ignore") or "value"
        while name in self.arrays:
            self._repeats[stem] += 1
            name = f"{stem}~{self._repeats[stem] + 1}"
        return name


def _spelled(path: _Path) -> str:
    return "/".join(str(key)[:_NAME_BYTES] for key in path)


def _refusal(path: _Path, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{quote(_spelled(path)) if path else 'it'} {cause}")


def unflatten(arrays: Mapping[str, Any], prefix: str) -> Any:
    """The tree that `flatten` took apart. Arrays that it does not mention are passed over."""

    def revive(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        match kind:
            case "dict":
                return dict(content)
            case "tuple":
                return tuple(content)
            case "complex":
                return complex(*content)
            case "scalar":
                dtype, number = content
                return as_dtype(dtype).type(number)
            case "tensor" if content in arrays:
                return arrays[content]
            case "tensor":
                raise NotFoundError(f"its array {quote(str(content))} has been deleted")
        raise ValueError(f"it has a {quote(kind)}")

    if not arrays:
        raise NotFoundError("no tensor's name starts with that")
    if STRUCTURE not in arrays:
        if inner := min((name for name in arrays if name.endswith(f"/{STRUCTURE}")), key=len, default=None):
            whole = quote(prefix + inner.removesuffix(STRUCTURE))
            raise NotFoundError(f"that is only the start of a tree's prefix. Give all of it, as in {whole}")
        raise NotFoundError(f"it has no {STRUCTURE!r}, so put_tree did not write it. Use get_many or view_many")
    text = on_host(arrays[STRUCTURE]).tobytes()
    try:
        return json.loads(text.decode(errors="surrogatepass"), object_hook=revive)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FailedPreconditionError(f"its {STRUCTURE!r} is not as put_tree wrote it: {error}") from None
