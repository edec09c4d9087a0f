"""Layouts: the names of a tensor's axes in memory order, one of them perhaps split into blocks."""

import re
from functools import lru_cache
from typing import NamedTuple

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, quote

_AXES_BY_RANK = {2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}

# A framework's name for an order suits any rank: "*" stands for the spatial axes.
_FAMILIES = {
    "CAFFE": ("NC*", 0),
    "CHANNELS_FIRST": ("NC*", 0),
    "TENSORFLOW": ("N*C", 0),
    "CHANNELS_LAST": ("N*C", 0),
    "CAFFE_C4": ("NC*", 4),
    "MNN_C4": ("CN*", 4),
}
_LONGEST = 64
_PACKED = re.compile(r"NC([1-9][0-9]{0,5})HW\1")
_LETTERS = re.compile(r"([A-Z]{1,26})(?:([1-9][0-9]{0,5})([A-Z]))?")


class Layout(NamedTuple):
    axes: str
    split: str = ""  # the letter of the axis that is stored in blocks
    block: int = 0

    def __str__(self) -> str:
        return f"{self.axes}{self.block}{self.split.lower()}" if self.split else self.axes


@lru_cache(maxsize=1024)
def parse_layout(text: str, like: str | int = 4) -> Layout:
    """Read any spelling. `like`, the letters or the rank of the tensor, settles a name such as CAFFE."""
    if len(text) > _LONGEST or not text.isascii():  # the cache keeps the text, and "ß".upper() is "SS"
        raise _unknown(text, f"it is not up to {_LONGEST} ASCII characters")
    word = text.strip().upper().replace("-", "_")
    if word in _FAMILIES:
        layout = _of_family(*_FAMILIES[word], like)
    elif match := _PACKED.fullmatch(word):
        layout = _of_family("NC*", int(match[1]), like)
    elif match := _LETTERS.fullmatch(word):
        layout = Layout(match[1], match[3] or "", int(match[2] or 0))
    else:
        raise _unknown(text, "it is not axis letters with an optional block suffix")
    if len(set(layout.axes)) < len(layout.axes):
        raise _unknown(text, "a letter appears twice")
    if layout.split not in layout.axes:
        raise _unknown(text, f"it splits {layout.split}, which is not one of its axes")
    if layout.block > limits.BLOCK:
        raise _unknown(text, f"a block holds at most {limits.BLOCK} elements")
    return layout


def _of_family(order: str, block: int, like: str | int) -> Layout:
    letters = like if isinstance(like, str) else _AXES_BY_RANK.get(like, "NCHW")
    spatial = [letter for letter in letters if letter not in "NC"]
    if set(spatial) <= set("DHW"):
        spatial.sort()
    if "N" not in letters:
        order = order.replace("N", "")
    return Layout(order.replace("*", "".join(spatial)), "C" if block else "", block)


def _unknown(text: str, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"layout {quote(text)} is unknown: {cause}. Layouts look like NCHW, NHWC, NCHW4c or NC4HW4"
    )
