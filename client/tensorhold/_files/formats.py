"""Which format a path has, by its suffix in any letter case."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from tensorhold._shared.errors import InvalidArgumentError

INDEX_SUFFIX = ".safetensors.index.json"
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".avif"),
    *(".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".tga"),
)

_WRITABLE = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "shards",
    ".npy": "npy",
    ".npz": "npz",
    ".binaryproto": "blob",
}
_READABLE = _WRITABLE | dict.fromkeys(IMAGE_SUFFIXES, "images")
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".bin.index.json")


def has_suffix(path: Path, suffixes: str | tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def reader(path: Path) -> ModuleType:
    """A module with `read(path, stack)`, which gives `Incoming` tensors."""
    if has_suffix(path, _PICKLES):
        raise InvalidArgumentError(
            "such files hold pickles, which can run code and are never read. Convert it to .safetensors, "
            "or load it yourself and pass the tensors to put_many"
        )
    return _module(path, _READABLE)


def writer(path: Path) -> ModuleType:
    """A module with `write(path, tensors)`, which takes `Outgoing` tensors."""
    return _module(path, _WRITABLE)


def _module(path: Path, formats: dict[str, str]) -> ModuleType:
    for suffix, name in formats.items():
        if has_suffix(path, suffix):
            return import_module(f"{__package__}.{name}")
    raise InvalidArgumentError(f"its suffix names no format that will do. Use one of {' '.join(formats)}")
