"""Counts of bytes and elements: as people write them, and rounded."""

import re

from tensorhold._common.errors import InvalidArgumentError, quote

_PREFIXES = "KMGTPE"


def format_size(nbytes: int) -> str:
    power = max(nbytes.bit_length() - 1, 0) // 10
    return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{nbytes} B"


def parse_size(text: str) -> int:
    """Read `4096`, `8G`, `8 GiB` or `1.5gb`. Every prefix is a power of 1024, as in Docker."""
    from fractions import Fraction  # which is too slow for `import tensorhold`

    match = re.fullmatch(rf"\s*(\d{{1,19}}(?:\.\d{{1,19}})?)\s*(?:([{_PREFIXES}])I?)?B?\s*", text.upper())
    if not match:
        raise InvalidArgumentError(f"{quote(text)} is not a size: write it like 512MiB or 8G")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(Fraction(match[1]) * 1024**power)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def floor_power(value: int) -> int:
    """The greatest power of two up to `value`, and at least 1."""
    return 1 << max(value.bit_length() - 1, 0)
