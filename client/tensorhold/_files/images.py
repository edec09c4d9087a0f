"""Images on the way in: one as HWC, and a folder of them or a file's frames as NHWC."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorhold._arrays.sources import HostSource
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import make_spec
from tensorhold._files.entries import Incoming
from tensorhold._files.pictures import Fit, Picture, channels_for, decode, describe, with_channels
from tensorhold._files.sources import FileSource


class _Frames(FileSource):
    """Of one picture, or of several that have one frame each."""

    def __init__(self, path: Path, pictures: Sequence[Picture], *, batch: bool) -> None:
        first = pictures[0]
        self._pictures, self._channels = pictures, channels_for({picture.channels for picture in pictures})
        shape = (len(pictures) * first.frames, first.height, first.width, self._channels)
        super().__init__(path, make_spec(first.dtype, shape if batch else shape[1:]))

    def fill(self, out: Array) -> None:
        def place(position: int) -> None:
            for row, frame in enumerate(self._frames(self._pictures[position]), position):
                rows[row] = frame
                self.advance(frame.nbytes)

        rows = out if out.ndim == 4 else out[None]
        parallel.run(place, range(len(self._pictures)))

    def _read(self) -> Iterator[memoryview]:
        for picture in self._pictures:
            for frame in self._frames(picture):
                yield from HostSource(frame).pieces()

    def _frames(self, picture: Picture) -> Iterator[Array]:
        return (with_channels(frame, self._channels) for frame in decode(picture))


def read(path: Path, fit: Fit | None) -> list[Incoming]:
    picture = describe(path, fit)
    batch = picture.frames > 1
    return [Incoming(None, _Frames(path, [picture], batch=batch), "NHWC" if batch else "HWC")]


def read_batch(folder: Path, paths: Sequence[Path], fit: Fit | None) -> list[Incoming]:
    described: dict[Path, Picture] = {}
    parallel.run(lambda path: described.setdefault(path, describe(path, fit)), paths)
    first, *_ = pictures = [described[path] for path in paths]
    has_bands = any(picture.bands for picture in pictures)
    for picture in pictures:
        name = quote(picture.path.name)
        if picture.frames > 1:
            raise InvalidArgumentError(f"{name} has {picture.frames} frames, and is a batch by itself. Load it alone")
        sized_alike = (picture.height, picture.width) == (first.height, first.width)
        alike = sized_alike and picture.dtype == first.dtype
        if not alike or (has_bands and picture.channels != first.channels):
            advice = "Name" if sized_alike else "Resize and crop them, as resize=256 with crop=224 does, or name"
            raise InvalidArgumentError(
                f"a batch needs images of one size and depth, but {quote(first.path.name)} is {first} and "
                f"{name} is {picture}. {advice} the files instead of the folder, to make a tensor of each"
            )
    return [Incoming(None, _Frames(folder, pictures, batch=True), "NHWC", files=[path.name for path in paths])]
