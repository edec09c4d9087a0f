"""Which format a path has, by its suffix in any letter case."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._files.entries import Incoming

INDEX_SUFFIX = ".safetensors.index.json"
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".btf", ".svs", ".webp", ".avif"),
    *(".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".j2k", ".tga", ".apng"),
)

_WRITABLE = {
    ".safetensors": "safetensors",
    INDEX_SUFFIX: "shards",
    ".npy": "npy",
    ".npz": "npz",
    ".binaryproto": "blob",
}
_READABLE = _WRITABLE | {".sft": "safetensors"} | dict.fromkeys(IMAGE_SUFFIXES, "images")
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")

# A variant stands after ".index", or before it in older checkpoints: model.safetensors.index.fp16.json.
_INDEX = re.compile(r"(.*)(\.safetensors|\.bin)(\..+)?\.index(\..+)?\.json", re.IGNORECASE | re.DOTALL)


def has_suffix(path: Path, suffixes: str | tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def index_name(path: Path) -> str | None:
    """If it is the index of safetensors shards, their name: "model", or with a variant "model.fp16"."""
    match = _INDEX.fullmatch(path.name)
    return "".join(filter(None, match.group(1, 3, 4))) if match and match[2].lower() == ".safetensors" else None


def refuse_pickles(paths: Iterable[Path]) -> None:
    for path in paths:
        if has_suffix(path, _PICKLES) or (_INDEX.fullmatch(path.name) and index_name(path) is None):
            raise InvalidArgumentError(
                f"files such as {quote(path.name)} hold pickles, which can run code and are never read. "
                "Convert it to .safetensors, or load it yourself and pass the tensors to put_many"
            )


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    """Any file but an image. It stays open until the stack is closed."""
    refuse_pickles([path])
    if has_suffix(path, (".npy", ".npz")) and path.is_file():  # numpy.load goes by content, so mix-ups go unnoticed
        with path.open("rb") as file:
            module = import_module(f"{__package__}.{'npz' if file.read(2) == b'PK' else 'npy'}")
    else:
        module = _module(path, _READABLE)
    tensors: list[Incoming] = module.read(path, stack)
    return tensors


def writer(path: Path) -> ModuleType:
    """A module with `write(path, tensors)`, which takes `Outgoing` tensors."""
    if path.is_dir() and not path.suffix:
        raise InvalidArgumentError(
            f"it is a folder. Name a file in it, such as model.safetensors or model{INDEX_SUFFIX}"
        )
    return _module(path, _WRITABLE)


def _module(path: Path, formats: dict[str, str]) -> ModuleType:
    for suffix, name in formats.items():
        if has_suffix(path, suffix) or (suffix == INDEX_SUFFIX and index_name(path)):
            return import_module(f"{__package__}.{name}")
    raise InvalidArgumentError(f"its suffix names no format that will do. Use one of {' '.join(formats)}")
