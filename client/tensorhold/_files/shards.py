"""A sharded checkpoint: .safetensors files, and an index that says which one holds each tensor."""

import json
import re
import secrets
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PureWindowsPath

from tensorhold._common.errors import InvalidArgumentError, TensorholdError, attempt, quote
from tensorhold._files import formats, safetensors
from tensorhold._files.entries import Incoming, Outgoing, all_text, parse_json
from tensorhold._files.sources import open_input
from tensorhold._files.temporary import replacing

# What a shard's name has beyond its checkpoint's. The random part comes from saving over an older set.
NUMBERING = re.compile("(-[0-9a-f]{8})?-[0-9]+-of-[0-9]+")


class MissingShardError(TensorholdError, FileNotFoundError):
    """An index lists a file that is not there."""


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    shard_of = _weight_map(path)
    shards, tensors = sorted(set(shard_of.values())), []
    formats.refuse_pickles(map(Path, shards))
    if absent := [shard for shard in shards if not (path.parent / shard).exists()]:
        raise MissingShardError(
            f"the folder lacks {len(absent)} of its {len(shards)} shards, such as {quote(absent[0])}. "
            "Finish the download"
        )
    for shard in shards:
        with attempt("load", str(path.parent / shard)):
            found = safetensors.read(path.parent / shard, stack)
        tensors += [tensor for tensor in found if shard_of.get(str(tensor.key), shard) == shard]
    if missing := sorted(shard_of.keys() - {tensor.key for tensor in tensors}):
        raise InvalidArgumentError(f"it puts {quote(missing[0])} in {quote(shard_of[missing[0]])}, which lacks it")
    return tensors


def _weight_map(path: Path) -> dict[str, str]:
    with ExitStack() as stack:
        index = parse_json(open_input(path, stack).read(), "the index")
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all_text(shard_of):
        raise InvalidArgumentError("it has no weight_map from tensors' names to files' names")
    for shard in set(shard_of.values()):
        check_inside(shard)
    return shard_of


def listed_in(index: Path) -> set[Path]:
    return {index.parent / shard for shard in _weight_map(index).values()}


def check_inside(name: str) -> None:
    """A checkpoint may name only what is in its own folder or below, and on any system, since checkpoints travel."""
    path = PureWindowsPath(name)
    if not path.name or path.anchor or ".." in path.parts or re.search("[\\\\\0\ud800-\udfff]", name):
        raise InvalidArgumentError(f"{quote(name)} is not a path inside the checkpoint's folder, on every system")


def write(path: Path, tensors: Sequence[Outgoing], shard_bytes: int = 5 << 30) -> None:
    """Writing the index is the commit: until then an older one, and all of its shards, stay as they were."""
    groups = _groups(tensors, shard_bytes)
    stem = formats.index_name(path) or ""
    shards = _shard_paths(path, stem, len(groups))
    if any(shard.exists() for shard in shards):
        shards = _shard_paths(path, f"{stem}-{secrets.token_hex(4)}", len(groups))
    check_inside(shards[0].name)  # or the index could not be read back
    index = {
        "metadata": {"total_size": sum(tensor.spec.nbytes for tensor in tensors)},
        "weight_map": {each.key: shard.name for shard, group in zip(shards, groups, strict=True) for each in group},
    }
    outdated = _own_shards(path, stem)
    try:
        with replacing(path) as file:
            for shard, group in zip(shards, groups, strict=True):
                safetensors.write(shard, group)
            file.write(json.dumps(index, indent=2).encode() + b"\n")
    finally:
        for shard in {*shards, *outdated} - _own_shards(path, stem):  # the old set, or after a failure the new
            shard.unlink(missing_ok=True)
    if (whole := path.with_name(f"{stem}.safetensors")).exists():
        warnings.warn(f"transformers will read {quote(str(whole))} instead of the new shards: delete it", stacklevel=2)


def _groups(tensors: Sequence[Outgoing], shard_bytes: int) -> list[list[Outgoing]]:
    groups: list[list[Outgoing]] = []
    room = 0
    for tensor in tensors:
        if not groups or tensor.spec.nbytes > room:
            groups.append([])
            room = shard_bytes
        groups[-1].append(tensor)
        room -= tensor.spec.nbytes
    return groups


def _shard_paths(index: Path, stem: str, count: int) -> list[Path]:
    return [index.with_name(f"{stem}-{number:05}-of-{count:05}.safetensors") for number in range(1, count + 1)]


def _own_shards(index: Path, stem: str) -> set[Path]:
    """Those that the index lists now, and that are named after it."""
    pattern = re.compile(rf"{re.escape(stem)}{NUMBERING.pattern}\.safetensors")
    with suppress(FileNotFoundError, NotADirectoryError, InvalidArgumentError):
        return {index.with_name(shard) for shard in _weight_map(index).values() if pattern.fullmatch(shard)}
    return set()
