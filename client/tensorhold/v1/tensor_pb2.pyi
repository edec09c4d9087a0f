from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    D_TYPE_UNSPECIFIED: _ClassVar[DType]
    D_TYPE_BOOL: _ClassVar[DType]
    D_TYPE_INT8: _ClassVar[DType]
    D_TYPE_INT16: _ClassVar[DType]
    D_TYPE_INT32: _ClassVar[DType]
    D_TYPE_INT64: _ClassVar[DType]
    D_TYPE_UINT8: _ClassVar[DType]
    D_TYPE_UINT16: _ClassVar[DType]
    D_TYPE_UINT32: _ClassVar[DType]
    D_TYPE_UINT64: _ClassVar[DType]
    D_TYPE_FLOAT16: _ClassVar[DType]
    D_TYPE_FLOAT32: _ClassVar[DType]
    D_TYPE_FLOAT64: _ClassVar[DType]
    D_TYPE_BFLOAT16: _ClassVar[DType]
    D_TYPE_FLOAT8_E4M3FN: _ClassVar[DType]
    D_TYPE_FLOAT8_E5M2: _ClassVar[DType]
    D_TYPE_COMPLEX64: _ClassVar[DType]
    D_TYPE_COMPLEX128: _ClassVar[DType]
    D_TYPE_UNICODE: _ClassVar[DType]
    D_TYPE_BYTES: _ClassVar[DType]
    D_TYPE_FLOAT8_E4M3FNUZ: _ClassVar[DType]
    D_TYPE_FLOAT8_E5M2FNUZ: _ClassVar[DType]
    D_TYPE_FLOAT8_E8M0FNU: _ClassVar[DType]
    D_TYPE_FLOAT4_E2M1FN_X2: _ClassVar[DType]
    D_TYPE_FLOAT6_E2M3FN_X4: _ClassVar[DType]
    D_TYPE_FLOAT6_E3M2FN_X4: _ClassVar[DType]
D_TYPE_UNSPECIFIED: DType
D_TYPE_BOOL: DType
D_TYPE_INT8: DType
D_TYPE_INT16: DType
D_TYPE_INT32: DType
D_TYPE_INT64: DType
D_TYPE_UINT8: DType
D_TYPE_UINT16: DType
D_TYPE_UINT32: DType
D_TYPE_UINT64: DType
D_TYPE_FLOAT16: DType
D_TYPE_FLOAT32: DType
D_TYPE_FLOAT64: DType
D_TYPE_BFLOAT16: DType
D_TYPE_FLOAT8_E4M3FN: DType
D_TYPE_FLOAT8_E5M2: DType
D_TYPE_COMPLEX64: DType
D_TYPE_COMPLEX128: DType
D_TYPE_UNICODE: DType
D_TYPE_BYTES: DType
D_TYPE_FLOAT8_E4M3FNUZ: DType
D_TYPE_FLOAT8_E5M2FNUZ: DType
D_TYPE_FLOAT8_E8M0FNU: DType
D_TYPE_FLOAT4_E2M1FN_X2: DType
D_TYPE_FLOAT6_E2M3FN_X4: DType
D_TYPE_FLOAT6_E3M2FN_X4: DType

