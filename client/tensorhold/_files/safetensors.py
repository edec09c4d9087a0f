"""A .safetensors file. Its library checks it, and the bytes then go straight between the file and the store."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.safetensors_format import METADATA_KEY, alignment, encode_header, read_header
from tensorhold._files.entries import Incoming, Outgoing, common, note, parse_json, parse_note
from tensorhold._files.sources import Stretch, open_input
from tensorhold._files.temporary import replacing

_NOTES = "tensorhold"  # the entry of the file's metadata that has each tensor's own
# Hugging Face's loaders refuse a file that has metadata, unless its "format" names the framework of its weights.
_FRAMEWORKS = ("pt", "mlx", "tf", "flax")
_FORMAT_ADDED = {"added": ["format"]}  # noted under METADATA_KEY, which is no tensor's name


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    file = open_input(path, stack)
    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise InvalidArgumentError(f"it is truncated, or not in the safetensors format: {error}") from None
    arrays, metadata, offset = read_header(file)
    if not isinstance(notes := parse_json(metadata.pop(_NOTES, "{}"), f"its {_NOTES!r} metadata"), dict):
        raise InvalidArgumentError(f"its {_NOTES!r} metadata is damaged")
    if notes.get(METADATA_KEY) == _FORMAT_ADDED:
        metadata.pop("format", None)
    tensors = []
    for key, spec in arrays.items():
        layout, own = parse_note(notes[key]) if key in notes else (None, {})
        tensors.append(Incoming(key, Stretch(path, spec, file, offset), layout, metadata | own if own else metadata))
        offset += spec.nbytes
    return tensors


def _file_metadata(tensors: Sequence[Outgoing]) -> dict[str, str]:
    metadata = common(tensor.metadata for tensor in tensors)
    metadata.pop(_NOTES, None)
    if metadata.get("format") not in _FRAMEWORKS:
        metadata.pop("format", None)  # it then goes in each tensor's note
    notes = {tensor.key: noted for tensor in tensors if (noted := note(tensor, metadata))}
    if (metadata or notes) and "format" not in metadata:
        metadata["format"], notes[METADATA_KEY] = "pt", _FORMAT_ADDED
    if notes:
        metadata[_NOTES] = json.dumps(notes, ensure_ascii=False)
    return dict(sorted(metadata.items()))


def write(path: Path, tensors: Sequence[Outgoing]) -> None:
    widest_first = sorted(tensors, key=lambda tensor: -alignment(tensor.spec.dtype))
    arrays = {tensor.key: tensor.spec for tensor in widest_first}
    header = encode_header(arrays, _file_metadata(tensors))
    ends = accumulate((spec.nbytes for spec in arrays.values()), initial=len(header))
    offsets = dict(zip(arrays, ends, strict=False))
    with replacing(path) as file:
        file.write(header)
        for tensor in tensors:
            file.seek(offsets[tensor.key])
            file.writelines(tensor.pieces)
