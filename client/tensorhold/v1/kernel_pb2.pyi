from tensorhold.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kernel(_message.Message):
    __slots__ = ("source", "name", "parameters")
    class Parameter(_message.Message):
        __slots__ = ("kind", "dtype")
        class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            KIND_UNSPECIFIED: _ClassVar[Kernel.Parameter.Kind]
            KIND_IN: _ClassVar[Kernel.Parameter.Kind]
            KIND_OUT: _ClassVar[Kernel.Parameter.Kind]
            KIND_IN_OUT: _ClassVar[Kernel.Parameter.Kind]
            KIND_SCALAR: _ClassVar[Kernel.Parameter.Kind]
            KIND_LOCAL: _ClassVar[Kernel.Parameter.Kind]
        KIND_UNSPECIFIED: Kernel.Parameter.Kind
        KIND_IN: Kernel.Parameter.Kind
        KIND_OUT: Kernel.Parameter.Kind
        KIND_IN_OUT: Kernel.Parameter.Kind
        KIND_SCALAR: Kernel.Parameter.Kind
        KIND_LOCAL: Kernel.Parameter.Kind
        KIND_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        kind: Kernel.Parameter.Kind
        dtype: _tensor_pb2.DType
        def __init__(self, kind: _Optional[_Union[Kernel.Parameter.Kind, str]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ...) -> None: ...
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    source: str
    name: str
    parameters: _containers.RepeatedCompositeFieldContainer[Kernel.Parameter]
    def __init__(self, source: _Optional[str] = ..., name: _Optional[str] = ..., parameters: _Optional[_Iterable[_Union[Kernel.Parameter, _Mapping]]] = ...) -> None: ...

class LaunchRequest(_message.Message):
    __slots__ = ("kernel", "arguments", "global_size", "local_size", "offset")
    class Argument(_message.Message):
        __slots__ = ("tensor", "list", "scalar", "local_bytes")
        class Tensors(_message.Message):
            __slots__ = ("tensors",)
            TENSORS_FIELD_NUMBER: _ClassVar[int]
            tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorRef]
            def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorRef, _Mapping]]] = ...) -> None: ...
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        LIST_FIELD_NUMBER: _ClassVar[int]
        SCALAR_FIELD_NUMBER: _ClassVar[int]
        LOCAL_BYTES_FIELD_NUMBER: _ClassVar[int]
        tensor: _tensor_pb2.TensorRef
        list: LaunchRequest.Argument.Tensors
        scalar: bytes
        local_bytes: int
        def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., list: _Optional[_Union[LaunchRequest.Argument.Tensors, _Mapping]] = ..., scalar: _Optional[bytes] = ..., local_bytes: _Optional[int] = ...) -> None: ...
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    kernel: Kernel
    arguments: _containers.RepeatedCompositeFieldContainer[LaunchRequest.Argument]
    global_size: _containers.RepeatedScalarFieldContainer[int]
    local_size: _containers.RepeatedScalarFieldContainer[int]
    offset: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kernel: _Optional[_Union[Kernel, _Mapping]] = ..., arguments: _Optional[_Iterable[_Union[LaunchRequest.Argument, _Mapping]]] = ..., global_size: _Optional[_Iterable[int]] = ..., local_size: _Optional[_Iterable[int]] = ..., offset: _Optional[_Iterable[int]] = ...) -> None: ...

class LaunchResponse(_message.Message):
    __slots__ = ("tensors", "elapsed_seconds", "lists")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LISTS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    elapsed_seconds: float
    lists: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., elapsed_seconds: _Optional[float] = ..., lists: _Optional[_Iterable[int]] = ...) -> None: ...
