"""Indices: NumPy's basic indexing, with perhaps one integer array or mask on the first axis."""

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, OutOfRangeError, quote
from tensorhold._common.tensor.dtypes import INT64, Array
from tensorhold._common.tensor.spec import Shape, Spec

Term: TypeAlias = int | slice | EllipsisType | Array | None
Index: TypeAlias = tuple[Term, ...]

_FAR = (1 << 63) - 1


@dataclass(frozen=True, slots=True)
class Selection:
    """The elements that an index picks from one shape."""

    ranges: tuple[range, ...]  # one for each axis of the tensor; with `rows`, the first is range(1)
    rows: Array | None  # positions on the first axis, none negative
    shape: Shape  # of the result; it starts with the shape of `rows`
    result_axes: tuple[int | None, ...]  # for each axis of the tensor, the result's axis that runs along it


def parse_index(key: Any, check_mask: Callable[[int], None] | None = None) -> Index:
    """What a user wrote between brackets, with every number brought within 64 bits.

    A mask on the first axis becomes the rows that it picks, once `check_mask` has passed its length.
    """
    terms = key if isinstance(key, tuple) else (key,)
    check_term_count(len(terms))
    return tuple([_parse_term(term, None if place else check_mask) for place, term in enumerate(terms)])


def _parse_term(term: Any, check_mask: Callable[[int], None] | None) -> Term:
    if term is None or term is Ellipsis:
        return term
    if type(term) is int:
        return _clamp(term)
    if isinstance(term, Sequence) and term and not isinstance(term[0], bool | np.bool_):
        check_row_count(len(term))  # before a long range is written out
    try:
        if isinstance(term, slice):
            bounds = (term.start, term.stop, term.step)
            return slice(*(None if bound is None else _clamp(operator.index(bound)) for bound in bounds))
        rows = np.asarray(term)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{quote(reprlib.repr(term))} is not an index: {error}") from None
    if rows.dtype.kind == "b":
        if rows.ndim != 1 or check_mask is None:
            raise InvalidArgumentError(
                f"a boolean mask must stand first in an index and have one value a row, and this one of shape "
                f"{rows.shape} does not. Read with np.asarray(t)[index], and write with "
                "`with t.edit() as a: a[index] = values`"
            )
        check_mask(len(rows))
        check_row_count(int(np.count_nonzero(rows)))
        return np.flatnonzero(rows).astype(INT64, copy=False)
    if rows.dtype.kind not in "iu" and rows.size:
        raise InvalidArgumentError(f"an index holds integers, slices, ... and None, not {rows.dtype} values")
    check_row_count(rows.size)
    if rows.dtype == np.uint64:
        rows = np.minimum(rows, _FAR)
    return rows.astype(INT64) if rows.ndim else int(rows)


def _clamp(number: int) -> int:
    return max(-_FAR, min(number, _FAR))


def check_term_count(count: int) -> None:
    if count > 2 * limits.RANK + 1:
        raise InvalidArgumentError(f"an index of {count} terms is longer than any tensor needs")


def check_row_count(count: int) -> None:
    if count > limits.INDEX_ROWS:
        raise InvalidArgumentError(f"an index has at most {limits.INDEX_ROWS} rows, not {count}")


def element_index(spec: Spec, nchw: Sequence[int]) -> Shape:
    """The position on each axis of the element at N, C, H and W."""
    if len(nchw) != 4:
        raise InvalidArgumentError(f"an element is at [n, c, h, w] or [c, h, w], not at {len(nchw)} positions")
    index = {}
    for letter, position in zip("NCHW", nchw, strict=True):
        axis = spec.image_axis(letter)
        position = check_position(position, letter, 1 if axis is None else spec.shape[axis])
        if axis is not None:
            index[axis] = position
    if len(index) < len(spec.shape):
        raise InvalidArgumentError(f"layout {spec.layout} has axes besides N, C, H and W: index it as t[...]")
    return tuple(index[axis] for axis in range(len(index)))


def select(shape: Shape, index: Index = ()) -> Selection:
    ranges: list[range] = []
    result: list[int] = []
    result_axes: list[int | None] = []
    rows = None
    for place, term in enumerate(_one_term_an_axis(index, shape)):
        if term is None:
            result.append(1)
            continue
        axis = len(ranges)
        extent = shape[axis]
        if isinstance(term, slice):
            if term.step == 0:
                raise InvalidArgumentError("a slice's step cannot be 0")
            picked = range(extent)[term]
            ranges.append(picked if len(picked) > 1 else range(picked.start, picked.start + len(picked)))
            result_axes.append(len(result))
            result.append(len(picked))
            continue
        result_axes.append(None)
        if isinstance(term, int):
            position = check_position(term, axis, extent)
            ranges.append(range(position, position + 1))
        elif place == 0:
            rows = _check_rows(term, extent)
            ranges.append(range(1))
            result.extend(rows.shape)
        else:
            raise InvalidArgumentError("an integer array may only stand first in an index")
    if len(result) > limits.RANK:
        raise InvalidArgumentError(f"the index gives {len(result)} axes, and {limits.RANK} is the most")
    return Selection(tuple(ranges), rows, tuple(result), tuple(result_axes))


def _one_term_an_axis(index: Index, shape: Shape) -> list[int | slice | Array | None]:
    ellipses = [place for place, term in enumerate(index) if term is Ellipsis]
    if len(ellipses) > 1:
        raise InvalidArgumentError("an index may have only one ellipsis")
    terms: list[int | slice | Array | None] = [term for term in index if not isinstance(term, EllipsisType)]
    given = sum(term is not None for term in terms)
    if given > len(shape):
        raise OutOfRangeError(f"{given} indices are too many for shape {shape}")
    place = ellipses[0] if ellipses else len(terms)
    terms[place:place] = [slice(None)] * (len(shape) - given)
    return terms


def check_position(position: int, axis: int | str, extent: int) -> int:
    """The position counted from the start."""
    if not -extent <= position < extent:
        raise OutOfRangeError(f"index {position} is out of range for axis {axis}, of extent {extent}")
    return position % extent


def _check_rows(rows: Array, extent: int) -> Array:
    if rows.size:
        check_position(int(rows.max()), 0, extent)
        check_position(int(rows.min()), 0, extent)
    return np.where(rows < 0, rows + extent, rows)
