"""Images with more than 8 bits in a colour, which Pillow opens and describes but would reduce to 8."""

import io
import mmap
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import UINT8, Array
from tensorhold._files.pictures import pillow
from tensorhold._files.pictures.pixels import UINT16, Picture, decoding, extra, upright

# Pillow does not tell the depth of these formats, so it is read from their headers.
_HEADERS = {
    "PNG": rb"IHDR.{8}(?P<bits>.)(?P<colour_type>.)",
    "AVIF": rb"av1C\x81.(?P<flags>.)",
    "JPEG2000": rb"(?:\A|jp2c(?:.{8})??)\xff\x4f\xff\x51.{38}(?P<sample>.)",
    "PPM": rb"\AP(?P<kind>[36])(?:(?:\s|#[^\r\n]*[\r\n])+(?P<greatest>\d+)){3}\s",
}
_PNG_GREY_AND_ALPHA = 4
_AVIF_HIGH_BIT_DEPTH = 0x40
_JPEG2000_SIGNED = 0x80


def deepened(picture: Picture, image: ImageFile.ImageFile, file: BinaryIO) -> Picture:
    """The picture as Pillow describes it, or with its true depth and a decoder that keeps that."""
    if image.format not in _HEADERS:
        return picture
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if not (found := re.search(_HEADERS[image.format], data, re.DOTALL)):
            return picture
        header, header_bytes = found.groupdict(), found.end()
    dtype = UINT16
    match image.format:
        case "PNG" if picture.dtype == UINT8 and ord(header["bits"]) == 16:
            if picture.frames > 1:
                raise InvalidArgumentError("an animated PNG is read only with 8-bit colour. Save its frames as a TIFF")
            if ord(header["colour_type"]) == _PNG_GREY_AND_ALPHA:  # which Pillow calls RGBA
                picture = picture._replace(channels=2)
            codec = "png_decode"
        case "AVIF" if ord(header["flags"]) & _AVIF_HIGH_BIT_DEPTH:
            codec = "avif_decode"
        case "JPEG2000":
            signed, top_bit = divmod(ord(header["sample"]), _JPEG2000_SIGNED)
            if not signed and (top_bit < 8 or (top_bit, picture.channels) == (15, 1)):
                return picture
            codec, dtype = "jpeg2k_decode", np.dtype(f"{'ui'[signed]}{1 if top_bit < 8 else 2 if top_bit < 16 else 4}")
        case "PPM" if int(header["greatest"]) > 255:
            # Its samples are those of a grey image three times as wide, whose depth Pillow does keep.
            grey = b"P%d %d %d %s\n" % (int(header["kind"]) - 1, 3 * picture.width, picture.height, header["greatest"])
            return picture._replace(dtype=UINT16, decoder=partial(_decode_ppm, grey, header_bytes))
        case _:
            return picture
    codecs = extra("imagecodecs", f"Pillow would not keep the values of this {image.format} image")
    return picture._replace(dtype=dtype, decoder=partial(_decode, getattr(codecs, codec), pillow.orientation(image)))


def _decode(codec: Callable[[bytes], Any], orientation: int, picture: Picture, file: BinaryIO) -> Iterator[Array]:
    with decoding("imagecodecs"):
        pixels = codec(file.read())
    for frame in pixels if picture.frames > 1 else [pixels]:
        yield upright(np.atleast_3d(frame), orientation)


def _decode_ppm(grey_header: bytes, header_bytes: int, picture: Picture, file: BinaryIO) -> Iterator[Array]:
    with decoding("Pillow"):
        samples = np.asarray(Image.open(io.BytesIO(grey_header + file.read()[header_bytes:]), formats=["PPM"]))
    yield samples.reshape(picture.height, picture.width, 3)
