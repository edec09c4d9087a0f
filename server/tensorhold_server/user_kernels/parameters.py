"""Checking a signature against the parameters that the compiler found, in either dialect."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol.launches import IN, IN_OUT, LOCAL, OUT, SCALAR

VOID = "void"

# Where a dialect lacks a type, a kernel may take its bits or its parts.
_STAND_INS = {
    "bool": ("uint8", "int8"),
    "float16": ("uint16",),
    "bfloat16": ("uint16",),
    "float8_e4m3fn": ("uint8",),
    "float8_e5m2": ("uint8",),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"), ("uint8",)),
    **dict.fromkeys(("float6_e2m3fn_x4", "float6_e3m2fn_x4"), ("uint8",)),
    "complex64": ("float32",),
    "complex128": ("float64",),
}
_SPELLINGS: dict[int, str] = {IN: "th.In({!r})", OUT: "th.Out({!r})", IN_OUT: "th.InOut({!r})", SCALAR: "{!r}"}


class Declared(NamedTuple):
    """One parameter of a compiled function."""

    text: str  # for people
    element: str  # a dtype's name, VOID, or "" for any other type
    lanes: int  # 4 for a float4
    depth: int  # 0 for a value, 1 for a pointer, 2 for an array of pointers
    constant: bool  # whether the elements are
    local: bool = False


def accepted_elements(dtype: str) -> tuple[str, ...]:
    return dtype, *_STAND_INS.get(dtype, ())


def no_such_kernel(names: Iterable[str]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the source has no kernel of that name. It has {', '.join(map(quote, sorted(names))) or 'none'}"
    )


def check_signature(wanted: Sequence[tuple[int, tuple[int, str]]], declared: Sequence[Declared]) -> list[int]:
    """`wanted` is the numbered entries that the function takes. Returns the positions of those that are lists."""
    if len(wanted) != len(declared):
        found = ", ".join(each.text for each in declared)
        raise InvalidArgumentError(f"it has {len(declared)} parameters ({found}), and the signature has {len(wanted)}")
    for (position, (kind, dtype)), parameter in zip(wanted, declared, strict=True):
        if not _matches(kind, dtype, parameter):
            spelling = _SPELLINGS.get(kind, "th.Local").format(dtype)
            raise InvalidArgumentError(
                f"parameter {position + 1} is `{parameter.text}`, and the signature has {spelling}"
            )
    return [position for (position, _), parameter in zip(wanted, declared, strict=True) if parameter.depth == 2]


def _matches(kind: int, dtype: str, parameter: Declared) -> bool:
    if kind == LOCAL or parameter.local:
        return kind == LOCAL and parameter.local
    suits = parameter.element in accepted_elements(dtype)
    if kind == SCALAR:
        return suits and not parameter.depth and parameter.lanes == (2 if dtype.startswith("complex") else 1)
    return parameter.depth in (1, 2) and (suits or parameter.element == VOID) and (kind == IN or not parameter.constant)
