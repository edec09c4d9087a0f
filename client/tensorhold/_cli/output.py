"""Lines, tables and JSON on standard output. Nothing printed here is ever read as markup."""

import dataclasses
import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorhold._api.words import visible
from tensorhold._common.tensor.dtypes import dtype_name, is_extended, is_packed

if TYPE_CHECKING:
    from rich.console import Console

    from tensorhold._calls.pieces import Progress

Span: TypeAlias = str | tuple[str, str]
"""A text, or a text and its style."""

_GAP = "  "
_QUIET_BYTES = 64 << 20  # a transfer of less is over before a bar could be read


@cache
def _console() -> "Console":
    from rich.console import Console

    return Console()


def width() -> float:
    """What goes to a pipe is never cut to fit."""
    return _console().width if sys.stdout.isatty() else math.inf


def say(*spans: Span) -> None:
    lines([spans])


def lines(rows: Iterable[Iterable[Span]]) -> None:
    def rendered(span: Span) -> str:
        text, style = (span, "") if isinstance(span, str) else span
        return _paint(style).replace("\0", visible(text)) if style and styled else visible(text)

    styled = sys.stdout.isatty()
    text = "".join("".join(map(rendered, spans)).rstrip() + "\n" for spans in rows)
    encoding = sys.stdout.encoding
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


@cache
def _paint(style: str) -> str:
    """The escapes for a style on this terminal, around a NUL. Rich is too slow for each cell of a long listing."""
    with _console().capture() as capture:
        _console().print("\0", style=style, end="")
    return capture.get()


def table(
    heading: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str] = (), spare: Sequence[str] = ()
) -> None:
    """A line a row. The `spare` columns go, from the first, until it fits the terminal; no cell is ever cut."""
    from rich.cells import cell_len

    def cell(column: int, text: str, style: str) -> list[Span]:
        padding = " " * (widths[column] - cell_len(text))
        return [padding, (text, style), _GAP] if heading[column] in right else [(text, style), padding, _GAP]

    cells = [heading, *([visible(text) for text in row] for row in rows)]
    widths = {column: max(cell_len(row[column]) for row in cells) for column in range(len(heading))}
    for name in spare:
        if sum(widths.values()) + len(_GAP) * (len(widths) - 1) > width():
            del widths[heading.index(name)]
    lines(
        [span for column in widths for span in cell(column, row[column], "" if column else "cyan")]
        if place
        else [span for column in widths for span in cell(column, row[column], "dim")]
        for place, row in enumerate(cells)
    )


def facts(pairs: Sequence[tuple[str, str]]) -> None:
    room = max(len(label) for label, _ in pairs)
    lines([(label.ljust(room), "dim"), _GAP, value] for label, value in pairs)


def print_values(values: Any) -> None:
    array = np.asarray(values)
    array = array[dtype_name(array.dtype)] if is_packed(array.dtype) else array  # its bytes
    array = array.astype(np.float32) if is_extended(array.dtype) else array
    lines([line] for line in np.array2string(array, int(min(width(), 120)), threshold=array.size).split("\n"))


def answer(as_json: bool, value: Any, *spans: Span) -> None:
    """The value for a script, or else a line for a person."""
    if as_json:
        print_json(value)
    else:
        say(*spans)


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), allow_nan=False), flush=True)


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | None:
            return value
        case float():  # JSON has no such numbers, so they are spelled as in protobuf's JSON
            return value if math.isfinite(value) else json.dumps(value)
        case complex():
            return _plain([value.real, value.imag])
        case bytes():
            return value.decode("latin-1")
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case np.dtype():
            return dtype_name(value)
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return _plain(value._asdict()) if hasattr(value, "_asdict") else list(map(_plain, value))
    return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}


@contextmanager
def progress_bar() -> Iterator["Progress | None"]:
    """On standard error, if that is a terminal and the transfer is large."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(None), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, expand=True)
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        if total > _QUIET_BYTES:
            bar.update(task, completed=done, total=total)
            bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
