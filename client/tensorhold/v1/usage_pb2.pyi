from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UsageRequest(_message.Message):
    __slots__ = ("prefix", "depth")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    depth: int
    def __init__(self, prefix: _Optional[str] = ..., depth: _Optional[int] = ...) -> None: ...

class UsageEntry(_message.Message):
    __slots__ = ("kind", "name", "device", "tensors", "nbytes", "shared")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[UsageEntry.Kind]
        KIND_PREFIX: _ClassVar[UsageEntry.Kind]
        KIND_TENSOR: _ClassVar[UsageEntry.Kind]
        KIND_REST: _ClassVar[UsageEntry.Kind]
        KIND_NAMELESS: _ClassVar[UsageEntry.Kind]
        KIND_NAMES: _ClassVar[UsageEntry.Kind]
        KIND_MIRRORED: _ClassVar[UsageEntry.Kind]
        KIND_PINNED: _ClassVar[UsageEntry.Kind]
    KIND_UNSPECIFIED: UsageEntry.Kind
    KIND_PREFIX: UsageEntry.Kind
    KIND_TENSOR: UsageEntry.Kind
    KIND_REST: UsageEntry.Kind
    KIND_NAMELESS: UsageEntry.Kind
    KIND_NAMES: UsageEntry.Kind
    KIND_MIRRORED: UsageEntry.Kind
    KIND_PINNED: UsageEntry.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    kind: UsageEntry.Kind
    name: str
    device: str
    tensors: int
    nbytes: int
    shared: int
    def __init__(self, kind: _Optional[_Union[UsageEntry.Kind, str]] = ..., name: _Optional[str] = ..., device: _Optional[str] = ..., tensors: _Optional[int] = ..., nbytes: _Optional[int] = ..., shared: _Optional[int] = ...) -> None: ...

class UsageResponse(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[UsageEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[UsageEntry, _Mapping]]] = ...) -> None: ...

class HoldersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Holder(_message.Message):
    __slots__ = ("pid", "program", "reason", "name", "version", "device", "nbytes", "age_seconds", "shared", "tensors")
    PID_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    program: str
    reason: str
    name: str
    version: int
    device: str
    nbytes: int
    age_seconds: float
    shared: bool
    tensors: int
    def __init__(self, pid: _Optional[int] = ..., program: _Optional[str] = ..., reason: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., device: _Optional[str] = ..., nbytes: _Optional[int] = ..., age_seconds: _Optional[float] = ..., shared: bool = ..., tensors: _Optional[int] = ...) -> None: ...

class HoldersResponse(_message.Message):
    __slots__ = ("holders",)
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    def __init__(self, holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ...) -> None: ...
