"""A tensor's record: all about it but its bytes, and where those are. Records stand in file headers and in the log."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorhold._common.tensor.dtypes import as_dtype, dtype_name
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold_server.memory import Buffer
from tensorhold_server.store.value import Attributes, Value

PARTS = ("data", "diff")
_PLAIN = Attributes()

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
json_string: Callable[[str], str] = json.encoder.encode_basestring


class ArrayPlace(NamedTuple):
    file: str
    key: str

    def json_items(self) -> str:
        """As two items of a JSON array, without its brackets."""
        return f"{json_string(self.file)},{json_string(self.key)}"


class TensorRecord(NamedTuple):
    spec: Spec
    device: str
    version: int
    written: int
    live: bool
    metadata: Mapping[str, str]
    places: Sequence[Any]  # of its data, and of its diff if it has one

    def value(self, buffers: Sequence[Buffer]) -> Value:
        attributes = Attributes(self.metadata) if self.metadata else _PLAIN
        diff = buffers[1] if len(buffers) > 1 else None
        return Value(self.spec, buffers[0], diff, attributes, self.live, self.version, written=self.written)

    def json(self) -> str:
        """As JSON text. `places` must have the JSON for where each buffer lies.

        Fields that are empty, false or not yet known are left out. Every durable write makes a record, and joining
        cached text takes a fraction of the time that the `json` module does.
        """
        spec, device, version, written, live, metadata, places = self
        text = _common_members(spec, device)
        if version:
            text += f',"version":{version}'
        if written:
            text += f',"written":{written}'
        if live:
            text += ',"live":true'
        if metadata:
            text += f',"metadata":{to_json(dict(metadata))}'
        diff = f',"diff":{places[1]}' if len(places) > 1 else ""
        return f'{{{text},"data":{places[0]}{diff}}}'


def record_json(value: Value, places: Sequence[int | str]) -> str:
    device, metadata = value.data.pool.device.name, value.attributes.metadata
    return TensorRecord(value.spec, device, value.version, value.written, value.live, metadata, places).json()


def parse_record(fields: dict[str, Any]) -> TensorRecord:
    spec = _spec(fields["dtype"], tuple(fields["shape"]), fields.get("layout"))
    places = [fields[part] for part in PARTS if part in fields]
    live, metadata = fields.get("live", False), fields.get("metadata", {})
    version, written = fields.get("version", 0), fields.get("written", 0)
    return TensorRecord(spec, fields["device"], version, written, live, metadata, places)


def record_weight(name: str, value: Value) -> int:
    """About how many bytes of a file's header the value's record and its arrays' entries take."""
    metadata = value.attributes.metadata
    text = sum(len(key) + len(text) + 10 for key, text in metadata.items()) if metadata else 0
    return 64 + (64 + len(name)) * (3 if value.diff else 2) + text


def as_metadata(records: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The metadata of a data file that holds these records, each given as a name and its `record_json`."""
    return {"tensors": "{" + ",".join(f"{json_string(name)}:{record}" for name, record in records) + "}"}


def decode_records(metadata: Mapping[str, str]) -> dict[str, TensorRecord]:
    records = {name: parse_record(fields) for name, fields in json.loads(metadata["tensors"]).items()}
    return {name: each._replace(places=[ArrayPlace(*place) for place in each.places]) for name, each in records.items()}


@lru_cache(maxsize=4096)
def _common_members(spec: Spec, device: str) -> str:
    """The members of a record that many tensors have in common, without the object's braces."""
    fields: dict[str, object] = {"dtype": dtype_name(spec.dtype), "shape": spec.shape}
    if spec.layout:
        fields.update(layout=str(spec.layout), storage_shape=spec.storage_shape)
    return to_json({**fields, "device": device})[1:-1]


@lru_cache(maxsize=4096)
def _spec(dtype: str, shape: Shape, layout: str | None) -> Spec:
    return make_spec(as_dtype(dtype), shape, layout)
