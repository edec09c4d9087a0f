"""A .safetensors file. Its library checks it, and the bytes then go straight between the file and the store."""

import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import as_dtype, dtype_name, is_text
from tensorhold._common.tensor.safetensors_format import METADATA_KEY, alignment, encode_header, read_header
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold._files.entries import Incoming, Outgoing, common, note, parse_json, parse_note
from tensorhold._files.sources import Stretch, open_input
from tensorhold._files.temporary import replacing

_NOTES = "tensorhold"  # the entry of the file's metadata that has each tensor's own
_TEXT = "text"  # in a tensor's note: its dtype, if it is text. The format has no such type, and holds its bytes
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
        if key in notes and _TEXT in notes[key]:
            spec = _as_text(spec, notes[key][_TEXT])
        tensors.append(Incoming(key, Stretch(path, spec, file, offset), layout, metadata | own if own else metadata))
        offset += spec.nbytes
    return tensors


def _as_text(stored: Spec, name: object) -> Spec:
    if isinstance(name, str) and re.fullmatch(r"[US]\d{1,9}", name):
        spec = make_spec(as_dtype(f"<{name}"), stored.shape[:-1])
        if spec.as_bytes() == stored:
            return spec
    raise InvalidArgumentError("its note of a text tensor is damaged")


def _file_metadata(tensors: Sequence[Outgoing]) -> dict[str, str]:
    metadata = common(tensor.metadata for tensor in tensors)
    metadata.pop(_NOTES, None)
    if metadata.get("format") not in _FRAMEWORKS:
        metadata.pop("format", None)  # it then goes in each tensor's note
    notes = {tensor.key: noted for tensor in tensors if (noted := note(tensor, metadata))}
    for tensor in tensors:
        if is_text(tensor.spec.dtype):
            notes.setdefault(tensor.key, {})[_TEXT] = dtype_name(tensor.spec.dtype)
    if (metadata or notes) and "format" not in metadata:
        metadata["format"], notes[METADATA_KEY] = "pt", _FORMAT_ADDED
    if notes:
        metadata[_NOTES] = json.dumps(notes, ensure_ascii=False)
    return dict(sorted(metadata.items()))


def write(path: Path, tensors: Sequence[Outgoing]) -> None:
    stored = {each.key: each.spec.as_bytes() if is_text(each.spec.dtype) else each.spec for each in tensors}
    arrays = dict(sorted(stored.items(), key=lambda item: -alignment(item[1].dtype)))
    header = encode_header(arrays, _file_metadata(tensors))
    ends = accumulate((spec.nbytes for spec in arrays.values()), initial=len(header))
    offsets = dict(zip(arrays, ends, strict=False))
    with replacing(path) as file:
        file.write(header)
        for tensor in tensors:
            file.seek(offsets[tensor.key])
            file.writelines(tensor.pieces)
