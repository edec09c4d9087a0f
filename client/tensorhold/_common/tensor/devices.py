"""The names of devices."""

import re

from tensorhold._common.errors import InvalidArgumentError, quote


def canonical_name(text: str) -> str:
    match = re.fullmatch(r"cpu(?::0)?|(cuda|opencl)(?::([0-9]{1,4}))?", text.strip().lower())
    if not match:
        raise InvalidArgumentError(f"{quote(text)} is not a device: write cpu, cuda:N or opencl:N")
    return f"{match[1]}:{int(match[2] or 0)}" if match[1] else "cpu"
