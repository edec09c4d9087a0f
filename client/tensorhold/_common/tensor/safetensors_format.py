"""The header of a safetensors file, so that its arrays can stream to and from any memory.

A file is the header's length in 8 bytes, the header in JSON, and then the arrays' bytes with no gaps.
"""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.tensor.dtypes import DType, as_dtype, dtype_name
from tensorhold._common.tensor.spec import Shape, Spec, make_spec

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "F6_E2M3": "float6_e2m3fn_x4",
    "F6_E3M2": "float6_e3m2fn_x4",
    "C64": "complex64",
}
# A header's last axis counts single values, where one element of a packed dtype is this many.
_VALUES_IN_ELEMENT = {"F4": 2, "F6_E2M3": 4, "F6_E3M2": 4}
_CODES = {name: code for code, name in _NAMES.items()}

METADATA_KEY = "__metadata__"
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # the safetensors library refuses more


class Header(NamedTuple):
    arrays: dict[str, Spec]  # in the order of their bytes
    metadata: dict[str, str]
    nbytes: int  # where the first array starts


@lru_cache(maxsize=64)
def code_of(dtype: DType) -> str | None:
    """Text and complex128 have none."""
    return _CODES.get(dtype_name(dtype))


def alignment(dtype: DType) -> int:
    """Arrays in falling order of this are all aligned, with no gaps between them."""
    return dtype.itemsize & -dtype.itemsize


def encode_header(arrays: Mapping[str, Spec], metadata: Mapping[str, str], multiple: int = 8) -> bytes:
    """For arrays whose storage follows in this order, from a multiple of that many bytes."""
    fields: dict[str, object] = {METADATA_KEY: dict(metadata)} if metadata else {}
    end = 0
    for key, spec in arrays.items():
        if key == METADATA_KEY:
            raise InvalidArgumentError(f"safetensors reserves the name {METADATA_KEY!r}")
        if (code := code_of(spec.dtype)) is None:
            raise InvalidArgumentError(f"safetensors has no type for {quote(key)}, which is {spec}")
        start, end = end, end + spec.nbytes
        shape = spec.storage_shape
        if count := _VALUES_IN_ELEMENT.get(code):
            *outer, last = shape or (1,)
            shape = (*outer, last * count)
        fields[key] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % multiple)
    if len(text) > _MOST_HEADER_BYTES:
        raise InvalidArgumentError(f"the header would be over safetensors' limit of {_MOST_HEADER_BYTES} bytes")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_header(file: BinaryIO) -> Header:
    """Check the header against the file's size, and leave the file at its first array."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    start = _LENGTH_BYTES + length
    if length > _MOST_HEADER_BYTES or start > size:
        raise InvalidArgumentError("it is cut short or is no safetensors file: its header's length does not fit it")
    try:
        fields = json.loads(file.read(length))
        metadata = fields.pop(METADATA_KEY, None) or {}
        if not all(isinstance(text, str) for text in metadata.values()):
            raise TypeError("its metadata is not all text")
        arrays, end = _arrays(fields)
    except InvalidArgumentError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"its safetensors header is malformed: {quote(str(error))}") from None
    if start + end != size:
        raise InvalidArgumentError(f"it has {size} bytes, and its header describes {start + end}")
    return Header(arrays, metadata, start)


def _arrays(fields: dict[str, Any]) -> tuple[dict[str, Spec], int]:
    arrays, end = {}, 0
    for key, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
        if field["dtype"] not in _NAMES:
            raise InvalidArgumentError(f"{quote(key)} has the unsupported dtype {quote(str(field['dtype']))}")
        shape: Shape = tuple(field["shape"])
        if not all(type(extent) is int for extent in shape):
            raise TypeError(f"the shape of {key} is not all integers")
        if count := _VALUES_IN_ELEMENT.get(field["dtype"]):
            if not shape or shape[-1] % count:
                raise InvalidArgumentError(
                    f"{quote(key)} is {field['dtype']} of shape {shape}, whose rows do not fill whole bytes. "
                    f"Save it with a last axis that is a multiple of {count}"
                )
            shape = (*shape[:-1], shape[-1] // count)
        arrays[key] = spec = make_spec(as_dtype(_NAMES[field["dtype"]]), shape)
        if field["data_offsets"] != [end, end + spec.nbytes]:
            raise InvalidArgumentError(f"the bytes of {quote(key)} do not follow the last array's, or fit {spec}")
        end += spec.nbytes
    return arrays, end
