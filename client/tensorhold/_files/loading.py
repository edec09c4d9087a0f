"""Files into the store, in one commit."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorhold._arrays.sources import HostSource
from tensorhold._calls import pieces, requests, uploads
from tensorhold._calls.requests import ValueOptions, builder
from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._common.tensor.dtypes import as_dtype, dtype_name, is_number, is_text
from tensorhold._drivers.effects import TENSOR_COST, Offload, check_cancelled, offload
from tensorhold._files import checkpoints, formats
from tensorhold._files.entries import Incoming, Transfer, common
from tensorhold._files.paths import as_path
from tensorhold._files.sources import FileSource
from tensorhold._transport.connection import Connection

if TYPE_CHECKING:
    from tensorhold._files.pictures import Fit

_FILES_SUFFIX = ".files"  # of the text tensor that names the images of a folder's batch


async def load(
    connection: Connection,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    prefix: str = "",
    name: str | None = None,
    variant: str | None = None,
    resize: int | Sequence[int] | None = None,
    crop: int | Sequence[int] | None = None,
    file_names: bool = True,
    replace: bool = False,
    layout: str | Mapping[str, str] | None = None,
    store_as: str | None = None,
    dtype: Any = None,
    if_version: int | None = None,
    device: Any = None,
    live: bool = False,
    ttl: float | None = None,
    owned: bool = False,
    persist: bool = True,
    metadata: Mapping[str, str] | None = None,
    progress: pieces.Progress | None = None,
) -> Transfer:
    if dtype is not None and not is_number(dtype := as_dtype(dtype)):
        raise InvalidArgumentError(
            f"a load casts only to the types that the server computes on, not {dtype_name(dtype)}"
        )
    prefix = requests.text(prefix, "a prefix")
    variant = None if variant is None else requests.text(variant, "a variant")
    with ExitStack() as stack:
        tensors = await Offload(
            lambda: _with_metadata(_named(_paths(paths), name, variant, _fit(resize, crop), stack), metadata)
        )
        shared = common(tensor.metadata for tensor in tensors.values())
        options = ValueOptions(ttl, owned, shared, persist)
        upload = uploads.putting(
            options, device, live, store_as, dtype, prefix=prefix, replace=replace, if_version=if_version
        )
        sources = await offload(len(tensors) * TENSOR_COST, _declare, upload, tensors, layout, shared, file_names)
        nbytes = sum(source.spec.nbytes for source in sources)
        report = pieces.counter(progress, nbytes)
        for source in sources:
            source.report = report
        return Transfer([prefix + key for key in tensors], nbytes, (await upload.send(connection)).version)


@builder
def _paths(paths: Any) -> list[Path]:
    if isinstance(paths, bytes) or hasattr(paths, "read"):  # both iterate, but not over paths
        raise InvalidArgumentError(f"a load takes a path or a list of them, and not a {type(paths).__name__}")
    return list(map(as_path, [paths] if isinstance(paths, str | os.PathLike) else paths))


def _fit(resize: Any, crop: Any) -> "Fit | None":
    if resize is None and crop is None:
        return None
    from tensorhold._files.pictures import Fit  # which imports Pillow

    return Fit.parse(resize, crop)


def _named(
    paths: Sequence[Path], name: str | None, variant: str | None, fit: "Fit | None", stack: ExitStack
) -> dict[str, Incoming]:
    if not paths:
        raise InvalidArgumentError("there is nothing to load: the list of paths is empty")
    tensors: dict[str, Incoming] = {}
    for path in paths:
        check_cancelled()
        with attempt("load", str(path)):
            if variant and path.is_file():
                raise InvalidArgumentError("a variant chooses among the checkpoints of a folder, and this is a file")
            found = _read_folder(path, variant, fit, stack) if path.is_dir() else _read_file(path, fit, stack)
            if not found:
                raise InvalidArgumentError("it holds no tensors")
            own_name = Path(os.path.abspath(path)).name if path.is_dir() else path.stem
            for tensor in found:
                if (key := own_name if tensor.key is None else tensor.key) in tensors:
                    raise InvalidArgumentError(f"a second tensor would be named {quote(key)}")
                tensors[key] = tensor
    if name is None:
        return tensors
    if len(tensors) > 1:
        raise InvalidArgumentError(f"a name is for one tensor, and there are {len(tensors)}. Give a prefix instead")
    return {requests.text(name): tensors.popitem()[1]}


def _read_file(path: Path, fit: "Fit | None", stack: ExitStack) -> list[Incoming]:
    path.stat()  # a missing file is a better answer than an unknown suffix
    if formats.has_suffix(path, formats.IMAGE_SUFFIXES):
        from tensorhold._files import images

        return images.read(path, fit)
    if fit:
        raise InvalidArgumentError("resize and crop are for images. Once it is loaded, reorder(index=...) can crop it")
    return formats.read(path, stack)


def _read_folder(folder: Path, variant: str | None, fit: "Fit | None", stack: ExitStack) -> list[Incoming]:
    """A model's checkpoint if it has one, and else its images."""
    if parts := checkpoints.find(folder, variant):
        tensors = []
        for start, path in parts.items():
            with attempt("load", str(path)):
                tensors += [tensor._replace(key=f"{start}{tensor.key}") for tensor in _read_file(path, fit, stack)]
        return tensors
    paths = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_natural_order)
    if not (found := [path for path in paths if formats.has_suffix(path, formats.IMAGE_SUFFIXES)]):
        formats.refuse_pickles(paths)
        raise InvalidArgumentError("the folder itself has no images and no .safetensors file. Name the files to load")
    from tensorhold._files import images

    return images.read_batch(folder, found, fit)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """frame2 comes before frame10."""
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name


