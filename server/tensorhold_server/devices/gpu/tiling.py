"""The geometry of `tiled_transpose.h`: which boxes it suits, and the shape of their tiles."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorhold._common.sizes import ceil_div, floor_power
from tensorhold_server.devices.gpu.program import SHARED_BYTES, TILE_BYTES, VECTOR_BYTES, Loop

_SHORT_ROW = 128  # elements; a tile takes rows up to this long whole
_LONG_RUN_BYTES = 128  # runs this long fill whole cache lines without a tile
_WORD_BYTES = 4  # narrower accesses cannot keep up with memory
_SMALL_PLANE = 512  # elements; a smaller one would leave most of a block idle, and the cache holds it


@dataclass(frozen=True, slots=True)
class Tiling:
    SETTINGS: ClassVar = (
        *("rows", "columns", "run", "padded_run", "pitch", "skew", "skew_rows"),
        *("dense_src", "dense_dst", "ragged_src", "ragged_dst"),
        *("src_vector", "dst_vector", "row_tag", "column_tag", "run_tag"),
    )
    SIZES: ClassVar = ("all_rows", "padded_rows", "all_columns", "src_pitch", "dst_pitch", "rows_first")

    loops: list[Loop]  # over tiles
    values: dict[str, int]


@dataclass(frozen=True, slots=True)
class _Plane:
    """`dst` is contiguous along `row`, `src` along `column`, and both along the `run` inside them."""

    outer: list[Loop]
    row: Loop
    column: Loop
    run: Loop
    padded_rows: int
    padded_run: int

    @property
    def dense_src(self) -> bool:
        """Whether the rows of `src` are short, and close enough together to read with their gaps."""
        length = self.column.extent * self.run.extent
        return length <= self.row.src <= min(4 * length, _SHORT_ROW)

    @property
    def dense_dst(self) -> bool:
        return self.column.dst == self.padded_rows * self.padded_run <= _SHORT_ROW


class _Side(NamedTuple):
    """How a tile is read or written."""

    vector: int
    dense: bool
    ragged: bool
    pitch: int  # between its stretches, within the tile


def tiling_of(origin: Loop, loops: list[Loop], pad: int, src_size: int, dst_size: int) -> Tiling | None:
    """None for a box that the strided map runs as well."""
    plane = _plane(loops, pad, min(src_size, dst_size))
    if plane is None or plane.padded_rows * plane.column.extent * plane.padded_run < _SMALL_PLANE:
        return None
    row, column, run = plane.row, plane.column, plane.run
    rows, columns = _tile_shape(plane, TILE_BYTES // src_size)
    down = Loop(ceil_div(plane.padded_rows, rows), *(rows * step for step in row[1:]))
    across = Loop(ceil_div(column.extent, columns), *(columns * step for step in column[1:]))
    starts = [origin, *plane.outer, *(loop for loop in (down, across) if loop.extent > 1)]

    src = _reading(plane, rows, columns, src_size, math.gcd(*(loop.src for loop in starts)))
    dst = _writing(plane, rows, dst_size, math.gcd(*(loop.dst for loop in starts)))

    # Neighbouring threads read rows this far apart. An odd number of vectors between them avoids conflicts.
    skew_rows = floor_power(dst.vector // plane.padded_run)
    skew = max(src.vector, _WORD_BYTES // src_size)
    if src.ragged or skew_rows * src.pitch % (4 * skew):
        skew = 0
    rows_first = down.extent <= across.extent  # so that neighbouring blocks finish a stretch of memory
    values = {
        "rows": rows,
        "columns": columns,
        "run": run.extent,
        "padded_run": plane.padded_run,
        "pitch": src.pitch,
        "dense_src": src.dense,
        "dense_dst": dst.dense,
        "ragged_src": src.ragged,
        "ragged_dst": dst.ragged,
        "skew": skew,
        "skew_rows": skew_rows,
        "src_vector": src.vector,
        "dst_vector": dst.vector,
        "row_tag": row.tag,
        "column_tag": column.tag,
        "run_tag": run.tag,
        "all_rows": row.extent,
        "padded_rows": plane.padded_rows,
        "all_columns": column.extent,
        "src_pitch": row.src,
        "dst_pitch": column.dst,
        "rows_first": rows_first,
    }
    return Tiling([*plane.outer, *((across, down) if rows_first else (down, across))], values)


def _reading(plane: _Plane, rows: int, columns: int, size: int, start_multiple: int) -> _Side:
    full, dense, length = VECTOR_BYTES // size, plane.dense_src, columns * plane.run.extent
    vector = math.gcd(full, start_multiple, *(() if dense else (plane.row.src, length)))
    if dense:
        ragged = vector * size < _WORD_BYTES
        return _Side(full if ragged else vector, dense, ragged, plane.row.src)
    # No vector may hold parts of two rows, and each row must be aligned as it is in `src`.
    pitch = length + full - 1 + (plane.row.src - length + 1) % full
    if vector * size < _WORD_BYTES and length >= 2 * full and (rows * pitch + full) * size <= SHARED_BYTES:
        return _Side(full, dense, True, pitch)
    return _Side(vector, dense, False, length)


def _writing(plane: _Plane, rows: int, size: int, start_multiple: int) -> _Side:
    full, width, column = VECTOR_BYTES // size, rows * plane.padded_run, plane.column
    dense = column.dst == width and rows == plane.padded_rows
    lengths = (column.extent * width,) if dense else (column.dst, width, plane.padded_rows * plane.padded_run)
    vector = math.gcd(full, start_multiple, *lengths)
    if vector * size < _WORD_BYTES and (dense or width % full == 0):
        return _Side(full, dense, True, width)
    return _Side(vector, dense and width % vector > 0, False, width)  # whole rows need no division


def _plane(loops: list[Loop], pad: int, size: int) -> _Plane | None:
    *outer, row = loops
    if row.dst != 1 or not outer:
        return None
    run, row_pad, padded_run = Loop(1), pad, 1
    if row.src == 1:
        run, row, row_pad, padded_run = row, outer.pop(), 0, row.extent + pad
        if row.dst != padded_run or padded_run * size >= _LONG_RUN_BYTES:
            return None
    columns = [n for n, loop in enumerate(outer) if loop.src == run.extent]
    column = outer.pop(columns[-1]) if columns else Loop(1)
    plane = _Plane(outer, row, column, run, row.extent + row_pad, padded_run)
    # Without columns nothing is transposed, but a tile still closes or opens the gaps between short runs.
    return plane if columns or plane.dense_src else None


def _tile_shape(plane: _Plane, room: int) -> tuple[int, int]:
    """Rows and columns: whole on a dense side, and else powers of two, as square as the plane allows."""
    most_rows, most_columns = (floor_power(2 * n - 1) for n in (plane.padded_rows, plane.column.extent))
    if plane.dense_src:
        fit = room // plane.row.src
        whole = plane.dense_dst and plane.padded_rows <= fit
        return plane.padded_rows if whole else min(floor_power(fit), most_rows), plane.column.extent
    room //= plane.run.extent
    rows = min(max(floor_power(math.isqrt(room)), floor_power(room // most_columns)), most_rows)
    if plane.dense_dst:
        rows = plane.padded_rows
    return rows, min(floor_power(room // rows), most_columns)
