"""A tensor's record: all about it but its bytes, and where those are. Records stand in file headers and in the log."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorhold._common.tensor.dtypes import as_dtype, dtype_name
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold_server.memory import Buffer
from tensorhold_server.store.value import Attributes, Value

PARTS = ("data", "diff")
_PLAIN = Attributes()

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class ArrayPlace(NamedTuple):
    file: str
    key: str


class TensorRecord(NamedTuple):
    spec: Spec
    device: str
    version: int
    live: bool
    metadata: Mapping[str, str]
    places: Sequence[Any]  # of its data, and of its diff if it has one

    def value(self, buffers: Sequence[Buffer]) -> Value:
        attributes = Attributes(self.metadata) if self.metadata else _PLAIN
        diff = buffers[1] if len(buffers) > 1 else None
        return Value(self.spec, buffers[0], diff, attributes, self.live, self.version)


def record_fields(value: Value, places: Sequence[object]) -> dict[str, object]:
    """Those that are empty, false or not yet known are left out."""
    fields = {**_spec_fields(value.spec), "device": value.data.pool.device.name}
    if value.version:
        fields["version"] = value.version
    if value.live:
        fields["live"] = True
    if value.attributes.metadata:
        fields["metadata"] = dict(value.attributes.metadata)
    fields.update(zip(PARTS, places, strict=False))
    return fields


def parse_record(fields: dict[str, Any]) -> TensorRecord:
    spec = _spec(fields["dtype"], tuple(fields["shape"]), fields.get("layout"))
    places = [fields[part] for part in PARTS if part in fields]
    live, metadata = fields.get("live", False), fields.get("metadata", {})
    return TensorRecord(spec, fields["device"], fields.get("version", 0), live, metadata, places)


def record_weight(name: str, value: Value) -> int:
    """About the bytes that it takes in a header."""
    metadata = value.attributes.metadata
    text = sum(len(key) + len(text) + 10 for key, text in metadata.items()) if metadata else 0
    return 96 + len(name) + (64 + len(name)) * len(value.buffers) + text


def as_metadata(records: Iterable[tuple[str, Mapping[str, object]]]) -> dict[str, str]:
    return {"tensors": "{" + ",".join(f"{to_json(name)}:{to_json(fields)}" for name, fields in records) + "}"}


def decode_records(metadata: Mapping[str, str]) -> dict[str, TensorRecord]:
    records = {name: parse_record(fields) for name, fields in json.loads(metadata["tensors"]).items()}
    return {name: each._replace(places=[ArrayPlace(*place) for place in each.places]) for name, each in records.items()}


@lru_cache(maxsize=4096)
def _spec_fields(spec: Spec) -> Mapping[str, object]:
    fields: dict[str, object] = {"dtype": dtype_name(spec.dtype), "shape": spec.shape}
    if spec.layout:
        fields.update(layout=str(spec.layout), storage_shape=spec.storage_shape)
    return fields


@lru_cache(maxsize=4096)
def _spec(dtype: str, shape: Shape, layout: str | None) -> Spec:
    return make_spec(as_dtype(dtype), shape, layout)
