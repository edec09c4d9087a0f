"""One image file as upright pixels, through Pillow."""

from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from tensorhold._files.formats import IMAGE_SUFFIXES
from tensorhold._files.sources import open_input
from tensorhold._shared.dtypes import FLOAT32, UINT8, Array, DType
from tensorhold._shared.errors import InvalidArgumentError, attempt

_UINT16 = np.dtype(np.uint16)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
# Each of Pillow's decoders has its own way to say that a file is damaged.
_DAMAGE = (
    OSError,
    EOFError,
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    Image.DecompressionBombError,
)

# Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one.
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}" for bands in ("RGB", "RGBA") for order, other in ("BL", "LB", "NB")
}
_LOW_BYTES["LA;16B"] = "RGBA"  # which lays the four bytes side by side


class Picture(NamedTuple):
    path: Path
    frames: int
    height: int
    width: int
    channels: int  # grey, grey and alpha, RGB or RGBA
    dtype: DType

    def __str__(self) -> str:
        return f"{self.width}×{self.height} {self.dtype}"


@cache
def _formats() -> list[str]:
    """Pillow goes by content. These leave out what it would hand to another program."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    with attempt("load", str(path)), ExitStack() as stack:
        file = open_input(path, stack)
        try:
            yield Image.open(file, formats=_formats()), file
        except InvalidArgumentError:
            raise
        except UnidentifiedImageError:
            raise InvalidArgumentError("it is truncated, or not an image that Pillow knows") from None
        except _DAMAGE as error:
            raise InvalidArgumentError(f"Pillow cannot decode it: {error}") from None


def describe(path: Path) -> Picture:
    with _opened(path) as (image, _):
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's others are previews
        channels, dtype = _pixel(image)
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width  # Pillow has done this for a TIFF
        if image.format == "TIFF":  # each page has a mode of its own
            channels = channels_for({_pixel(image)[0] for _ in ImageSequence.Iterator(image)})
        return Picture(path, frames, height, width, channels, dtype)


def decode(picture: Picture) -> Iterator[Array]:
    """Each frame, as height, width and channels."""
    with _opened(picture.path) as (image, file):
        low = Image.open(file, formats=_formats()) if _rawmode(image) in _LOW_BYTES else None
        for frame in range(picture.frames):
            image.seek(frame)
            if _pixel(image)[1] != picture.dtype:
                raise InvalidArgumentError(f"frame {frame} has another depth than the first")
            if low is not None:
                low.seek(frame)
                pixels = _deep_colour(image, low)
            elif picture.dtype == UINT8 and image.mode != (mode := _MODES[picture.channels]):
                pixels = _upright(image, mode)
            else:
                pixels = _upright(image)
            if pixels.shape != (picture.height, picture.width, picture.channels):
                raise InvalidArgumentError(f"frame {frame} differs in size or channels from the first, {picture}")
            yield pixels.astype(picture.dtype, copy=False)


def _pixel(image: ImageFile.ImageFile) -> tuple[int, DType]:
    if (rawmode := _rawmode(image)) in _LOW_BYTES:
        return rawmode.index(";"), _UINT16
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return 1, _UINT16
    if image.mode in ("I", "F"):
        return 1, FLOAT32 if image.mode == "F" else np.dtype(np.uint32 if rawmode == "I;32N" else np.int32)
    return (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data, UINT8


def _rawmode(image: ImageFile.ImageFile) -> str:
    """How the file packs a pixel."""
    arguments = image.tile[0].args if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _upright(image: Image.Image, mode: str | None = None) -> Array:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    return np.atleast_3d(np.asarray(image.convert(mode) if mode else image))


def _deep_colour(high: ImageFile.ImageFile, low: ImageFile.ImageFile) -> Array:
    other = _LOW_BYTES[rawmode := _rawmode(low)]
    low.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other) for tile in low.tile
    ]
    if rawmode == "LA;16B":
        return _upright(low).view(">u2")
    return np.stack([_upright(low), _upright(high)], axis=-1).view("<u2")[..., 0]


def channels_for(counts: Set[int]) -> int:
    """The fewest that lose no colour and no alpha of images with these."""
    return (3 if max(counts) > 2 else 1) + bool(counts & {2, 4})


def with_channels(pixels: Array, channels: int) -> Array:
    """Grey is repeated to make colour, and a missing alpha is opaque."""
    own = pixels.shape[-1]
    if own == channels:
        return pixels
    colour, alpha = np.split(pixels, [1 if own < 3 else 3], axis=-1)
    planes = [colour] * (3 if own < 3 <= channels else 1)
    if channels in (2, 4):
        planes.append(alpha if alpha.size else np.full_like(colour[..., :1], np.iinfo(pixels.dtype).max))
    return np.concatenate(planes, axis=-1)
