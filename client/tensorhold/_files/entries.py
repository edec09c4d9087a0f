"""What the formats share: a tensor in a file, and what is noted beside it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.spec import Spec
from tensorhold._files.sources import FileSource


class Incoming(NamedTuple):
    key: str | None  # None where the format has no names
    source: FileSource
    layout: str | None = None
    metadata: Mapping[str, str] = MappingProxyType({})
    diff: FileSource | None = None
    files: Sequence[str] = ()  # for a folder of images, the name of each


class Outgoing(NamedTuple):
    key: str
    spec: Spec  # logical: its layout has no blocks
    metadata: Mapping[str, str]
    pieces: Iterator[memoryview]  # each lasts until the next; read them all before the next tensor's


class Transfer(NamedTuple):
    """A finished load or save."""

    names: list[str]
    nbytes: int
    version: int


def note(tensor: Outgoing, known: Iterable[str] = ()) -> dict[str, Any]:
    """What a format has no field for: the layout, and the metadata apart from the `known` keys."""
    metadata = {key: tensor.metadata[key] for key in sorted(tensor.metadata.keys() - known)}
    fields = {"layout": str(tensor.spec.layout or ""), "metadata": metadata}
    return {name: value for name, value in fields.items() if value}


def parse_note(note: Any) -> tuple[str | None, dict[str, str]]:
    match {"layout": None, "metadata": {}, **note} if isinstance(note, dict) else None:
        case {"layout": str() | None as layout, "metadata": dict() as metadata} if all_text(metadata):
            return layout, metadata
    raise InvalidArgumentError("its note of a layout and metadata is damaged")


def parse_json(text: str | bytes, role: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{role} is not valid JSON: {error}") from None


def all_text(mapping: Mapping[str, Any]) -> bool:
    return all(isinstance(value, str) for value in mapping.values())


def common(metadata: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The entries that all of them have."""
    shared: dict[str, str] | None = None
    for own in metadata:
        shared = dict(own) if shared is None else {key: text for key, text in shared.items() if own.get(key) == text}
    return shared or {}
