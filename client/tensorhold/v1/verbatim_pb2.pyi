from tensorhold.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpenSnapshotRequest(_message.Message):
    __slots__ = ("prefix", "transient")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    transient: bool
    def __init__(self, prefix: _Optional[str] = ..., transient: bool = ...) -> None: ...

class OpenSnapshotResponse(_message.Message):
    __slots__ = ("tensors", "snapshot", "version")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    snapshot: bytes
    version: int
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., snapshot: _Optional[bytes] = ..., version: _Optional[int] = ...) -> None: ...

class ReadSnapshotRequest(_message.Message):
    __slots__ = ("snapshot", "offset", "nbytes")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    snapshot: bytes
    offset: int
    nbytes: int
    def __init__(self, snapshot: _Optional[bytes] = ..., offset: _Optional[int] = ..., nbytes: _Optional[int] = ...) -> None: ...

class ReadSnapshotResponse(_message.Message):
    __slots__ = ("tensors", "arrays", "loan", "raw", "data")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    arrays: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorSpec]
    loan: _tensor_pb2.Loan
    raw: bool
    data: bytes
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., arrays: _Optional[_Iterable[_Union[_tensor_pb2.TensorSpec, _Mapping]]] = ..., loan: _Optional[_Union[_tensor_pb2.Loan, _Mapping]] = ..., raw: bool = ..., data: _Optional[bytes] = ...) -> None: ...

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
