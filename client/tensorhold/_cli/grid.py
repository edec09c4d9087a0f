"""A tensor's channels as one PNG: a grid of grey images, all on one scale."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from tensorhold._api import words
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.tensor.dtypes import Array, is_number
from tensorhold._files.temporary import replacing

_MOST_TILES, _MOST_COLUMNS = 64, 8
_SMALLEST, _LARGEST = 96, 2048  # pixels: along a tile, and along the grid
_GAP = 4
_BACKGROUND, _NOT_FINITE = (30, 60, 90), (255, 0, 255)


def draw(tensor: Tensor, path: Path) -> str:
    """Returns what was drawn, in words."""
    with attempt("draw", tensor.name or ""):
        if path.suffix.lower() != ".png":
            raise InvalidArgumentError("the picture's name must end in .png")
        image, drawn = picture(tensor, _LARGEST)
        with replacing(path) as file:
            image.save(file, "PNG")
    return drawn


def picture(tensor: Tensor, pixels: int) -> tuple[Image.Image, str]:
    """The grid, thinned to about that many pixels along a side, and what it shows in words."""
    planes, columns, total = _planes(tensor, pixels)
    drawn = words.counted(total, "plane") if len(planes) == total else f"the first {len(planes)} of {total:,} planes"
    return Image.fromarray(_tiled(_greys(planes), columns)), drawn


def _picture_axes(tensor: Tensor) -> tuple[int, int]:
    shape, letters = tensor.shape, tensor.layout or ""
    if len(shape) < 2 or not tensor.size or not is_number(tensor.dtype):
        raise InvalidArgumentError(f"a picture needs real numbers along two axes, and it is {words.spec_text(tensor)}")
    if "H" in letters and "W" in letters:
        return letters.index("H"), letters.index("W")
    channels_last = not letters and len(shape) > 2 and shape[-1] <= 4 < min(shape[-3:-1])
    return len(shape) - 2 - channels_last, len(shape) - 1 - channels_last


def _planes(tensor: Tensor, pixels: int) -> tuple[Array, int, int]:
    """The first planes, thinned to fit the grid; how many go in a row; and how many there are."""
    shape, picture = tensor.shape, _picture_axes(tensor)
    others = [axis for axis in range(len(shape)) if axis not in picture]
    others.sort(key=lambda axis: (tensor.layout or "")[axis : axis + 1] == "C")  # channels side by side
    index, count = [slice(None)] * len(shape), 1
    for axis in reversed(others):
        index[axis] = slice(taken := min(shape[axis], _MOST_TILES // count))
        count *= taken
    channels = shape[others[-1]] if others else 1
    columns = math.ceil(math.sqrt(count))
    if channels <= _MOST_COLUMNS:
        columns = channels * max(columns // channels, 1)  # whole images to a row
    step = -(-max(shape[picture[0]] * -(-count // columns), shape[picture[1]] * columns) // pixels)
    for axis in picture:
        index[axis] = slice(None, None, step)
    values = tensor.read(tuple(index)).transpose(*others, *picture).astype(np.float64)
    return values.reshape(count, *values.shape[-2:]), columns, math.prod(shape[axis] for axis in others)


def _greys(planes: Array) -> Array:
    finite = np.isfinite(planes)
    halves = planes[finite] / 2  # so that their range cannot overflow
    colours = np.full((*planes.shape, 3), _NOT_FINITE, np.uint8)
    if halves.size:
        colours[finite] = np.rint((halves - halves.min()) / (np.ptp(halves) or 1) * 255)[:, None]
    return colours


def _tiled(tiles: Array, columns: int) -> Array:
    zoom = -(-_SMALLEST // max(tiles.shape[1:3]))
    tiles = tiles.repeat(zoom, 1).repeat(zoom, 2)
    down, across = tiles.shape[1] + _GAP, tiles.shape[2] + _GAP
    grid = np.full((-(-len(tiles) // columns) * down + _GAP, columns * across + _GAP, 3), _BACKGROUND, np.uint8)
    for place, tile in enumerate(tiles):
        row, column = divmod(place, columns)
        grid[row * down + _GAP : (row + 1) * down, column * across + _GAP : (column + 1) * across] = tile
    return grid
