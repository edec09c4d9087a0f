"""Reading and writing the fields that several RPCs share."""

import math
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import NAMELESS, check_name, if_version, spec_message
from tensorhold._common.tensor.spec import Shape, Spec
from tensorhold.v1 import store_pb2
from tensorhold.v1 import tensor_pb2 as pb
from tensorhold_server.process.peers import Peer
from tensorhold_server.service.call import Call
from tensorhold_server.store.value import Attributes, Value

_OWNER_BYTES = 64
_NAME = pb.TensorInfo.NAME_FIELD_NUMBER
_PLAIN = Attributes()


class Ref(NamedTuple):
    name: str
    diff: bool = False
    if_version: int | None = None


def parse_ref(message: Any) -> Ref:
    return Ref(message.name, message.diff, if_version(message))


def parse_metadata(message: Any) -> Mapping[str, str]:
    metadata = dict(message.metadata)
    if (size := sum(len(f"{key}{text}".encode()) for key, text in metadata.items())) > limits.METADATA_BYTES:
        raise InvalidArgumentError(f"the metadata has {size} bytes, and {limits.METADATA_BYTES} is the most")
    return metadata or _PLAIN.metadata


def parse_expiry(message: Any) -> float | None:
    if not message.HasField("ttl_seconds"):
        return None
    if not 0 < message.ttl_seconds < math.inf:
        raise InvalidArgumentError(f"ttl must be a positive number of seconds, not {message.ttl_seconds}")
    return time.monotonic() + float(message.ttl_seconds)


def parse_attributes(call: Call, parent: Any) -> Attributes:
    """Read the `attributes` field of `parent`. Call it just before the commit, since the ttl starts now."""
    if parent is None or not parent.HasField("attributes"):
        return _PLAIN
    message: pb.Attributes = parent.attributes
    metadata, expires = parse_metadata(message), parse_expiry(message)
    if len(message.owner.encode()) > _OWNER_BYTES:
        raise InvalidArgumentError(f"an owner has at most {_OWNER_BYTES} bytes")
    call.owner = message.owner or call.owner
    if message.owner or expires:
        return Attributes(metadata, expires, message.owner, False, call.identity())
    return Attributes(metadata, persists=not message.transient)


def result_name(target: pb.Target) -> str:
    """The target's name. It may be a nameless result's only if an owner or a ttl will delete it."""
    if target.attributes.owner or target.attributes.HasField("ttl_seconds"):
        check_name(target.name.removeprefix(NAMELESS))
        return target.name
    return check_name(target.name)


def parse_axes(spec: Spec, message: store_pb2.Axes) -> Shape:
    if len(message.numbers) + len(message.letters) > limits.RANK:
        raise InvalidArgumentError(f"more axes are named than any tensor has ({limits.RANK})")
    return (*map(spec.axis, message.numbers), *map(spec.axis, message.letters))


def check_deleting_prefix(prefix: str) -> None:
    if not prefix.endswith("/"):
        raise InvalidArgumentError(
            f"a prefix that deletes must end in '/', and {quote(prefix)} does not: it could match more than you mean"
        )


def check_batch(count: int) -> None:
    if count > limits.BATCH_TENSORS:
        raise InvalidArgumentError(f"a batch has at most {limits.BATCH_TENSORS} tensors")


def describe(field_number: int, name: str, value: Value, more: bytes = b"") -> bytes:
    """A tensor's TensorInfo, serialized as that field of a response. `more` is further fields of it.

    Handlers build responses by joining serialized fields, which protobuf reads as one message. So the parts of a
    description that many tensors share are serialized only once.
    """
    if value.attributes.metadata or not value.attributes.persists:
        more += _described_attributes(value)
    text = name.encode()
    common = _common_info(value.spec, value.data.pool.device.name, value.live, value.diff is not None)
    info = wire.field_header(_NAME, len(text)) + text + _commit_info(value.version, value.written) + common + more
    return wire.field_header(field_number, len(info)) + info


def _described_attributes(value: Value) -> bytes:
    metadata, expires, owner, persists, writer = value.attributes
    info = pb.TensorInfo(metadata=metadata or None)
    if not persists:
        info.transient = True
        if value.release:
            info.release = value.release
        if expires is not None:
            info.ttl_seconds = max(expires - time.monotonic(), 0)
        if owner:
            info.owner = _owner_in_words(owner, writer)
    return info.SerializeToString()


@lru_cache(maxsize=256)
def _commit_info(version: int, written: int) -> bytes:
    return pb.TensorInfo(version=version, written_micros=written).SerializeToString()


@lru_cache(maxsize=4096)
def _common_info(spec: Spec, device: str, live: bool, has_diff: bool) -> bytes:
    return pb.TensorInfo(spec=spec_message(spec), device=device, live=live, has_diff=has_diff).SerializeToString()


@lru_cache(maxsize=4096)
def _owner_in_words(owner: str, writer: Peer) -> str:
    """The owner is part of the key, since a later process may get the same pid."""
    return str(writer)


def describe_upload(name: str, value: Value) -> bytes:
    return describe(store_pb2.CopyFromHostResponse.TENSOR_FIELD_NUMBER, name, value)


def first_page(field_number: int, values: Mapping[str, Value]) -> list[bytes]:
    """As many of the values' descriptions as one response holds."""
    return next(wire.pages((describe(field_number, name, value) for name, value in values.items()), len))
