from tensorhold.v1 import cluster_pb2 as _cluster_pb2
from tensorhold.v1 import kernel_pb2 as _kernel_pb2
from tensorhold.v1 import tensor_pb2 as _tensor_pb2
from tensorhold.v1 import tokens_pb2 as _tokens_pb2
from tensorhold.v1 import usage_pb2 as _usage_pb2
from tensorhold.v1 import verbatim_pb2 as _verbatim_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operator(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPERATOR_UNSPECIFIED: _ClassVar[Operator]
    OPERATOR_ADD: _ClassVar[Operator]
    OPERATOR_SUBTRACT: _ClassVar[Operator]
    OPERATOR_MULTIPLY: _ClassVar[Operator]
    OPERATOR_DIVIDE: _ClassVar[Operator]

class ReduceOp(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REDUCE_OP_UNSPECIFIED: _ClassVar[ReduceOp]
    REDUCE_OP_SUM: _ClassVar[ReduceOp]
    REDUCE_OP_PROD: _ClassVar[ReduceOp]
    REDUCE_OP_MEAN: _ClassVar[ReduceOp]
    REDUCE_OP_VAR: _ClassVar[ReduceOp]
    REDUCE_OP_STD: _ClassVar[ReduceOp]
    REDUCE_OP_MIN: _ClassVar[ReduceOp]
    REDUCE_OP_MAX: _ClassVar[ReduceOp]
    REDUCE_OP_ARGMIN: _ClassVar[ReduceOp]
    REDUCE_OP_ARGMAX: _ClassVar[ReduceOp]
    REDUCE_OP_ASUM: _ClassVar[ReduceOp]
    REDUCE_OP_SUMSQ: _ClassVar[ReduceOp]
    REDUCE_OP_STATS: _ClassVar[ReduceOp]
OPERATOR_UNSPECIFIED: Operator
OPERATOR_ADD: Operator
OPERATOR_SUBTRACT: Operator
OPERATOR_MULTIPLY: Operator
OPERATOR_DIVIDE: Operator
REDUCE_OP_UNSPECIFIED: ReduceOp
REDUCE_OP_SUM: ReduceOp
REDUCE_OP_PROD: ReduceOp
REDUCE_OP_MEAN: ReduceOp
REDUCE_OP_VAR: ReduceOp
REDUCE_OP_STD: ReduceOp
REDUCE_OP_MIN: ReduceOp
REDUCE_OP_MAX: ReduceOp
REDUCE_OP_ARGMIN: ReduceOp
REDUCE_OP_ARGMAX: ReduceOp
REDUCE_OP_ASUM: ReduceOp
REDUCE_OP_SUMSQ: ReduceOp
REDUCE_OP_STATS: ReduceOp

class CreateRequest(_message.Message):
    __slots__ = ("name", "spec", "device", "live", "attributes", "exist_ok")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: _tensor_pb2.TensorSpec
    device: str
    live: bool
    attributes: _tensor_pb2.Attributes
    exist_ok: bool
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., device: _Optional[str] = ..., live: bool = ..., attributes: _Optional[_Union[_tensor_pb2.Attributes, _Mapping]] = ..., exist_ok: bool = ...) -> None: ...

class CreateResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class CopyFromHostRequest(_message.Message):
    __slots__ = ("put", "assign", "edit", "merge", "verbatim", "arrays", "commit", "lend_on", "raw", "stripes", "data")
    class HostArray(_message.Message):
        __slots__ = ("name", "spec", "layout", "shape", "diff", "if_version", "same_as", "metadata", "source", "keep_dtype", "stored")
        class MetadataEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        NAME_FIELD_NUMBER: _ClassVar[int]
        SPEC_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        DIFF_FIELD_NUMBER: _ClassVar[int]
        IF_VERSION_FIELD_NUMBER: _ClassVar[int]
        SAME_AS_FIELD_NUMBER: _ClassVar[int]
        METADATA_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        KEEP_DTYPE_FIELD_NUMBER: _ClassVar[int]
        STORED_FIELD_NUMBER: _ClassVar[int]
        name: str
        spec: _tensor_pb2.TensorSpec
        layout: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        diff: bool
        if_version: int
        same_as: int
        metadata: _containers.ScalarMap[str, str]
        source: _tensor_pb2.TensorRef
        keep_dtype: bool
        stored: _verbatim_pb2.Stored
        def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., layout: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., diff: bool = ..., if_version: _Optional[int] = ..., same_as: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ..., source: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., keep_dtype: bool = ..., stored: _Optional[_Union[_verbatim_pb2.Stored, _Mapping]] = ...) -> None: ...
    class Put(_message.Message):
        __slots__ = ("device", "live", "attributes", "store_as", "dtype", "prefix", "replace", "if_version", "part", "deletes")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        LIVE_FIELD_NUMBER: _ClassVar[int]
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        STORE_AS_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        PREFIX_FIELD_NUMBER: _ClassVar[int]
        REPLACE_FIELD_NUMBER: _ClassVar[int]
        IF_VERSION_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        DELETES_FIELD_NUMBER: _ClassVar[int]
        device: str
        live: bool
        attributes: _tensor_pb2.Attributes
        store_as: str
        dtype: _tensor_pb2.DType
        prefix: str
        replace: bool
        if_version: int
        part: _cluster_pb2.Part
        deletes: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, device: _Optional[str] = ..., live: bool = ..., attributes: _Optional[_Union[_tensor_pb2.Attributes, _Mapping]] = ..., store_as: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., prefix: _Optional[str] = ..., replace: bool = ..., if_version: _Optional[int] = ..., part: _Optional[_Union[_cluster_pb2.Part, _Mapping]] = ..., deletes: _Optional[_Iterable[str]] = ...) -> None: ...
    class Assign(_message.Message):
        __slots__ = ("index", "add", "operator", "append")
        INDEX_FIELD_NUMBER: _ClassVar[int]
        ADD_FIELD_NUMBER: _ClassVar[int]
        OPERATOR_FIELD_NUMBER: _ClassVar[int]
        APPEND_FIELD_NUMBER: _ClassVar[int]
        index: _tensor_pb2.Index
        add: _tensor_pb2.Scalar
        operator: Operator
        append: bool
        def __init__(self, index: _Optional[_Union[_tensor_pb2.Index, _Mapping]] = ..., add: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., operator: _Optional[_Union[Operator, str]] = ..., append: bool = ...) -> None: ...
    class Edit(_message.Message):
        __slots__ = ("keep",)
        KEEP_FIELD_NUMBER: _ClassVar[int]
        keep: bool
        def __init__(self, keep: bool = ...) -> None: ...
    class Merge(_message.Message):
        __slots__ = ("since", "digest")
        SINCE_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        since: int
        digest: bytes
        def __init__(self, since: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...
    PUT_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    EDIT_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    VERBATIM_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    LEND_ON_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    put: CopyFromHostRequest.Put
    assign: CopyFromHostRequest.Assign
    edit: CopyFromHostRequest.Edit
    merge: CopyFromHostRequest.Merge
    verbatim: _verbatim_pb2.VerbatimUpload
    arrays: _containers.RepeatedCompositeFieldContainer[CopyFromHostRequest.HostArray]
    commit: bool
    lend_on: str
    raw: bool
    stripes: int
    data: bytes
    def __init__(self, put: _Optional[_Union[CopyFromHostRequest.Put, _Mapping]] = ..., assign: _Optional[_Union[CopyFromHostRequest.Assign, _Mapping]] = ..., edit: _Optional[_Union[CopyFromHostRequest.Edit, _Mapping]] = ..., merge: _Optional[_Union[CopyFromHostRequest.Merge, _Mapping]] = ..., verbatim: _Optional[_Union[_verbatim_pb2.VerbatimUpload, _Mapping]] = ..., arrays: _Optional[_Iterable[_Union[CopyFromHostRequest.HostArray, _Mapping]]] = ..., commit: bool = ..., lend_on: _Optional[str] = ..., raw: bool = ..., stripes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Stripes(_message.Message):
    __slots__ = ("transfer", "count", "index")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    transfer: bytes
    count: int
    index: int
    def __init__(self, transfer: _Optional[bytes] = ..., count: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class CopyFromHostResponse(_message.Message):
    __slots__ = ("version", "tensor", "loan", "receipt", "release", "stripes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    version: int
    tensor: _tensor_pb2.TensorInfo
    loan: _tensor_pb2.Loan
    receipt: bytes
    release: int
    stripes: Stripes
    def __init__(self, version: _Optional[int] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ..., loan: _Optional[_Union[_tensor_pb2.Loan, _Mapping]] = ..., receipt: _Optional[bytes] = ..., release: _Optional[int] = ..., stripes: _Optional[_Union[Stripes, _Mapping]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("newer_than", "timeout_seconds")
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    newer_than: int
    timeout_seconds: float
    def __init__(self, newer_than: _Optional[int] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class CopyToHostRequest(_message.Message):
    __slots__ = ("tensors", "prefix", "if_version", "wait", "index", "layout", "view", "dtype", "own_versions", "stripes")
    class View(_message.Message):
        __slots__ = ("device", "on_gpu", "copy")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        ON_GPU_FIELD_NUMBER: _ClassVar[int]
        COPY_FIELD_NUMBER: _ClassVar[int]
        device: str
        on_gpu: bool
        copy: bool
        def __init__(self, device: _Optional[str] = ..., on_gpu: bool = ..., copy: bool = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OWN_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorRef]
    prefix: str
    if_version: int
    wait: Wait
    index: _tensor_pb2.Index
    layout: str
    view: CopyToHostRequest.View
    dtype: _tensor_pb2.DType
    own_versions: bool
    stripes: int
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorRef, _Mapping]]] = ..., prefix: _Optional[str] = ..., if_version: _Optional[int] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., index: _Optional[_Union[_tensor_pb2.Index, _Mapping]] = ..., layout: _Optional[str] = ..., view: _Optional[_Union[CopyToHostRequest.View, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., own_versions: bool = ..., stripes: _Optional[int] = ...) -> None: ...

class CopyToHostResponse(_message.Message):
    __slots__ = ("tensors", "arrays", "loan", "version", "raw", "stripes", "data")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    STRIPES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    arrays: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorSpec]
    loan: _tensor_pb2.Loan
    version: int
    raw: bool
    stripes: Stripes
    data: bytes
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., arrays: _Optional[_Iterable[_Union[_tensor_pb2.TensorSpec, _Mapping]]] = ..., loan: _Optional[_Union[_tensor_pb2.Loan, _Mapping]] = ..., version: _Optional[int] = ..., raw: bool = ..., stripes: _Optional[_Union[Stripes, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ReshapeRequest(_message.Message):
    __slots__ = ("tensor", "shape", "layout", "resize", "into", "in_place")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorRef
    shape: _containers.RepeatedScalarFieldContainer[int]
    layout: str
    resize: bool
    into: _tensor_pb2.Target
    in_place: bool
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., layout: _Optional[str] = ..., resize: bool = ..., into: _Optional[_Union[_tensor_pb2.Target, _Mapping]] = ..., in_place: bool = ...) -> None: ...

class ReshapeResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class Axes(_message.Message):
    __slots__ = ("numbers", "letters")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    LETTERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    letters: str
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., letters: _Optional[str] = ...) -> None: ...

class ReorderRequest(_message.Message):
    __slots__ = ("tensor", "layout", "axes", "dtype", "scale", "bias", "mean", "std", "index", "device", "into", "in_place")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorRef
    layout: str
    axes: Axes
    dtype: _tensor_pb2.DType
    scale: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Scalar]
    bias: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Scalar]
    mean: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Scalar]
    std: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Scalar]
    index: _tensor_pb2.Index
    device: str
    into: _tensor_pb2.Target
    in_place: bool
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., layout: _Optional[str] = ..., axes: _Optional[_Union[Axes, _Mapping]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., scale: _Optional[_Iterable[_Union[_tensor_pb2.Scalar, _Mapping]]] = ..., bias: _Optional[_Iterable[_Union[_tensor_pb2.Scalar, _Mapping]]] = ..., mean: _Optional[_Iterable[_Union[_tensor_pb2.Scalar, _Mapping]]] = ..., std: _Optional[_Iterable[_Union[_tensor_pb2.Scalar, _Mapping]]] = ..., index: _Optional[_Union[_tensor_pb2.Index, _Mapping]] = ..., device: _Optional[str] = ..., into: _Optional[_Union[_tensor_pb2.Target, _Mapping]] = ..., in_place: bool = ...) -> None: ...

class ReorderResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class ReduceRequest(_message.Message):
    __slots__ = ("tensor", "op", "axes", "keepdims", "ddof", "into")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    KEEPDIMS_FIELD_NUMBER: _ClassVar[int]
    DDOF_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorRef
    op: ReduceOp
    axes: Axes
    keepdims: bool
    ddof: float
    into: _tensor_pb2.Target
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., op: _Optional[_Union[ReduceOp, str]] = ..., axes: _Optional[_Union[Axes, _Mapping]] = ..., keepdims: bool = ..., ddof: _Optional[float] = ..., into: _Optional[_Union[_tensor_pb2.Target, _Mapping]] = ...) -> None: ...

class ReduceResponse(_message.Message):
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

class UpdateRequest(_message.Message):
    __slots__ = ("tensor", "fill", "scale", "add", "step", "arithmetic")
    class Add(_message.Message):
        __slots__ = ("scalar", "tensor", "alpha", "index")
        SCALAR_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        ALPHA_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        scalar: _tensor_pb2.Scalar
        tensor: _tensor_pb2.TensorRef
        alpha: _tensor_pb2.Scalar
        index: _tensor_pb2.Index
        def __init__(self, scalar: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., alpha: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., index: _Optional[_Union[_tensor_pb2.Index, _Mapping]] = ...) -> None: ...
    class Step(_message.Message):
        __slots__ = ("rate", "zero_diff")
        RATE_FIELD_NUMBER: _ClassVar[int]
        ZERO_DIFF_FIELD_NUMBER: _ClassVar[int]
        rate: _tensor_pb2.Scalar
        zero_diff: bool
        def __init__(self, rate: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., zero_diff: bool = ...) -> None: ...
    class Arithmetic(_message.Message):
        __slots__ = ("operator", "scalar", "tensor")
        OPERATOR_FIELD_NUMBER: _ClassVar[int]
        SCALAR_FIELD_NUMBER: _ClassVar[int]
        TENSOR_FIELD_NUMBER: _ClassVar[int]
        operator: Operator
        scalar: _tensor_pb2.Scalar
        tensor: _tensor_pb2.TensorRef
        def __init__(self, operator: _Optional[_Union[Operator, str]] = ..., scalar: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ...) -> None: ...
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ADD_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorRef
    fill: _tensor_pb2.Scalar
    scale: _tensor_pb2.Scalar
    add: UpdateRequest.Add
    step: UpdateRequest.Step
    arithmetic: UpdateRequest.Arithmetic
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., fill: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., scale: _Optional[_Union[_tensor_pb2.Scalar, _Mapping]] = ..., add: _Optional[_Union[UpdateRequest.Add, _Mapping]] = ..., step: _Optional[_Union[UpdateRequest.Step, _Mapping]] = ..., arithmetic: _Optional[_Union[UpdateRequest.Arithmetic, _Mapping]] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorInfo
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ...) -> None: ...

