"""What calls return, besides tensors and arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tensorhold._common.protocol.messages import parse_listed_spec
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.spec import Shape
from tensorhold.v1 import store_pb2, tensor_pb2, tokens_pb2


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One version of one name. The fields up to `has_diff` are those of a `Tensor`."""

    name: str
    shape: Shape
    dtype: DType
    layout: str | None
    device: str
    version: int
    metadata: dict[str, str]
    storage_shape: Shape
    nbytes: int
    live: bool
    has_diff: bool
    written: float | None = None  # as time.time() gives it. None if version 0.1.0 saved it
    persist: bool = True
    ttl: float | None = field(default=None, compare=False)  # the seconds that were left
    owner: str | None = None  # the process that it ends with, such as "python train.py (pid 4242)"
    release: int | None = None  # that it came in, if it was followed

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return math.prod(self.shape)


def parse_info(message: tensor_pb2.TensorInfo) -> TensorInfo:
    spec = parse_listed_spec(message.spec)
    return TensorInfo(
        message.name,
        spec.shape,
        spec.dtype,
        message.spec.layout or None,
        message.device,
        message.version,
        dict(message.metadata),
        spec.storage_shape,
        spec.nbytes,
        message.live,
        message.has_diff,
        message.written_micros / 1e6 or None,
        not message.transient,
        message.ttl_seconds if message.transient and message.HasField("ttl_seconds") else None,
        message.owner or None,
        message.release or None,
    )


def group_version(tensors: Sequence[tensor_pb2.TensorInfo], stated: int) -> int:
    """The server states that of a prefix. That of a list of names is the highest of theirs."""
    return stated or max([tensor.version for tensor in tensors], default=0)


class Snapshot(dict[str, Any]):
    """Arrays as they all were at one moment, by their names without the prefix.

    `version` is the group's: that of the last commit to write, add or remove a member, or 0 if it has none.
    """

    def __init__(
        self, tensors: Sequence[tensor_pb2.TensorInfo], arrays: Iterable[Any], version: int, prefix: str
    ) -> None:
        self._keys = [tensor.name[len(prefix) :] for tensor in tensors]
        self._tensors, self.version = tensors, group_version(tensors, version)
        super().__init__(zip(self._keys, arrays, strict=True))

    @property
    def release(self) -> int | None:
        """The number of the release that the tensors all came in, on a server that follows them."""
        numbers = {tensor.release for tensor in self._tensors}
        return (numbers.pop() or None) if len(numbers) == 1 else None

    @cached_property
    def infos(self) -> Mapping[str, TensorInfo]:
        """What each tensor was, by the same keys."""
        return dict(zip(self._keys, map(parse_info, self._tensors), strict=True))


class Stats(NamedTuple):
    """`min`, `max`, `mean` and `std` of the finite values, and the counts of the others."""

    min: Any
    max: Any
    mean: Any
    std: Any
    nans: Any
    infs: Any


@dataclass(frozen=True, slots=True)
class Commit:
    """One commit's changes under a watched prefix, by full name.

    With `lost`, commits were missed: `changed` then has every existing name that was written since the last
    event, and what was deleted is unknown.
    """

    version: int
    changed: list[str]
    deleted: list[str]
    lost: bool = False


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device's memory, in bytes. `used` counts against `limit`, and is the sum of the next three."""

    name: str
    description: str
    limit: int
    used: int
    held: int  # by names
    mirrored: int  # by copies of other devices' tensors, made for views
    pinned: int  # by calls under way, and by old values that are still viewed or being saved
    reserved: int  # taken from the system


@dataclass(frozen=True, slots=True)
class TokenInfo:
    """A further token's limits. With no `prefixes`, it reaches every name."""

    name: str
    read_only: bool
    prefixes: tuple[str, ...]
    created_at: float  # as `time.time()` gives it


def parse_token_info(message: tokens_pb2.TokenInfo) -> TokenInfo:
    return TokenInfo(message.name, message.read_only, tuple(message.prefixes), message.created_at)


@dataclass(frozen=True, slots=True)
class ServerInfo:
    """A server's state and limits. The first of `devices` is the default for new tensors."""

    version: int
    tensors: int
    devices: dict[str, DeviceInfo]
    limits: dict[str, int]
    socket: str
    data_dir: str | None
    allow_kernels: bool
    data_port: int | None
    server_version: str  # its release of tensorhold
    token: TokenInfo | None  # the caller's, if it is a further one


def parse_server_info(message: store_pb2.InfoResponse) -> ServerInfo:
    devices = {
        device.name: DeviceInfo(*(getattr(device, each) for each in DeviceInfo.__match_args__))
        for device in message.devices
    }
    limits = dict(sorted(message.limits.items()))
    return ServerInfo(
        message.version,
        message.tensors,
        devices,
        limits,
        message.socket,
        message.data_dir or None,
        message.allow_kernels,
        message.data_port.port or None,
        message.server_version,
        parse_token_info(message.token) if message.HasField("token") else None,
    )
