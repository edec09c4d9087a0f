"""Which TIFFs Pillow may read. It opens many others too, and gives wrong values or too few of them."""

import re
from typing import Any, BinaryIO

from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

_CLASSIC, _BIG = (b"II*\0", b"MM\0*"), (b"II+\0", b"MM\0+")
_IMAGE_DEPTH = 32997  # the tag of a page that is a volume

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
JPEG = (6, 7)
ALPHAS = ((1,), (2,))  # as a page's extra samples: premultiplied or not
PREVIEW_OR_MASK = 0b101  # bits of a page's subfile type
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_COMPRESSIONS = (1, 2, 3, 4, 5, *JPEG, 8, 32773, 32946, 34925, 50000)  # none, fax, LZW, zlib, PackBits, LZMA and zstd
_COLOURS = {WHITE_IS_ZERO: 1, BLACK_IS_ZERO: 1, PALETTE: 1, RGB: 3, YCBCR: 3, LAB: 3, CMYK: 4}
_DEEP_GREYS = {
    b"MM": {(16, _UNSIGNED)},
    b"II": {(16, _UNSIGNED), (16, _SIGNED), (32, _UNSIGNED), (32, _SIGNED), (32, _FLOAT)},
}


def is_beyond_pillow(file: BinaryIO) -> bool:
    """Whether it is a TIFF, and anything but ordinary pages of one size."""
    header = file.read(16)
    if header[:4] not in _CLASSIC + _BIG:
        return False
    if header[:4] == _BIG[1]:
        return True
    page = TiffImagePlugin.ImageFileDirectory_v2(header if header[:4] in _BIG else header[:8])
    offsets, sizes, description = set(), set(), ""
    while offset := page.next:
        if offset in offsets:  # a loop, or a directory that is cut short
            return True
        offsets.add(offset)
        file.seek(offset)
        page.load(file)
        if not _is_ordinary(page):
            return True
        sizes.add((page.get(Tag.ImageWidth), page.get(Tag.ImageLength)))
        description = description or str(page.get(Tag.ImageDescription, ""))
    # ImageJ and tifffile can write a whole stack behind one page, which only the description tells.
    stack = re.search(r"(?s)\AImageJ=.*?\bimages=([0-9]+)", description)
    return len(sizes) != 1 or bool(stack and int(stack[1]) > len(offsets)) or '"truncated": true' in description


def _is_ordinary(page: TiffImagePlugin.ImageFileDirectory_v2) -> bool:
    def values(tag: int, *default: int) -> tuple[Any, ...]:
        found = page.get(tag, default)
        return tuple(found) if isinstance(found, tuple | bytes) else (found,)

    photometric, compression = page.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO), page.get(Tag.Compression, 1)
    samples, extras = page.get(Tag.SamplesPerPixel, 1), values(Tag.ExtraSamples)
    bits, formats = set(values(Tag.BitsPerSample, 1)), set(values(Tag.SampleFormat, _UNSIGNED))
    if (
        compression not in _COMPRESSIONS
        or photometric not in _COLOURS
        or (photometric == YCBCR and compression == 1)  # libtiff converts it, but reads only compressed pages
        or (samples > 1 and page.get(Tag.PlanarConfiguration, 1) != 1)
        or page.get(Tag.NewSubfileType, 0) & PREVIEW_OR_MASK
        or page.get(_IMAGE_DEPTH, 1) != 1
        or 0 in values(Tag.StripByteCounts) + values(Tag.TileByteCounts)  # a sparse file
        or (len(bits), len(formats)) != (1, 1)
    ):
        return False
    depth, kind = bits.pop(), formats.pop()
    if kind != _UNSIGNED or depth not in (1, 2, 4, 8):
        return (samples, photometric) == (1, BLACK_IS_ZERO) and (depth, kind) in _DEEP_GREYS[page.prefix]
    if samples == _COLOURS[photometric]:
        return bool(depth == 8 or samples == 1)
    with_alpha = ((RGB, ()), (RGB, (1,)), (RGB, (2,)), (BLACK_IS_ZERO, (2,)), (PALETTE, (2,)))
    return bool(depth == 8 and samples == _COLOURS[photometric] + 1 and (photometric, extras) in with_alpha)