class CommitRequest(_message.Message):
    __slots__ = ("copies", "deletes", "missing_ok", "delete_prefix", "if_version", "prefix_copy")
    class Copy(_message.Message):
        __slots__ = ("source", "into", "rename")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        INTO_FIELD_NUMBER: _ClassVar[int]
        RENAME_FIELD_NUMBER: _ClassVar[int]
        source: _tensor_pb2.TensorRef
        into: _tensor_pb2.Target
        rename: bool
        def __init__(self, source: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., into: _Optional[_Union[_tensor_pb2.Target, _Mapping]] = ..., rename: bool = ...) -> None: ...
    class PrefixCopy(_message.Message):
        __slots__ = ("source", "into", "rename", "replace", "if_version", "attributes")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        INTO_FIELD_NUMBER: _ClassVar[int]
        RENAME_FIELD_NUMBER: _ClassVar[int]
        REPLACE_FIELD_NUMBER: _ClassVar[int]
        IF_VERSION_FIELD_NUMBER: _ClassVar[int]
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        source: str
        into: str
        rename: bool
        replace: bool
        if_version: int
        attributes: _tensor_pb2.Attributes
        def __init__(self, source: _Optional[str] = ..., into: _Optional[str] = ..., rename: bool = ..., replace: bool = ..., if_version: _Optional[int] = ..., attributes: _Optional[_Union[_tensor_pb2.Attributes, _Mapping]] = ...) -> None: ...
    COPIES_FIELD_NUMBER: _ClassVar[int]
    DELETES_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    DELETE_PREFIX_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    PREFIX_COPY_FIELD_NUMBER: _ClassVar[int]
    copies: _containers.RepeatedCompositeFieldContainer[CommitRequest.Copy]
    deletes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorRef]
    missing_ok: bool
    delete_prefix: str
    if_version: int
    prefix_copy: CommitRequest.PrefixCopy
    def __init__(self, copies: _Optional[_Iterable[_Union[CommitRequest.Copy, _Mapping]]] = ..., deletes: _Optional[_Iterable[_Union[_tensor_pb2.TensorRef, _Mapping]]] = ..., missing_ok: bool = ..., delete_prefix: _Optional[str] = ..., if_version: _Optional[int] = ..., prefix_copy: _Optional[_Union[CommitRequest.PrefixCopy, _Mapping]] = ...) -> None: ...

