"""Cropping 1080p BGR frames into normalised RGB float32 NCHW, as a row."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute.place import CPU
from benchmarks.compute.reorder_peers import Way
from benchmarks.data import Array, close, numbers
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side

_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_SCALE, _BIAS = 1 / 255 / _STD, -_MEAN / _STD  # the peers get these ready made
_PEERS = ("OpenCV", "PyTorch")


class Crop(NamedTuple):
    frames: int
    height: int
    width: int

    def row(self, bench: Bench) -> Row:
        name = f"crop {self.height}x{self.width} of {self.frames} 1080p BGR to normalised RGB NCHW"
        return Row(name, partial(self._measure, bench), [Target(_PEERS, None, 2, "crop")])

    def _measure(self, bench: Bench) -> Figures:
        frames = numbers((self.frames, 1080, 1920, 3), np.uint8)
        top, left = (1080 - self.height) // 2, (1920 - self.width) // 2
        window = np.s_[:, top : top + self.height, left : left + self.width]
        expected = ((frames[window][..., ::-1] / 255 - _MEAN) / _STD).transpose(0, 3, 1, 2).astype("float32", order="C")
        out = np.zeros_like(expected)

        def check(actual: Array) -> bool:
            return actual.shape == expected.shape and close(actual, expected, 1e-5)

        def peer(run: Callable[[], Any], select: Callable[[], Any]) -> Side:
            def prepare() -> None:
                select()
                out.flat[0] = np.inf  # or the last side's result would pass

            return Side(run, lambda _: check(out), prepare)

        tensor = bench.store().put("x", frames, layout="NHWC")
        options: dict[str, Any] = {"dtype": "float32", "scale": 1 / 255, "mean": _MEAN, "std": _STD, "into": "y"}
        reorder = partial(tensor.reorder, "NCHW", index=(*window, np.s_[::-1]), **options)
        sides = {OURS: Side(reorder, lambda y: check(y.view()))}
        sides |= {label: peer(run, select) for label, run, select in _ways(bench, frames[window], out)}
        sides[CPU.floor] = CPU.copying(out.size + out.nbytes)
        return bench.race(sides, pooled=_PEERS)


def _ways(bench: Bench, crops: Array, out: Array) -> Iterator[Way]:
    if torch := CPU.torch(bench):
        for name, run in _pytorch(torch, torch.from_numpy(crops), torch.from_numpy(out)).items():
            for threads, select in CPU.threads(torch.set_num_threads):
                yield f"PyTorch, {name}, {threads}", run, select
    if cv2 := bench.optional("cv2"):
        for name, run in _opencv(cv2, crops, out).items():
            for threads, select in CPU.threads(cv2.setNumThreads):
                yield f"OpenCV, {name}, {threads}", run, select


def _pytorch(torch: Any, crops: Any, out: Any) -> dict[str, Callable[[], Any]]:
    """It has no negative strides, so each channel is copied to its place."""
    scale, bias = (torch.from_numpy(table).float()[:, None, None] for table in (_SCALE, _BIAS))

    def normalise(source: Any, target: Any) -> None:
        for channel in range(3):
            target[..., channel, :, :].copy_(source[..., 2 - channel])
        torch.addcmul(bias, target, scale, out=target)

    return {"batch": partial(normalise, crops, out), "frame by frame": lambda: list(map(normalise, crops, out))}


def _opencv(cv2: Any, crops: Array, out: Array) -> dict[str, Callable[[], Any]]:
    images, planes = list(crops), list(np.empty((3, *out.shape[2:]), np.uint8))
    blob = cv2.dnn.Image2BlobParams(_SCALE.tolist(), out.shape[:1:-1], (_MEAN * 255).tolist(), True)

    def split() -> None:
        for image, targets in zip(images, out, strict=True):
            cv2.split(image, planes)
            for plane, target, scale, bias in zip(planes[::-1], targets, _SCALE.tolist(), _BIAS.tolist(), strict=True):
                cv2.addWeighted(plane, scale, plane, 0, bias, target, cv2.CV_32F)

    return {"split": split, "blobFromImages": partial(cv2.dnn.blobFromImagesWithParams, images, out, blob)}


CROPS = [Crop(8, 1024, 1024), Crop(16, 640, 640), Crop(64, 224, 224), Crop(1, 1080, 1080)]
