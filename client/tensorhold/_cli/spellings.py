"""Shapes, axes, numbers and indices, as people type them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorhold._common.errors import InvalidArgumentError, quote

Item = TypeVar("Item")


def _items(text: str, separators: str, parse: Callable[[str], Item], example: str) -> list[Item]:
    """Of a list, with or without brackets, spaces and a last comma."""
    inner = text.replace("\N{MINUS SIGN}", "-").strip().strip("()[]").strip().removesuffix(",")
    try:
        return [parse(item) for item in re.split(separators, inner)] if inner else []
    except (ValueError, ArithmeticError):
        raise InvalidArgumentError(f"{quote(text)} is not {example}") from None


def parse_shape(text: str) -> list[int]:
    if text.strip().lower() == "scalar":
        return []
    return _items(text, r"\s*[,xX×*]\s*|\s+", int, "a shape: write it like 2x3x4 or 2,3,-1")


def parse_axes(text: str | None) -> Sequence[int | str] | None:
    def axis(item: str) -> int | str:
        return item if item.isalpha() else int(item)

    return None if text is None else _items(text, r"\s*,\s*|\s+", axis, "a list of axes: write it like 0,2,3 or NHW")


def parse_numbers(text: str | None) -> list[float] | None:
    def number(item: str) -> float:
        above, slash, below = item.partition("/")
        if slash:
            return float(above) / float(below)
        return int(item) if re.fullmatch(r"[-+]?[0-9]+", item) else float(item)  # integers stay exact

    example = "a number, or one for each channel: write it like 1/255 or 0.5,0.25,2"
    return None if text is None else _items(re.sub(r"\s*/\s*", "/", text), r"\s*,\s*|\s+", number, example)


def parse_index(text: str) -> tuple[Any, ...]:
    def term(item: str) -> Any:
        if ":" not in item:
            return ... if item == "..." else int(item)
        start, stop, step = (int(bound) if bound.strip() else None for bound in f"{item}::".split(":")[:3])
        if item.count(":") > 2:
            raise ValueError
        return slice(start, stop, step)

    return tuple(_items(text, r"\s*,\s*", term, "an index: write it like 0,:,2:5"))


def parse_metadata(pairs: Sequence[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise InvalidArgumentError(f"{quote(pair)} is not metadata: write it like KEY=TEXT")
    return {key: text for key, _, text in (pair.partition("=") for pair in pairs)}
