"""The images that Pillow reads without loss: 8-bit colour, and grey of up to 32 bits."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import UINT8, Array, DType
from tensorhold._files.formats import IMAGE_SUFFIXES
from tensorhold._files.pictures.pixels import QUARTER_TURNS, UINT16, Picture, channels_for, decoding, upright

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


@cache
def _formats() -> list[str]:
    """Pillow goes by content. These leave out what it would hand to another program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        raise InvalidArgumentError("it is truncated, or not an image that Pillow knows") from None


def orientation(image: Image.Image) -> int:
    """What is left to undo: Pillow turns a TIFF by itself."""
    turn: int = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
    return turn


def describe(path: Path, image: ImageFile.ImageFile) -> Picture:
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's others are previews
    channels, dtype = _pixel(image)
    height, width = image.size if orientation(image) in QUARTER_TURNS else image.size[::-1]
    if image.format == "TIFF":  # each page has a mode of its own
        channels = channels_for({_pixel(page)[0] for page in ImageSequence.Iterator(image)})
    return Picture(path, frames, height, width, channels, dtype, _decode)


def _decode(picture: Picture, file: BinaryIO) -> Iterator[Array]:
    with decoding("Pillow"):
        image = open_image(file)
        for frame in range(picture.frames):
            image.seek(frame)
            if _pixel(image)[1] != picture.dtype:
                raise InvalidArgumentError(f"frame {frame} has another depth than the first")
            converts = picture.dtype == UINT8 and image.mode != _MODES[picture.channels]
            pixels = np.atleast_3d(np.asarray(image.convert(_MODES[picture.channels]) if converts else image))
            yield upright(pixels, orientation(image))


def _pixel(image: Image.Image) -> tuple[int, DType]:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return 1, UINT16
    if image.mode == "F":
        return 1, np.dtype(np.float32)
    if image.mode == "I":  # a TIFF's signed or 32-bit samples, whose bits Pillow keeps in int32
        tags = image.getexif()
        signed, bits = tags.get(ExifTags.Base.SampleFormat) == 2, tags[ExifTags.Base.BitsPerSample]
        return 1, np.dtype(f"{'int' if signed else 'uint'}{bits}")
    return (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data, UINT8
