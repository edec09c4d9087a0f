"""Which shards an index reaches, and where in the result the elements of each belong."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from tensorhold._common.tensor import regions
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.index import Index, Selection
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.spec import Shape
from tensorhold._common.tensor.tiles import tiles


class ShardRead(NamedTuple):
    region: Region  # the shard's
    within: Index  # into the shard
    place: tuple[slice | Array, ...]  # into an array of `gathered_shape`


def gathered_shape(picked: Selection) -> Shape:
    """The result's shape with one axis for each of the tensor's. It has the same elements in the same order."""
    shape = regions.shape_of(picked.ranges)
    return shape if picked.rows is None else (picked.rows.size, *shape[1:])


def plan_reads(shards: Iterable[Region], picked: Selection, limit: int) -> list[ShardRead]:
    """Reads of at most `limit` elements. The shards take turns, so that all of their hosts are busy from the start."""
    order = rows = None
    if picked.rows is not None:
        order = np.argsort(picked.rows, axis=None)
        rows = picked.rows.reshape(-1)[order]
    turns = zip_longest(*(_reads_of(region, picked.ranges, rows, order, limit) for region in shards))
    return [read for read in chain.from_iterable(turns) if read]


def _reads_of(
    region: Region, ranges: tuple[range, ...], rows: Array | None, order: Array | None, limit: int
) -> Iterator[ShardRead]:
    """`rows` are sorted, and `order` has the place of each in the result."""
    places = [_places_within(positions, axis) for positions, axis in zip(ranges, region, strict=True)]
    if rows is not None:
        places[0] = range(*rows.searchsorted((region[0].start, region[0].stop)))
    for tile in tiles(regions.shape_of(tuple(places)), limit):
        cuts = [_as_slice(axis[cut]) for axis, cut in zip(places, tile, strict=True)]
        within = [_as_slice(each[cut], axis.start) for each, cut, axis in zip(ranges, cuts, region, strict=True)]
        if rows is None or order is None:
            yield ShardRead(region, tuple(within), tuple(cuts))
        else:
            yield ShardRead(region, (rows[cuts[0]] - region[0].start, *within[1:]), (order[cuts[0]], *cuts[1:]))


def _places_within(positions: range, axis: range) -> range:
    """The places in `positions` of those that lie in `axis`."""
    if positions.step > 0:
        return range(bisect_left(positions, axis.start), bisect_left(positions, axis.stop))
    rising = _places_within(positions[::-1], axis)
    return range(len(positions) - rising.stop, len(positions) - rising.start)


def _as_slice(positions: range, origin: int = 0) -> slice:
    stop = positions.stop - origin
    return slice(positions.start - origin, None if stop < 0 else stop, positions.step)
