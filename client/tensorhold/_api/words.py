"""Tensors in words, for terminals and notebooks. Whatever a name holds, it stays text."""

import time
from collections.abc import Sequence

from tensorhold._calls.handle import Handle
from tensorhold._calls.results import TensorInfo, TokenInfo
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.dtypes import dtype_name
from tensorhold._transport.connection import Connection

COLUMNS = ("name", "shape", "dtype", "layout", "size", "device", "version", "written", "lifetime")


def visible(text: str) -> str:
    """With escapes in place of control codes, bidi marks and all else that does not print."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def lifetime(info: TensorInfo, connection: Connection) -> str:
    """What ends the value, apart from a delete or an overwrite."""
    ends = [f"{duration(info.ttl)} left"] if info.ttl is not None else []
    ends += [f"owned by {info.owner}"] if info.owner else []
    return ", ".join(ends) or ("persistent" if info.persist and connection.server.data_dir else "until restart")


def summary(info: TensorInfo, connection: Connection) -> tuple[str, ...]:
    """A text for each of `COLUMNS`."""
    spec = shape_text(info.shape), dtype_name(info.dtype), info.layout or "-"
    written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.written)) if info.written else "-"
    size, ends = format_size(info.nbytes), lifetime(info, connection)
    return info.name, *spec, size, info.device, str(info.version), written, ends


def tensor_facts(info: TensorInfo, connection: Connection) -> list[tuple[str, str]]:
    """Labelled, and with what is unusual about it. The name is left for a title."""
    facts = list(zip(COLUMNS, summary(info, connection), strict=True))[1:]
    unusual = {
        ("stored as", shape_text(info.storage_shape)): info.storage_shape != info.shape,
        ("live", "yes"): info.live,
        ("diff", "yes"): info.has_diff,
    }
    return facts + [fact for fact, holds in unusual.items() if holds]


def token_limits(token: TokenInfo) -> str:
    return f"{'read' if token.read_only else 'read and write'} {', '.join(token.prefixes) or 'everything'}"


def spec_text(tensor: TensorInfo | Handle) -> str:
    return f"{dtype_name(tensor.dtype)} {shape_text(tensor.shape)} {tensor.layout or ''}".rstrip()
