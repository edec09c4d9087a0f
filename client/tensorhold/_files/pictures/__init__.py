"""One image file as upright pixels. Its contents choose the reader, so what is installed never changes a value."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tensorhold._common.errors import attempt
from tensorhold._common.tensor.dtypes import Array
from tensorhold._files.pictures import deep, pillow, tiff, tiff_tags
from tensorhold._files.pictures.fitting import Fit
from tensorhold._files.pictures.pixels import Picture, channels_for, decoding, with_channels
from tensorhold._files.sources import open_input

__all__ = ["Fit", "Picture", "channels_for", "decode", "describe", "with_channels"]


def describe(path: Path, fit: Fit | None = None) -> Picture:
    with attempt("load", str(path)), ExitStack() as stack:
        file = open_input(path, stack)
        with decoding("Pillow"):
            if tiff_tags.is_beyond_pillow(file):
                picture = tiff.describe(path, file)
            else:
                image = pillow.open_image(file)
                picture = deep.deepened(pillow.describe(path, image), image, file)
            return picture if fit is None else fit.applied(picture)


def decode(picture: Picture) -> Iterator[Array]:
    """Each frame, as height, width and channels."""
    with attempt("load", str(picture.path)), ExitStack() as stack:
        yield from picture.frames_in(open_input(picture.path, stack))
