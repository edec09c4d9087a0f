"""Reductions as maps and single passes, for those whose own passes would leave very many states to merge.

That happens when there are many outputs, and blocks or other axes break up the few elements of each. So a piece of the
tensor is gathered as a matrix with a column for each output, one pass reduces those, and a map places the results.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tensorhold._common.sizes import ceil_div
from tensorhold._common.tensor.index import Selection
from tensorhold._common.tensor.spec import make_spec
from tensorhold._common.tensor.tiles import tiles
from tensorhold_server.plan.map import MapPlan, plan_gather, plan_scatter
from tensorhold_server.plan.reduce import ReducePlan, longest_pass, plan_reduce, single_pass

PIECE_BYTES = 4 << 20  # of a matrix, or of its results. Both stay in the cache
_LEAST_COLUMNS = 1024
_LONG_PASS_BYTES = 256  # for each state. Merging then costs little beside the pass


class ReducePiece(NamedTuple):
    gather: MapPlan  # from the tensor to the matrix
    reduce: ReducePlan  # of the matrix
    scatters: tuple[MapPlan, ...]  # from each of its results to the whole one


@lru_cache(maxsize=1024)
def pays_to_regroup(plan: ReducePlan) -> bool:
    """It depends on the plan alone, so that the same input gives the same bits."""
    size = plan.src.dtype.itemsize
    return (
        0 < plan.reduced * size * _LEAST_COLUMNS <= PIECE_BYTES
        and plan.results[0].size >= _LEAST_COLUMNS
        and single_pass(plan) is None
        and longest_pass(plan) * size < _LONG_PASS_BYTES
    )


def pieces(plan: ReducePlan) -> Iterator[tuple[range, ...]]:
    """The ranges of the tensor that each piece has. They keep blocks whole, so that no memory is read twice."""
    spec, kept = plan.src, _kept_axes(plan)
    units = [spec.storage_shape[-1] if axis == spec.split_axis else 1 for axis in kept]
    column_bytes = max(plan.reduced * spec.dtype.itemsize, sum(result.dtype.itemsize for result in plan.results))
    extents = [ceil_div(len(plan.ranges[axis]), unit) for axis, unit in zip(kept, units, strict=True)]
    for tile in tiles(extents, PIECE_BYTES // column_bytes // math.prod(units)):
        ranges = list(plan.ranges)
        for axis, unit, part in zip(kept, units, tile, strict=True):
            ranges[axis] = ranges[axis][part.start * unit : part.stop * unit]
        yield tuple(ranges)


@lru_cache(maxsize=1024)
def plan_piece(plan: ReducePlan, ranges: tuple[range, ...]) -> ReducePiece:
    dtype, kept = plan.src.dtype, _kept_axes(plan)
    order = (*plan.axes, *kept)
    matrix = Selection(
        ranges, None, tuple(len(ranges[axis]) for axis in order), tuple(map(order.index, range(len(order))))
    )
    shape = matrix.shape[len(plan.axes) :]
    columns = make_spec(dtype, (plan.reduced, math.prod(shape)))
    whole = tuple(len(plan.ranges[axis]) for axis in kept)
    starts = [ranges[axis].start - plan.ranges[axis].start for axis in kept]
    places = tuple(range(start, start + extent) for start, extent in zip(starts, shape, strict=True))
    place = Selection(places, None, shape, tuple(range(len(kept))))
    return ReducePiece(
        plan_gather(plan.src, matrix, dtype),
        plan_reduce(columns, plan.op, (0,), False, plan.reduced - plan.divisor),
        tuple(plan_scatter(make_spec(each.dtype, shape), make_spec(each.dtype, whole), place) for each in plan.results),
    )


def _kept_axes(plan: ReducePlan) -> list[int]:
    return [axis for axis in range(len(plan.ranges)) if axis not in plan.axes]
