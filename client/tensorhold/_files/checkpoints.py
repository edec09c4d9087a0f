"""Which files of a folder are its model, in the layouts that transformers and diffusers use.

A checkpoint has a name such as "model", or with a variant "model.fp16". It is one file, or an index and its shards.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._files import formats, shards

_USUAL_NAMES = ("model", "diffusion_pytorch_model")
_CONFIG_KEYS = {"model_type", "architectures", "_class_name"}  # which tell a model's config.json from any other
_WEIGHTLESS = re.compile("Tokenizer|Scheduler|Processor|FeatureExtractor|Guidance")  # classes in a pipeline


def find(folder: Path, variant: str | None) -> dict[str, Path]:
    """The files or indexes to read, each under what goes before its keys. Empty if the folder is not a model's."""
    if (folder / "refs/main").is_file() and (folder / "snapshots").is_dir():  # a repository in Hugging Face's cache
        folder = folder / "snapshots" / (folder / "refs/main").read_text(errors="replace").strip()
    if (folder / "model_index.json").exists():
        return _pipeline(folder, variant)
    if found := _checkpoint(folder, variant):
        return {"": found}
    if variant:
        raise _no_variant(variant)
    if _config(folder):
        raise _no_weights(folder)
    return {}


def _pipeline(folder: Path, variant: str | None) -> dict[str, Path]:
    """Each model is in a subfolder. As in diffusers, one that lacks the variant gives its plain weights."""
    found, has_variant = {}, False
    for component, entry in _json_object(folder / "model_index.json").items():
        match entry:
            case [str(), str() as kind, *_] if not _WEIGHTLESS.search(kind):
                shards.check_inside(component)
                subfolder = folder / component
                with attempt("load", str(subfolder)):
                    wanted = _checkpoint(subfolder, variant) if variant else None
                    if not (path := wanted or _checkpoint(subfolder, None)):
                        raise _no_weights(subfolder)
                found[f"{component}/"] = path
                has_variant |= bool(wanted)
    if not found:
        raise InvalidArgumentError("its model_index.json is damaged, or lists no models")
    if variant and not has_variant:
        raise _no_variant(variant)
    return found


def _checkpoint(folder: Path, variant: str | None) -> Path | None:
    config = _config(folder)
    if not variant and isinstance(explicit := config.get("transformers_weights"), str):
        shards.check_inside(explicit)
        return folder / explicit
    ending = f".{variant}" if variant else ""
    files_of: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and (name := _checkpoint_name(path)) and name.endswith(ending):
            files_of.setdefault(name, []).append(path)
    names = [
        usual
        for usual in (name + ending for name in _USUAL_NAMES)
        if usual in files_of and (config or all(f"{other}.".startswith(f"{usual}.") for other in files_of))
    ]
    names = names or [name for name, files in files_of.items() if any(map(formats.index_name, files))] or [*files_of]
    chosen = [_entry_point(files_of[name]) for name in names]
    if len(chosen) > 1:
        raise _ambiguous(*chosen[:2])
    return chosen[0] if chosen else None


def _checkpoint_name(path: Path) -> str | None:
    if formats.has_suffix(path, ".safetensors"):
        return shards.NUMBERING.sub("", path.stem)
    return formats.index_name(path)


def _entry_point(files: Sequence[Path]) -> Path:
    """Of the files that have one checkpoint's name, the one to read."""
    # diffusers once put the variant before ".index", and reads that spelling only if the present one is missing.
    index = min(filter(formats.index_name, files), key=lambda path: path.name.endswith(".index.json"), default=None)
    arrays = [path for path in files if not formats.index_name(path)]
    whole = next((path for path in arrays if not shards.NUMBERING.search(path.stem)), None)
    if index and whole:
        listed = shards.listed_in(index)
        if not any(path.exists() for path in listed):
            return whole  # transformers deletes old shards when it saves one file over them, but not their index
        if whole not in listed:
            raise _ambiguous(index, whole)  # either may be the stale one
    if found := index or whole:
        return found
    if len(arrays) == 1 and re.search("-0*1-of-0*1(?![0-9])", arrays[0].name):
        return arrays[0]
    # Some checkpoints count their shards from 0, so names alone cannot show that a set is complete.
    raise InvalidArgumentError(
        f"{quote(arrays[0].name)} is one shard of a checkpoint, and the index that lists them all is missing. "
        "Finish the download, or name the files to load just those"
    )


def _config(folder: Path) -> dict[str, Any]:
    config = _json_object(folder / "config.json")
    return config if config.keys() & _CONFIG_KEYS else {}


def _json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or is something else."""
    with suppress(ValueError, RecursionError):
        if path.is_file() and isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _no_weights(folder: Path) -> InvalidArgumentError:
    formats.refuse_pickles(sorted(folder.iterdir()))
    return InvalidArgumentError("it is a model's folder, but has no .safetensors file. Finish the download")


def _no_variant(variant: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"it has no .safetensors checkpoint of the variant {quote(variant)}")


def _ambiguous(one: Path, other: Path) -> InvalidArgumentError:
    return InvalidArgumentError(f"it has both {quote(one.name)} and {quote(other.name)}. Name one")
