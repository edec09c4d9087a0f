"""A tensor's record: all about it but its bytes, and where those are. Records stand in the data files' headers."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorhold._shared.dtypes import as_dtype, dtype_name
from tensorhold._shared.spec import Shape, Spec, make_spec
from tensorhold_server.memory import Buffer
from tensorhold_server.value import Attributes, Value

PARTS = ("data", "diff")
_PLAIN = Attributes()
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_dtype_name = lru_cache(maxsize=256)(dtype_name)


class Place(NamedTuple):
    file: str
    key: str


class Record(NamedTuple):
    spec: Spec
    device: str
    version: int
    live: bool
    metadata: Mapping[str, str]
    places: Sequence[Place]  # of its data, and of its diff if it has one

    def value(self, buffers: Sequence[Buffer]) -> Value:
        attributes = Attributes(self.metadata) if self.metadata else _PLAIN
        diff = buffers[1] if len(buffers) > 1 else None
        return Value(self.spec, buffers[0], diff, attributes, self.live, self.version)


def encode_record(name: str, value: Value, places: Sequence[Place]) -> str:
    """One member of a JSON object. Fields that are empty or false are left out."""
    spec = value.spec
    fields: dict[str, object] = {"dtype": _dtype_name(spec.dtype), "shape": spec.shape}
    if spec.layout:
        fields.update(layout=str(spec.layout), storage_shape=spec.storage_shape)
    fields.update(device=value.data.device.name, version=value.version)
    if value.live:
        fields["live"] = True
    if value.attributes.metadata:
        fields["metadata"] = dict(value.attributes.metadata)
    fields.update(zip(PARTS, places, strict=False))
    return f"{_encode(name)}:{_encode(fields)}"


def record_weight(name: str, value: Value) -> int:
    """About the bytes that it takes in a header."""
    metadata = sum(len(key) + len(text) + 10 for key, text in value.attributes.metadata.items())
    return 96 + len(name) + (64 + len(name)) * len(value.buffers) + metadata


def as_metadata(records: Iterable[str]) -> dict[str, str]:
    return {"tensors": "{" + ",".join(records) + "}"}


def decode_records(metadata: Mapping[str, str]) -> dict[str, Record]:
    return {name: _record(fields) for name, fields in json.loads(metadata["tensors"]).items()}


def _record(fields: dict[str, Any]) -> Record:
    spec = _spec(fields["dtype"], tuple(fields["shape"]), fields.get("layout"))
    places = [Place(*fields[part]) for part in PARTS if part in fields]
    live, metadata = fields.get("live", False), fields.get("metadata", {})
    return Record(spec, fields["device"], fields["version"], live, metadata, places)


@lru_cache(maxsize=4096)
def _spec(dtype: str, shape: Shape, layout: str | None) -> Spec:
    return make_spec(as_dtype(dtype), shape, layout)