class CommitResponse(_message.Message):
    __slots__ = ("version", "tensor", "deleted", "copied")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    COPIED_FIELD_NUMBER: _ClassVar[int]
    version: int
    tensor: _tensor_pb2.TensorInfo
    deleted: int
    copied: int
    def __init__(self, version: _Optional[int] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorInfo, _Mapping]] = ..., deleted: _Optional[int] = ..., copied: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ("prefix", "tensor", "wait", "page_token")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    tensor: _tensor_pb2.TensorRef
    wait: Wait
    page_token: str
    def __init__(self, prefix: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorRef, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("tensors", "next_page_token")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorInfo]
    next_page_token: str
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.TensorInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("prefix", "since")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    since: int
    def __init__(self, prefix: _Optional[str] = ..., since: _Optional[int] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("version", "changed", "deleted", "lost", "more")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    version: int
    changed: _containers.RepeatedScalarFieldContainer[str]
    deleted: _containers.RepeatedScalarFieldContainer[str]
    lost: bool
    more: bool
    def __init__(self, version: _Optional[int] = ..., changed: _Optional[_Iterable[str]] = ..., deleted: _Optional[_Iterable[str]] = ..., lost: bool = ..., more: bool = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("owner", "release")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    owner: str
    release: bool
    def __init__(self, owner: _Optional[str] = ..., release: bool = ...) -> None: ...

class RenewResponse(_message.Message):
    __slots__ = ("held", "lease_seconds")
    HELD_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    held: bool
    lease_seconds: float
    def __init__(self, held: bool = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: bool
    def __init__(self, ticket: bool = ...) -> None: ...

class DataPort(_message.Message):
    __slots__ = ("port", "ticket", "key", "certificate_sha256", "loopback", "only_loopback")
    PORT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_SHA256_FIELD_NUMBER: _ClassVar[int]
    LOOPBACK_FIELD_NUMBER: _ClassVar[int]
    ONLY_LOOPBACK_FIELD_NUMBER: _ClassVar[int]
    port: int
    ticket: bytes
    key: bytes
    certificate_sha256: bytes
    loopback: str
    only_loopback: bool
    def __init__(self, port: _Optional[int] = ..., ticket: _Optional[bytes] = ..., key: _Optional[bytes] = ..., certificate_sha256: _Optional[bytes] = ..., loopback: _Optional[str] = ..., only_loopback: bool = ...) -> None: ...

class DeviceInfo(_message.Message):
    __slots__ = ("name", "description", "limit", "used", "held", "mirrored", "pinned", "reserved", "gpu_uuid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    MIRRORED_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    limit: int
    used: int
    held: int
    mirrored: int
    pinned: int
    reserved: int
    gpu_uuid: bytes
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., limit: _Optional[int] = ..., used: _Optional[int] = ..., held: _Optional[int] = ..., mirrored: _Optional[int] = ..., pinned: _Optional[int] = ..., reserved: _Optional[int] = ..., gpu_uuid: _Optional[bytes] = ...) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("instance", "version", "tensors", "devices", "limits", "socket", "data_dir", "allow_kernels", "data_port", "server_version", "token")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    DATA_DIR_FIELD_NUMBER: _ClassVar[int]
    ALLOW_KERNELS_FIELD_NUMBER: _ClassVar[int]
    DATA_PORT_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    instance: str
    version: int
    tensors: int
    devices: _containers.RepeatedCompositeFieldContainer[DeviceInfo]
    limits: _containers.ScalarMap[str, int]
    socket: str
    data_dir: str
    allow_kernels: bool
    data_port: DataPort
    server_version: str
    token: _tokens_pb2.TokenInfo
    def __init__(self, instance: _Optional[str] = ..., version: _Optional[int] = ..., tensors: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[DeviceInfo, _Mapping]]] = ..., limits: _Optional[_Mapping[str, int]] = ..., socket: _Optional[str] = ..., data_dir: _Optional[str] = ..., allow_kernels: bool = ..., data_port: _Optional[_Union[DataPort, _Mapping]] = ..., server_version: _Optional[str] = ..., token: _Optional[_Union[_tokens_pb2.TokenInfo, _Mapping]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...
