"""Caffe's .binaryproto: one protobuf message, with an array and perhaps its diff."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.dtypes import FLOAT32, FLOAT64, dtype_name
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold._files.entries import Incoming, Outgoing
from tensorhold._files.sources import Decoded, open_input
from tensorhold._files.temporary import replacing

_LEGACY_AXES = ("num", "channels", "height", "width")
_FIELDS = {FLOAT32: ("data", "diff"), FLOAT64: ("double_data", "double_diff")}
_MESSAGE_BYTES = (1 << 31) - 1024  # protobuf's limit, less room for the shape


def _blob_class() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    packed: dict[str, Any] = {"label": field.LABEL_REPEATED, "options": descriptor_pb2.FieldOptions(packed=True)}
    file = descriptor_pb2.FileDescriptorProto(name="blob.proto", syntax="proto2")
    file.message_type.add(name="Shape").field.add(name="dim", number=1, type=field.TYPE_INT64, **packed)
    fields = file.message_type.add(name="Blob").field
    for number, name in enumerate(_LEGACY_AXES, 1):
        fields.add(name=name, number=number, type=field.TYPE_INT32, label=field.LABEL_OPTIONAL)
    fields.add(name="shape", number=7, type=field.TYPE_MESSAGE, type_name="Shape", label=field.LABEL_OPTIONAL)
    for dtype, first, kind in ((FLOAT32, 5, field.TYPE_FLOAT), (FLOAT64, 8, field.TYPE_DOUBLE)):
        for number, name in enumerate(_FIELDS[dtype], first):
            fields.add(name=name, number=number, type=kind, **packed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Blob"))


_Blob = _blob_class()


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    def source(values: Any, role: str) -> Decoded:
        if len(values) != spec.size:
            raise InvalidArgumentError(
                f"it is truncated, or not a Caffe blob: shape {spec.shape} needs {spec.size:,} values, "
                f"and its {role} has {len(values):,}"
            )
        return Decoded(path, spec, file, lambda: np.asarray(values, spec.dtype).reshape(spec.shape))

    file = open_input(path, stack)
    try:
        blob = _Blob.FromString(file.read())
    except DecodeError:
        raise InvalidArgumentError("it is truncated, or not a Caffe blob: protobuf cannot parse it") from None
    legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = tuple(getattr(blob, axis) for axis in _LEGACY_AXES) if legacy else tuple(blob.shape.dim)
    spec = make_spec(FLOAT64 if blob.double_data or blob.double_diff else FLOAT32, shape)
    data, diff = blob.double_data or blob.data, blob.double_diff or blob.diff
    layout = "NCHW" if len(shape) == 4 else None
    return [Incoming(None, source(data, "data"), layout, diff=source(diff, "diff") if diff else None)]


def layout_for(spec: Spec) -> str | None:
    """A blob has no field for a layout, and its readers take channels to come first."""
    letters = spec.layout.axes if spec.layout else ""
    return "".join(sorted(letters, key="NCDHW".index)) if "C" in letters and set(letters) <= set("NCDHW") else None


def write(path: Path, tensors: Sequence[Outgoing]) -> None:
    """Of a tensor, and then its diff if it has one."""
    key, spec = tensors[0].key, tensors[0].spec
    if spec.dtype not in _FIELDS:
        raise InvalidArgumentError(
            f"{quote(key)} is {dtype_name(spec.dtype)}, and a Caffe blob holds floats. Give dtype float32 or float64"
        )
    if (nbytes := spec.nbytes * len(tensors)) > _MESSAGE_BYTES:
        raise InvalidArgumentError(f"a Caffe blob holds under 2 GiB, and {quote(key)} needs {format_size(nbytes)}")
    blob = _Blob(shape={"dim": spec.shape})
    for name, tensor in zip(_FIELDS[spec.dtype], tensors, strict=False):
        values = np.frombuffer(b"".join(map(bytes, tensor.pieces)), spec.dtype)
        for start in range(0, spec.size, 1 << 16):  # as a list, an array takes eight times the room
            getattr(blob, name).extend(values[start : start + (1 << 16)].tolist())
    with replacing(path) as file:
        file.write(blob.SerializeToString())
