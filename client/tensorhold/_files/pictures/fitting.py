"""Bringing pictures to one size: a resize and then a crop of the middle, as torchvision's Resize and CenterCrop do."""

import operator
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import FLOAT32, UINT8, Array, cast, is_number
from tensorhold._files.pictures.pixels import Picture, check_size

Size: TypeAlias = tuple[int, int]  # height and width


class Fit(NamedTuple):
    resize: int | Size | None  # one number is for the shorter side
    crop: Size | None

    @classmethod
    def parse(cls, resize: Any, crop: Any) -> "Fit":
        cropped = _parse_size("crop", crop)
        return cls(_parse_size("resize", resize), (cropped, cropped) if isinstance(cropped, int) else cropped)

    def applied(self, picture: Picture) -> Picture:
        """The picture as it will be, with a decoder that makes it so."""
        size = self._resized_size(picture)
        check_size(size[0] * size[1], picture.channels)
        height, width = self.crop or size
        if height > size[0] or width > size[1]:
            raise InvalidArgumentError(
                f"it is {size[0]} high and {size[1]} wide{' once resized' * bool(self.resize)}, which is too small "
                f"for a crop {height} high and {width} wide. Resize it to at least {max(height, width)}"
            )
        return picture._replace(height=height, width=width, decoder=partial(_decode, picture, size))

    def _resized_size(self, picture: Picture) -> Size:
        if self.resize is not None and not is_number(picture.dtype):
            raise InvalidArgumentError(f"it holds {picture.dtype}, which cannot be resized")
        if not isinstance(self.resize, int):
            return self.resize or (picture.height, picture.width)
        shorter = min(picture.height, picture.width)
        return self.resize * picture.height // shorter, self.resize * picture.width // shorter


def _parse_size(role: str, size: Any) -> int | Size | None:
    if size is None:
        return None
    try:
        extents = list(map(operator.index, islice(size, 3) if isinstance(size, Iterable) else [size]))
    except TypeError:
        extents = []
    if len(extents) not in (1, 2) or min(extents) < 1:
        raise InvalidArgumentError(
            f"{role} is a positive number of pixels, or a height and a width, such as (224, 224)"
        )
    return extents[0] if len(extents) == 1 else (extents[0], extents[1])


def _decode(original: Picture, size: Size, fitted: Picture, file: BinaryIO) -> Iterator[Array]:
    top, left = round((size[0] - fitted.height) / 2), round((size[1] - fitted.width) / 2)
    for pixels in original.frames_in(file):
        yield _resized(pixels, size, bands=original.bands)[top : top + fitted.height, left : left + fitted.width]


def _resized(pixels: Array, size: Size, *, bands: bool) -> Array:
    """Pillow takes 8-bit colour whole, weighting it by its alpha. Anything else goes a channel at a time."""
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype == UINT8 and not bands:
        return np.atleast_3d(_bilinear(pixels.squeeze(-1) if pixels.shape[-1] == 1 else pixels, size))
    planes = [_bilinear(plane.astype(FLOAT32), size) for plane in np.moveaxis(pixels, -1, 0)]
    return cast(np.stack(planes, axis=-1), pixels.dtype)


def _bilinear(pixels: Array, size: Size) -> Array:
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))