@builder
def _with_metadata(tensors: Mapping[str, Incoming], given: Mapping[str, str] | None) -> dict[str, Incoming]:
    """Each with the caller's metadata, and then as much of its own as fits, the shortest entries first."""

    def size(entry: tuple[str, str]) -> int:
        return len("{}{}".format(*entry).encode(errors="replace"))

    def fitted(own: Mapping[str, str]) -> dict[str, str]:
        kept = dict(given or {})
        room = limits.METADATA_BYTES - sum(map(size, kept.items()))
        for entry in sorted(own.items(), key=size):
            if entry[0] not in kept and (room := room - size(entry)) >= 0:
                kept.update([entry])
        left_out.update(own.keys() - kept.keys())
        return kept

    left_out: set[str] = set()
    result = {key: tensor._replace(metadata=fitted(tensor.metadata)) for key, tensor in tensors.items()}
    if left_out:
        warnings.warn(f"metadata that is too large is not loaded: {quote(', '.join(sorted(left_out)))}", stacklevel=2)
    return result


@builder
def _declare(
    upload: uploads.Upload,
    tensors: Mapping[str, Incoming],
    layout: str | Mapping[str, str] | None,
    shared: Mapping[str, str],
    file_names: bool,
) -> list[FileSource]:
    sources = []
    for key, tensor in tensors.items():
        as_it_is = is_text(tensor.source.spec.dtype) and len(tensors) > 1  # labels may lie beside the numbers
        given = layout.get(key) if isinstance(layout, Mapping) else None if as_it_is else layout
        own_layout = given or tensor.layout
        metadata = None if tensor.metadata == shared else tensor.metadata
        upload.declare(key, tensor.source, layout=own_layout, keep_dtype=as_it_is, metadata=metadata)
        sources.append(tensor.source)
        if tensor.diff is not None:
            upload.declare(key, tensor.diff, layout=own_layout, diff=True)
            sources.append(tensor.diff)
        if tensor.files and file_names:
            upload.declare(key + _FILES_SUFFIX, HostSource(np.array(tensor.files)), keep_dtype=True)
        elif tensor.files:  # an earlier load's names would be taken for this batch's
            upload.delete(key + _FILES_SUFFIX)
    return sources
