"""One image file as upright pixels. Its contents choose the reader, so what is installed never changes a value."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.tensor.dtypes import Array
from tensorhold._files.pictures import deep, pillow, tiff, tiff_tags
from tensorhold._files.pictures.pixels import Picture, channels_for, decoding, with_channels
from tensorhold._files.sources import open_input

__all__ = ["Picture", "channels_for", "decode", "describe", "with_channels"]


def describe(path: Path) -> Picture:
    with attempt("load", str(path)), ExitStack() as stack:
        file = open_input(path, stack)
        with decoding("Pillow"):
            if tiff_tags.is_beyond_pillow(file):
                return tiff.describe(path, file)
            image = pillow.open_image(file)
            return deep.deepened(pillow.describe(path, image), image, file)


def decode(picture: Picture) -> Iterator[Array]:
    """Each frame, as height, width and channels."""
    with attempt("load", str(picture.path)), ExitStack() as stack:
        count = 0
        for count, pixels in enumerate(picture.decoder(picture, open_input(picture.path, stack)), 1):
            if count > picture.frames or pixels.shape != (picture.height, picture.width, picture.channels):
                raise InvalidArgumentError(f"frame {count - 1} differs in size or channels from the first, {picture}")
            yield pixels.astype(picture.dtype, copy=False)
        if count < picture.frames:
            raise InvalidArgumentError(f"it is truncated: it has {count} of its {picture.frames} frames")
