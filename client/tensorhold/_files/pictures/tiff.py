"""Any TIFF, through tifffile. Its frames are its pages at full resolution, without previews and masks."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import UINT8, Array, as_dtype
from tensorhold._files.pictures import tiff_tags as tags
from tensorhold._files.pictures.pixels import (
    QUARTER_TURNS,
    Picture,
    channels_for,
    check_size,
    decoding,
    extra,
    upright,
    with_channels,
)
from tensorhold._files.sources import size_of, truncated

_WHY = "it is not an ordinary TIFF, which Pillow could read, or else it is truncated"
_SLIDE_EXTRAS = ("Thumbnail", "Label", "Macro", "Overview")  # tifffile's names for a scanned slide's other images


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    tifffile = extra("tifffile", _WHY)
    extra("imagecodecs", _WHY)  # tifffile's decoders
    file.seek(0)
    # An OME or Micro-Manager series may go on in other files, and only this one was named.
    with decoding("tifffile"), tifffile.TiffFile(file, is_ome=False, is_mmstack=False, is_ndtiff=False) as tiff:
        yield tiff


def describe(path: Path, file: BinaryIO) -> Picture:
    with _opened(file) as tiff:
        _check_whole(tiff, file)
        first, *_ = parts = [_describe_page(path, page, count) for page, count in _pages(tiff)]
    has_bands = any(part.bands for part in parts)
    for part in parts:
        alike = (part.height, part.width, part.dtype) == (first.height, first.width, first.dtype)
        if not alike or (has_bands and part.channels != first.channels):
            raise InvalidArgumentError(f"its pages make no batch, since one is {first} and another is {part}")
    channels = channels_for({part.channels for part in parts})
    return first._replace(frames=sum(part.frames for part in parts), channels=channels, bands=has_bands)


def _check_whole(tiff: Any, file: BinaryIO) -> None:
    """Of a file that is cut short, tifffile gives what there is."""
    if not len(tiff.pages):
        raise InvalidArgumentError("it is truncated, or has no pages")
    size = size_of(file)
    file.seek(tiff.pages.next_page_offset)
    link = file.read(struct.calcsize(tiff.tiff.offsetformat))
    if any(link) or not link:
        raise InvalidArgumentError(f"it is truncated or damaged after page {len(tiff.pages)}")
    for page in tiff.pages:
        if (end := max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))) > size:
            raise truncated(end, size)
    expected = (tiff.imagej_metadata or {}).get("images", 1)
    if (found := sum(count for _, count in _pages(tiff))) < expected:
        raise InvalidArgumentError(f"it is truncated: it has {found} of its {expected} images")


def _pages(tiff: Any) -> list[tuple[Any, int]]:
    """Each with the number of pages that it stands for: a stack may lie behind its first page alone."""
    passed_over, counts = set(), {}
    for series in tiff.series:
        is_extra = series.kind != "shaped" and series.name in _SLIDE_EXTRAS
        for level in series.levels[0 if is_extra else 1 :]:
            passed_over |= {page.offset for page in level.pages if page is not None}
        if series.is_truncated:
            counts[series.keyframe.offset] = series.size // series.keyframe.size
    pages = [page.aspage() for page in tiff.pages]
    full = [page for page in pages if page.offset not in passed_over and not page.subfiletype & tags.PREVIEW_OR_MASK]
    if not full:  # as in a camera's raw file
        raise InvalidArgumentError("its pages are only previews or masks")
    return [(page, counts.get(page.offset, 1)) for page in full]


def _orientation(page: Any) -> int:
    return int(page.tags.valueof(Tag.Orientation, 1))


def _describe_page(path: Path, page: Any, count: int) -> Picture:
    planes, depth, height, width, samples = page.shaped
    check_size(depth * height * width, planes * samples)
    check_size(page.tiledepth * page.tilelength * page.tilewidth, samples)
    if page.dtype is None:
        raise InvalidArgumentError(f"no dtype holds its samples, of format {page.sampleformat}")
    if _orientation(page) in QUARTER_TURNS:
        height, width = width, height
    pixel = _as_colours(page, np.zeros((1, 1, planes * samples), page.dtype))
    channels, grey = pixel.shape[-1], page.photometric in (tags.WHITE_IS_ZERO, tags.BLACK_IS_ZERO)
    bands = channels != (1 if grey else 3) + (tuple(page.extrasamples) in tags.ALPHAS)
    return Picture(path, count * depth, height, width, channels, as_dtype(pixel.dtype), _decode, bands)


def _decode(picture: Picture, file: BinaryIO) -> Iterator[Array]:
    with _opened(file) as tiff:
        for page, count in _pages(tiff):
            for position in range(count):
                if position:
                    start = page.dataoffsets[0] + position * page.nbytes
                    stored = tiff.filehandle.read_array(tiff.byteorder + page.dtype.char, page.size, start)
                else:
                    stored = page.asarray()
                # From planes, depth, height, width and samples, where the first or the last has extent 1.
                for pixels in np.moveaxis(stored.reshape(page.shaped), 0, -1):
                    colours = _as_colours(page, pixels.reshape(*pixels.shape[:2], -1))
                    yield with_channels(upright(colours, _orientation(page)), picture.channels)


def _as_colours(page: Any, pixels: Array) -> Array:
    """Grey, RGB and bands stay as they are stored. The rest become what Pillow makes of an ordinary page."""
    photometric, unsigned = page.photometric, pixels.dtype.kind in "ub"
    if photometric == tags.PALETTE:
        colours = (page.colormap.T >> 8).astype(UINT8)[pixels[..., 0].astype(np.intp)]
        return np.concatenate([colours, pixels[..., 1:]], axis=-1) if pixels.shape[-1] > 1 else colours
    if photometric == tags.YCBCR and page.compression in tags.JPEG and page.planarconfig == 1:
        return pixels  # the decoder has made it RGB
    if photometric == tags.YCBCR and (pixels.dtype, pixels.shape[-1]) == (UINT8, 3):
        return np.asarray(Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB"))
    if photometric in (tags.YCBCR, tags.LAB):
        raise InvalidArgumentError(
            f"its colours are {page.photometric.name}, in a form that is not read. Save it as RGB"
        )
    if not unsigned or not isinstance(page.bitspersample, int):
        return pixels
    most = (1 << page.bitspersample) - 1
    if most < 255:
        pixels, most = np.rint(pixels * (255 / most)).astype(UINT8), 255
    if photometric == tags.WHITE_IS_ZERO:
        return np.concatenate([most - pixels[..., :1], pixels[..., 1:]], axis=-1)
    if photometric == tags.CMYK and pixels.shape[-1] - len(page.extrasamples) == 4:
        light = np.rint((most - pixels[..., :3]) * (1 - pixels[..., 3:4] / most)).astype(pixels.dtype)
        return np.concatenate([light, pixels[..., 4:]], axis=-1)
    return pixels
