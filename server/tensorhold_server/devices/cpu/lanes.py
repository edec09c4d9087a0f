"""A reduction kernel's arithmetic in NumPy, step for step, so that the bits do not depend on what is compiled.

`jit/folds.py` deals the elements of a chunk to `depth` lanes in turn. Each lane takes its own in order, and the
lanes then combine in a tree. A change to the order there needs the same change here.
"""

import itertools
from collections.abc import Callable

import numpy as np

from tensorhold._common.sizes import ceil_div
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import FLOAT64, Array, is_float
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.devices.cpu import general
from tensorhold_server.devices.cpu.states import State, empty_state
from tensorhold_server.plan.reduce import ReducePass

_BLOCK = 1 << 17  # elements
_FEWEST_COLUMNS = 16  # in a block, however long its chunk, so that it reads whole cache lines


def reduce(reduce_pass: ReducePass, src: Array, chunk: int, depth: int) -> State:
    """The states of each `chunk` positions, as a kernel with that many lanes leaves them."""
    values = reduce_pass.view(src)
    states = empty_state(reduce_pass, ceil_div(reduce_pass.length, chunk))

    @np.errstate(all="ignore")
    def reduce_block(work: tuple[int, tuple[slice, ...]]) -> None:
        start, tile = work
        block, number = values[start : start + chunk, *tile], start // chunk
        for field, found in zip(states, _chunk_state(reduce_pass, block, start, depth), strict=True):
            field[number : number + 1, *tile] = found

    columns = tiles(reduce_pass.shape, max(_BLOCK // min(chunk, reduce_pass.length), _FEWEST_COLUMNS))
    parallel.run(reduce_block, list(itertools.product(range(0, reduce_pass.length, chunk), columns)))
    return states


def _chunk_state(reduce_pass: ReducePass, block: Array, start: int, depth: int) -> State:
    if reduce_pass.kind in ("argmin", "argmax") or (
        reduce_pass.kind in ("min", "max") and not is_float(reduce_pass.dtype)
    ):
        return general.block_state(reduce_pass, block, start)  # which no order changes
    values = block.astype(reduce_pass.wide, order="C")
    match reduce_pass.kind:
        case "sum":
            return (_fold(np.add, values, depth),)
        case "prod":
            return (_fold(np.multiply, values, depth),)
        case "asum":
            return (_fold(np.add, np.abs(values), depth),)
        case "sumsq":
            return (_fold(np.add, np.square(values), depth),)
        case "min":
            return (_least(values, depth, values[0]),)
        case "max":
            return (-_least(-values, depth, -values[0]),)
    if reduce_pass.kind == "stats" and is_float(reduce_pass.dtype):
        return _finite_stats(values, depth)
    count, floats = np.array(len(values)), values.astype(FLOAT64, copy=False)
    if reduce_pass.dtype.itemsize == 1 and not is_float(
        reduce_pass.dtype
    ):  # these sums are exact, so they need no origin
        total, squares = floats.sum(0), np.square(floats).sum(0)
        moments: State = count, total / count, (squares * count - total * total) / count
    else:
        moments = _moments(floats - floats[0], floats[0], count, depth)
    return moments if reduce_pass.kind == "moments" else (*moments, values.min(0), values.max(0), np.array(0))


def _finite_stats(values: Array, depth: int) -> State:
    finite = np.isfinite(values)
    origin = _pick(values, finite.argmax(0))
    moments = _moments(np.where(finite, values - origin, 0), origin, finite.sum(0), depth)
    least, negated_most = (_least(np.where(finite, each, np.inf), depth, np.inf) for each in (values, -values))
    return *moments, least, -negated_most, np.isnan(values).sum(0)


def _moments(distances: Array, origin: Array, count: Array, depth: int) -> State:
    total, squares = _fold(np.add, distances, depth), _fold(np.add, np.square(distances), depth)
    offset = total / count
    m2 = np.where((squares == np.inf) & np.isfinite(total), np.inf, np.maximum(squares - total * offset, 0))
    return count, np.where(count, origin + offset, 0), np.where(count, m2, 0)


def _fold(operation: np.ufunc, terms: Array, depth: int) -> Array:
    rows = _dealt(terms, depth, operation.identity)
    if rows[0].size == 1:  # NumPy would sum along the only axis pairwise, but it takes longer rows in order
        rows = np.repeat(rows, 2, axis=1)
    return _tree(operation, operation.reduce(rows, axis=0, initial=operation.identity)[:depth])


def _least(values: Array, depth: int, initial: Array | float) -> Array:
    """The order matters even here, since it decides between 0.0 and -0.0."""

    def lesser(earlier: Array | float, later: Array) -> Array:
        return np.where((later < earlier) | np.isnan(later), later, earlier)

    rows = _dealt(values, depth, np.inf)
    return _tree(lesser, lesser(initial, _pick(rows, rows.argmin(0))))


def _dealt(values: Array, depth: int, neutral: float) -> Array:
    """As `(steps, depth, ...)`. A kernel's last step moves back to fit, so the odd elements go to the last lanes."""
    if spare := -len(values) % depth:
        whole = len(values) // depth * depth
        gap = np.full((spare, *values.shape[1:]), neutral, values.dtype)
        values = np.concatenate([values[:whole], gap, values[whole:]])
    return values.reshape(-1, depth, *values.shape[1:])


def _tree(combine: Callable[[Array, Array], Array], lanes: Array) -> Array:
    while half := len(lanes) // 2:
        lanes = combine(lanes[:half], lanes[half:])
    return np.asarray(lanes[0])


def _pick(values: Array, rows: Array) -> Array:
    return np.asarray(np.take_along_axis(values, np.expand_dims(rows, 0), 0)[0])
