from tensorhold.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class VerbatimDownload(_message.Message):
    __slots__ = ("transient",)
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    transient: bool
    def __init__(self, transient: bool = ...) -> None: ...

class VerbatimUpload(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stored(_message.Message):
    __slots__ = ("spec", "device", "live", "transient", "ttl_seconds", "written_micros")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_MICROS_FIELD_NUMBER: _ClassVar[int]
    spec: _tensor_pb2.TensorSpec
    device: str
    live: bool
    transient: bool
    ttl_seconds: float
    written_micros: int
    def __init__(self, spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., device: _Optional[str] = ..., live: bool = ..., transient: bool = ..., ttl_seconds: _Optional[float] = ..., written_micros: _Optional[int] = ...) -> None: ...
