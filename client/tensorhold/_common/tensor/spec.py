"""What a tensor is, apart from its bytes: dtype, logical shape and layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeAlias

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, OutOfRangeError, quote
from tensorhold._common.tensor.dtypes import UINT8, DType, dtype_name
from tensorhold._common.tensor.layout import Layout, parse_layout

Shape: TypeAlias = tuple[int, ...]

_MAX_BYTES = 1 << 62


@dataclass(frozen=True, slots=True)
class Spec:
    """Valid by construction: build one with `make_spec`."""

    dtype: DType
    shape: Shape
    layout: Layout | None
    storage_shape: Shape = field(compare=False)
    nbytes: int = field(compare=False)

    def __hash__(self) -> int:
        return hash(self.shape)  # every call looks specs up in caches, and the other fields seldom tell them apart

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {self.shape}" + (f" {self.layout}" if self.layout else "")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def split_axis(self) -> int | None:
        return self.layout.axes.index(self.layout.split) if self.layout and self.layout.split else None

    @property
    def steps(self) -> Shape:
        """The strides of the storage, in elements."""
        return dense_steps(self.storage_shape)

    def logical(self) -> "Spec":
        """The same axes in the same order, without blocks."""
        return make_spec(self.dtype, self.shape, Layout(self.layout.axes) if self.layout else None)

    def with_dtype(self, dtype: DType) -> "Spec":
        return make_spec(dtype, self.shape, self.layout)

    def as_bytes(self) -> "Spec":
        """Its storage as uint8, with one more axis for the bytes of each element."""
        return make_spec(UINT8, (*self.storage_shape, self.dtype.itemsize))

    def with_layout(self, text: str) -> "Spec":
        """The same tensor, stored in another layout of its axes."""
        if self.layout is None:
            raise InvalidArgumentError(
                f"it has no layout, so its axes have no names to put in {quote(text)} order. "
                "Name them with reshape(shape, layout=...), or permute them with axes="
            )
        mine = self.layout.axes
        layout = parse_layout(text, mine)
        if sorted(layout.axes) != sorted(mine):
            lacking = [letter for letter in layout.axes if letter not in mine]
            cause = f"with no {lacking[0]} axis" if lacking else f"and {layout} leaves an axis out"
            raise InvalidArgumentError(
                f"it has layout {self.layout}, {cause}. Use an order of the letters {mine}, "
                f"with or without blocks, such as {mine[::-1]} or {mine}4{mine[-1].lower()}, not {layout}"
            )
        return make_spec(self.dtype, tuple(self.shape[mine.index(letter)] for letter in layout.axes), layout)

    def axis(self, axis: int | str) -> int:
        """The position of an axis given by its letter, or by a number that may count from the end."""
        if isinstance(axis, str):
            if self.layout is None or axis.upper() not in set(self.layout.axes):
                has = f"layout {self.layout}" if self.layout else "no layout"
                raise InvalidArgumentError(f"it has {has}, so no axis is named {quote(axis)}")
            return self.layout.axes.index(axis.upper())
        rank = len(self.shape)
        if not -rank <= axis < rank:
            raise OutOfRangeError(f"axis {axis} is out of range for shape {self.shape}")
        return axis % rank

    def image_axis(self, letter: str) -> int | None:
        """Where N, C, H or W lies: by the layout, or else at axes 0 to 3. None if it is absent."""
        if self.layout is None and len(self.shape) > 4:
            raise InvalidArgumentError(f"shape {self.shape} has over 4 axes and no layout to name them")
        position = (self.layout.axes if self.layout else "NCHW"[: len(self.shape)]).find(letter)
        return None if position < 0 else position


@lru_cache(maxsize=4096)
def make_spec(dtype: DType, shape: Shape, layout: Layout | str | None = None) -> Spec:
    if len(shape) > limits.RANK:
        raise InvalidArgumentError(f"a shape has at most {limits.RANK} axes, not {len(shape)}")
    if any(extent < 0 for extent in shape):
        raise InvalidArgumentError(f"shape {shape} has a negative extent")
    if isinstance(layout, str):
        layout = parse_layout(layout, len(shape)) if layout else None
    return _interned(dtype, shape, layout)


@lru_cache(maxsize=4096)
def _interned(dtype: DType, shape: Shape, layout: Layout | None) -> Spec:
    """Equal specs are then nearly always one object, and compare at once."""
    storage = shape
    if layout is not None:
        if len(layout.axes) != len(shape):
            raise InvalidArgumentError(
                f"layout {layout} names {len(layout.axes)} axes, and shape {shape} has {len(shape)}"
            )
        if layout.split:
            axis = layout.axes.index(layout.split)
            storage = (*shape[:axis], -(-shape[axis] // layout.block), *shape[axis + 1 :], layout.block)
    if math.prod(extent or 1 for extent in storage) * dtype.itemsize > _MAX_BYTES:
        raise InvalidArgumentError(f"shape {shape} overflows: its size in bytes must fit in 62 bits")
    return Spec(dtype, shape, layout, storage, math.prod(storage) * dtype.itemsize)


def dense_steps(shape: Sequence[int]) -> Shape:
    """Row-major strides, in elements."""
    steps = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        steps[axis - 1] = steps[axis] * max(shape[axis], 1)
    return tuple(steps)
