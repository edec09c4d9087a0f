"""`demo`: the main job, on a private server, with every result checked against NumPy."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import typer

from tensorhold._api import words
from tensorhold._api.blocking.store import connect, embedded
from tensorhold._cli import output
from tensorhold._common.errors import TensorholdError
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.dtypes import Array
from tensorhold._files.paths import as_path

_SIDE = 224
_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # of ImageNet's channels
_TOLERANCE = 1e-5


def demo(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE", help="Of any sizes. Without any, it makes frames.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where the tensors lie, such as cuda:0.")] = "cpu",
) -> None:
    """Run a vision pipeline on a private server, and check it against NumPy."""
    batch = _photographs(images) if images else _made_frames()
    expected = (batch.transpose(0, 3, 1, 2) / 255 - _MEAN[:, None, None]) / _STD[:, None, None]
    with embedded(device=device) as nearby, connect(nearby.address, transport="grpc") as store:
        source = f"{words.counted(len(batch), 'image' if images else 'generated frame')}, {format_size(batch.nbytes)}"
        output.lines([[("tensorhold", "bold"), f" is serving at {store.address}"], [(source, "dim")], []])

        frames = store.put("frames", batch, layout="NHWC")
        _tell("Uploaded over gRPC", words.spec_text(frames))
        normalised = frames.reorder("NCHW", dtype="float32", scale=1 / (255 * _STD), bias=-_MEAN / _STD, into="input")
        _tell("Normalised in one pass", words.spec_text(normalised))
        packed = normalised.reorder("NC4HW4", into="packed")
        _tell("Packed as NC4HW4", words.spec_text(packed))
        on_cuda = normalised.device.startswith("cuda")
        view = nearby.view("input", "cupy" if on_cuda else "numpy", copy=False)
        viewed = view.get if on_cuda else view.copy  # what it holds at the moment, on the host
        _tell("Viewed on this host", f"{format_size(view.nbytes)}, not copied")
        stats = packed.stats("NHW")
        _tell("Reduced on the server", "each channel:")

        output.say()
        columns = stats.mean, expected.mean((0, 2, 3)), stats.std, expected.std((0, 2, 3))
        rows = [[name, *(f"{column[c]:.5f}" for column in columns)] for c, name in enumerate(("red", "green", "blue"))]
        heading = ["channel", "mean", "NumPy's", "std", "NumPy's"]
        output.table(heading, rows, right=heading[1:])

        output.say()
        _check("The statistics equal NumPy's", columns[::2], columns[1::2])
        _check("So does every value, in both layouts", [viewed(), packed.copy_to_host()], [expected, expected])
        nearby.put("input", np.zeros_like(viewed()))
        _check("The view outlives an overwrite", viewed(), expected)
    output.lines([[], ["Next: ", ("tensorhold serve", "bold"), ", then ", ("tensorhold put FILE", "bold")]])


def _tell(step: str, result: str) -> None:
    output.say(step.ljust(24), (result, "cyan"))


def _check(claim: str, found: Sequence[Array] | Array, expected: Sequence[Array] | Array) -> None:
    if not (error := np.abs(np.subtract(found, expected)).max()) <= _TOLERANCE:
        raise TensorholdError(f"the check '{claim}' failed, by {error:.3g}")
    output.say(("ok", "bold green"), f"  {claim}")


def _made_frames(count: int = 8) -> Array:
    """Ripples that drift from frame to frame, at another pitch and brightness in each channel."""
    frame, y, x, channel = np.ogrid[:count, :_SIDE, :_SIDE, :3]
    ripple = np.sin(np.hypot(x - 20 * frame, y - _SIDE / 2) / (5 + 4 * channel))
    frames: Array = (150 - 30 * channel + (100 - 15 * channel) * ripple).astype(np.uint8)
    return frames


def _photographs(paths: Sequence[str]) -> Array:
    """Each as RGB, scaled and cropped to the square that a classifier takes."""
    from PIL import Image, ImageOps

    from tensorhold._files import pictures

    squares = []
    for path in paths:
        pixels = next(pictures.decode(pictures.describe(as_path(path))))
        colour = pictures.with_channels(pixels, 3)
        if colour.dtype != np.uint8:
            colour = np.nan_to_num(colour.astype(np.float64), posinf=0, neginf=0).clip(0)
            colour = np.rint(colour / (colour.max() or 1) * 255).astype(np.uint8)
        squares.append(np.asarray(ImageOps.fit(Image.fromarray(colour), (_SIDE, _SIDE))))
    return np.stack(squares)