class TensorSpec(_message.Message):
    __slots__ = ("dtype", "shape", "layout", "text_length")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    layout: str
    text_length: int
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., layout: _Optional[str] = ..., text_length: _Optional[int] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("name", "spec", "device", "version", "metadata", "live", "has_diff", "written_micros", "transient", "ttl_seconds", "owner", "release", "arrays")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    HAS_DIFF_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_MICROS_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: TensorSpec
    device: str
    version: int
    metadata: _containers.ScalarMap[str, str]
    live: bool
    has_diff: bool
    written_micros: int
    transient: bool
    ttl_seconds: float
    owner: str
    release: int
    arrays: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[TensorSpec, _Mapping]] = ..., device: _Optional[str] = ..., version: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ..., live: bool = ..., has_diff: bool = ..., written_micros: _Optional[int] = ..., transient: bool = ..., ttl_seconds: _Optional[float] = ..., owner: _Optional[str] = ..., release: _Optional[int] = ..., arrays: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorRef(_message.Message):
    __slots__ = ("name", "diff", "if_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIFF_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    diff: bool
    if_version: int
    def __init__(self, name: _Optional[str] = ..., diff: bool = ..., if_version: _Optional[int] = ...) -> None: ...

class Attributes(_message.Message):
    __slots__ = ("metadata", "ttl_seconds", "owner", "transient")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    metadata: _containers.ScalarMap[str, str]
    ttl_seconds: float
    owner: str
    transient: bool
    def __init__(self, metadata: _Optional[_Mapping[str, str]] = ..., ttl_seconds: _Optional[float] = ..., owner: _Optional[str] = ..., transient: bool = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("name", "if_version", "attributes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    if_version: int
    attributes: Attributes
    def __init__(self, name: _Optional[str] = ..., if_version: _Optional[int] = ..., attributes: _Optional[_Union[Attributes, _Mapping]] = ...) -> None: ...

class Scalar(_message.Message):
    __slots__ = ("integer", "unsigned", "real")
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    integer: int
    unsigned: int
    real: float
    def __init__(self, integer: _Optional[int] = ..., unsigned: _Optional[int] = ..., real: _Optional[float] = ...) -> None: ...

class Index(_message.Message):
    __slots__ = ("terms", "nchw")
    class Slice(_message.Message):
        __slots__ = ("start", "stop", "step")
        START_FIELD_NUMBER: _ClassVar[int]
        STOP_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        start: int
        stop: int
        step: int
        def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ("positions", "shape")
        POSITIONS_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        positions: _containers.RepeatedScalarFieldContainer[int]
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, positions: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class Term(_message.Message):
        __slots__ = ("position", "slice", "rows", "ellipsis", "new_axis")
        POSITION_FIELD_NUMBER: _ClassVar[int]
        SLICE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        ELLIPSIS_FIELD_NUMBER: _ClassVar[int]
        NEW_AXIS_FIELD_NUMBER: _ClassVar[int]
        position: int
        slice: Index.Slice
        rows: Index.Rows
        ellipsis: bool
        new_axis: bool
        def __init__(self, position: _Optional[int] = ..., slice: _Optional[_Union[Index.Slice, _Mapping]] = ..., rows: _Optional[_Union[Index.Rows, _Mapping]] = ..., ellipsis: bool = ..., new_axis: bool = ...) -> None: ...
    TERMS_FIELD_NUMBER: _ClassVar[int]
    NCHW_FIELD_NUMBER: _ClassVar[int]
    terms: _containers.RepeatedCompositeFieldContainer[Index.Term]
    nchw: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, terms: _Optional[_Iterable[_Union[Index.Term, _Mapping]]] = ..., nchw: _Optional[_Iterable[int]] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("mappings", "mapping_indices", "offsets", "window")
    class Mapping(_message.Message):
        __slots__ = ("offset", "nbytes", "gpu_uuid", "shared", "allocation_id")
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        GPU_UUID_FIELD_NUMBER: _ClassVar[int]
        SHARED_FIELD_NUMBER: _ClassVar[int]
        ALLOCATION_ID_FIELD_NUMBER: _ClassVar[int]
        offset: int
        nbytes: int
        gpu_uuid: bytes
        shared: bool
        allocation_id: bytes
        def __init__(self, offset: _Optional[int] = ..., nbytes: _Optional[int] = ..., gpu_uuid: _Optional[bytes] = ..., shared: bool = ..., allocation_id: _Optional[bytes] = ...) -> None: ...
    class Window(_message.Message):
        __slots__ = ("nbytes", "slot_bytes")
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
        nbytes: int
        slot_bytes: int
        def __init__(self, nbytes: _Optional[int] = ..., slot_bytes: _Optional[int] = ...) -> None: ...
    MAPPINGS_FIELD_NUMBER: _ClassVar[int]
    MAPPING_INDICES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    mappings: _containers.RepeatedCompositeFieldContainer[Loan.Mapping]
    mapping_indices: _containers.RepeatedScalarFieldContainer[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    window: Loan.Window
    def __init__(self, mappings: _Optional[_Iterable[_Union[Loan.Mapping, _Mapping]]] = ..., mapping_indices: _Optional[_Iterable[int]] = ..., offsets: _Optional[_Iterable[int]] = ..., window: _Optional[_Union[Loan.Window, _Mapping]] = ...) -> None: ...
