"""What the image readers share: how a file is described, the limit on its size, and turning it upright."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from struct import error as StructError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, TensorholdError
from tensorhold._common.tensor.dtypes import Array, DType, is_float

UINT16 = np.dtype(np.uint16)
QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width

# Each decoder has its own way to say that a file is damaged.
_DAMAGE = (
    *(OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, AttributeError),
    *(ArithmeticError, RuntimeError, AssertionError, StructError),
)


class Picture(NamedTuple):
    path: Path
    frames: int
    height: int
    width: int
    channels: int  # grey, grey and alpha, RGB or RGBA, unless they are `bands`
    dtype: DType
    decoder: Callable[["Picture", BinaryIO], Iterator[Array]]  # gives each frame upright, with its own channels
    bands: bool = False  # the channels are measurements, and not colour or alpha

    def __str__(self) -> str:
        return f"{self.width}×{self.height} {self.dtype}" + f" with {self.channels} bands" * self.bands

    def frames_in(self, file: BinaryIO) -> Iterator[Array]:
        """Each frame, as height, width and channels."""
        count = 0
        for count, pixels in enumerate(self.decoder(self, file), 1):
            if count > self.frames or pixels.shape != (self.height, self.width, self.channels):
                raise InvalidArgumentError(f"frame {count - 1} differs in size or channels from the first, {self}")
            yield pixels.astype(self.dtype, copy=False)
        if count < self.frames:
            raise InvalidArgumentError(f"it is truncated: it has {count} of its {self.frames} frames")


def extra(module: str, reason: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise FailedPreconditionError(
            f"{reason}. Reading it needs {module}: install tensorhold with the images extra"
        ) from None


@contextmanager
def decoding(library: str) -> Iterator[None]:
    try:
        yield
    except TensorholdError:
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except _DAMAGE as error:
        raise InvalidArgumentError(f"{library} cannot decode it: {error}") from None


def check_size(pixels: int, channels: int) -> None:
    """Pillow's limit holds for every reader, since a file of a few bytes can claim any size."""
    if Image.MAX_IMAGE_PIXELS is not None and pixels * max(channels, 4) > 4 * 2 * Image.MAX_IMAGE_PIXELS:
        raise _too_large()


def _too_large() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"it is over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels in a frame, at up to four channels. "
        "To load a larger image that you trust, set PIL.Image.MAX_IMAGE_PIXELS to None"
    )


def upright(pixels: Array, orientation: int) -> Array:
    """A view of HWC pixels that have that EXIF or TIFF orientation."""
    if orientation in QUARTER_TURNS:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def channels_for(counts: Set[int]) -> int:
    """The fewest that lose no colour and no alpha of images with these."""
    return max(counts) if len(counts) == 1 else (3 if max(counts) > 2 else 1) + bool(counts & {2, 4})


def with_channels(pixels: Array, channels: int) -> Array:
    """Grey is repeated to make colour, and a missing alpha is opaque."""
    own = pixels.shape[-1]
    if own == channels:
        return pixels
    colour, alpha = np.split(pixels, [1 if own < 3 else 3], axis=-1)
    planes = [colour] * (3 if own < 3 <= channels else 1)
    if channels in (2, 4):
        opaque = 1 if is_float(pixels.dtype) else np.iinfo(pixels.dtype).max
        planes.append(alpha if alpha.size else np.full_like(colour[..., :1], opaque))
    return np.concatenate(planes, axis=-1)
