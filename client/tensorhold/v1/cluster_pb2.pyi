from tensorhold.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PublishRequest(_message.Message):
    __slots__ = ("prefix", "replicas", "if_release")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    IF_RELEASE_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    replicas: int
    if_release: int
    def __init__(self, prefix: _Optional[str] = ..., replicas: _Optional[int] = ..., if_release: _Optional[int] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("tag", "index", "count", "replicas", "ttl_seconds", "placements")
    class Placement(_message.Message):
        __slots__ = ("array", "offset", "shape")
        ARRAY_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        array: int
        offset: _containers.RepeatedScalarFieldContainer[int]
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, array: _Optional[int] = ..., offset: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    TAG_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    tag: str
    index: int
    count: int
    replicas: int
    ttl_seconds: float
    placements: _containers.RepeatedCompositeFieldContainer[Part.Placement]
    def __init__(self, tag: _Optional[str] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., replicas: _Optional[int] = ..., ttl_seconds: _Optional[float] = ..., placements: _Optional[_Iterable[_Union[Part.Placement, _Mapping]]] = ...) -> None: ...

class AwaitReleaseRequest(_message.Message):
    __slots__ = ("prefix", "number", "receipt", "timeout_seconds")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    number: int
    receipt: bytes
    timeout_seconds: float
    def __init__(self, prefix: _Optional[str] = ..., number: _Optional[int] = ..., receipt: _Optional[bytes] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class AwaitReleaseResponse(_message.Message):
    __slots__ = ("number",)
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    number: int
    def __init__(self, number: _Optional[int] = ...) -> None: ...

class UnpublishRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class UnpublishResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Cut(_message.Message):
    __slots__ = ("rules", "rank", "ranks")
    class Rule(_message.Message):
        __slots__ = ("pattern", "axis")
        PATTERN_FIELD_NUMBER: _ClassVar[int]
        AXIS_FIELD_NUMBER: _ClassVar[int]
        pattern: str
        axis: int
        def __init__(self, pattern: _Optional[str] = ..., axis: _Optional[int] = ...) -> None: ...
    RULES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    rules: _containers.RepeatedCompositeFieldContainer[Cut.Rule]
    rank: int
    ranks: int
    def __init__(self, rules: _Optional[_Iterable[_Union[Cut.Rule, _Mapping]]] = ..., rank: _Optional[int] = ..., ranks: _Optional[int] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("prefix", "into", "device", "cut")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    into: str
    device: str
    cut: Cut
    def __init__(self, prefix: _Optional[str] = ..., into: _Optional[str] = ..., device: _Optional[str] = ..., cut: _Optional[_Union[Cut, _Mapping]] = ...) -> None: ...

class FollowResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UnfollowRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class UnfollowResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FollowInfo(_message.Message):
    __slots__ = ("prefix", "into", "release", "lag", "error", "stamp", "incoming_stamp")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    INTO_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    INCOMING_STAMP_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    into: str
    release: int
    lag: int
    error: str
    stamp: int
    incoming_stamp: int
    def __init__(self, prefix: _Optional[str] = ..., into: _Optional[str] = ..., release: _Optional[int] = ..., lag: _Optional[int] = ..., error: _Optional[str] = ..., stamp: _Optional[int] = ..., incoming_stamp: _Optional[int] = ...) -> None: ...

class HostInfo(_message.Message):
    __slots__ = ("address", "follows", "name")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    address: str
    follows: _containers.RepeatedCompositeFieldContainer[FollowInfo]
    name: str
    def __init__(self, address: _Optional[str] = ..., follows: _Optional[_Iterable[_Union[FollowInfo, _Mapping]]] = ..., name: _Optional[str] = ...) -> None: ...

class PartInfo(_message.Message):
    __slots__ = ("id", "nbytes", "hosts")
    ID_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    nbytes: int
    hosts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[bytes] = ..., nbytes: _Optional[int] = ..., hosts: _Optional[_Iterable[str]] = ...) -> None: ...

class ReleaseInfo(_message.Message):
    __slots__ = ("prefix", "number", "tag", "replicas", "parts")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    number: int
    tag: str
    replicas: int
    parts: _containers.RepeatedCompositeFieldContainer[PartInfo]
    def __init__(self, prefix: _Optional[str] = ..., number: _Optional[int] = ..., tag: _Optional[str] = ..., replicas: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[PartInfo, _Mapping]]] = ...) -> None: ...

class UnfinishedTag(_message.Message):
    __slots__ = ("prefix", "tag", "count", "missing")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    tag: str
    count: int
    missing: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prefix: _Optional[str] = ..., tag: _Optional[str] = ..., count: _Optional[int] = ..., missing: _Optional[_Iterable[int]] = ...) -> None: ...

class DescribeClusterRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeClusterResponse(_message.Message):
    __slots__ = ("name", "address", "connected", "hosts", "releases", "unfinished")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    connected: bool
    hosts: _containers.RepeatedCompositeFieldContainer[HostInfo]
    releases: _containers.RepeatedCompositeFieldContainer[ReleaseInfo]
    unfinished: _containers.RepeatedCompositeFieldContainer[UnfinishedTag]
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., connected: bool = ..., hosts: _Optional[_Iterable[_Union[HostInfo, _Mapping]]] = ..., releases: _Optional[_Iterable[_Union[ReleaseInfo, _Mapping]]] = ..., unfinished: _Optional[_Iterable[_Union[UnfinishedTag, _Mapping]]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("offset", "shape")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    offset: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, offset: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("name", "spec", "region", "digest", "metadata", "first")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    name: str
    spec: _tensor_pb2.TensorSpec
    region: Region
    digest: bytes
    metadata: _containers.ScalarMap[str, str]
    first: int
    def __init__(self, name: _Optional[str] = ..., spec: _Optional[_Union[_tensor_pb2.TensorSpec, _Mapping]] = ..., region: _Optional[_Union[Region, _Mapping]] = ..., digest: _Optional[bytes] = ..., metadata: _Optional[_Mapping[str, str]] = ..., first: _Optional[int] = ...) -> None: ...

class PartManifest(_message.Message):
    __slots__ = ("prefix", "shards")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    shards: _containers.RepeatedCompositeFieldContainer[ShardInfo]
    def __init__(self, prefix: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[ShardInfo, _Mapping]]] = ...) -> None: ...

class OpenReleaseRequest(_message.Message):
    __slots__ = ("prefix",)
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    def __init__(self, prefix: _Optional[str] = ...) -> None: ...

class OpenReleaseResponse(_message.Message):
    __slots__ = ("release", "address", "tls", "lease_seconds", "part", "shards", "complete")
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    release: ReleaseInfo
    address: str
    tls: bool
    lease_seconds: float
    part: int
    shards: _containers.RepeatedCompositeFieldContainer[ShardInfo]
    complete: bool
    def __init__(self, release: _Optional[_Union[ReleaseInfo, _Mapping]] = ..., address: _Optional[str] = ..., tls: bool = ..., lease_seconds: _Optional[float] = ..., part: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[ShardInfo, _Mapping]]] = ..., complete: bool = ...) -> None: ...

class ReadShardRequest(_message.Message):
    __slots__ = ("prefix", "part", "shard", "index", "relay")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    part: bytes
    shard: int
    index: _tensor_pb2.Index
    relay: bool
    def __init__(self, prefix: _Optional[str] = ..., part: _Optional[bytes] = ..., shard: _Optional[int] = ..., index: _Optional[_Union[_tensor_pb2.Index, _Mapping]] = ..., relay: bool = ...) -> None: ...

class ReadShardResponse(_message.Message):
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

class FetchManifestRequest(_message.Message):
    __slots__ = ("replica", "part")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    replica: bytes
    part: bytes
    def __init__(self, replica: _Optional[bytes] = ..., part: _Optional[bytes] = ...) -> None: ...

class FetchManifestResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class FetchShardsRequest(_message.Message):
    __slots__ = ("replica", "part", "shards", "first_chunk")
    class Wanted(_message.Message):
        __slots__ = ("shard", "region", "base")
        SHARD_FIELD_NUMBER: _ClassVar[int]
        REGION_FIELD_NUMBER: _ClassVar[int]
        BASE_FIELD_NUMBER: _ClassVar[int]
        shard: int
        region: Region
        base: bytes
        def __init__(self, shard: _Optional[int] = ..., region: _Optional[_Union[Region, _Mapping]] = ..., base: _Optional[bytes] = ...) -> None: ...
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    replica: bytes
    part: bytes
    shards: _containers.RepeatedCompositeFieldContainer[FetchShardsRequest.Wanted]
    first_chunk: int
    def __init__(self, replica: _Optional[bytes] = ..., part: _Optional[bytes] = ..., shards: _Optional[_Iterable[_Union[FetchShardsRequest.Wanted, _Mapping]]] = ..., first_chunk: _Optional[int] = ...) -> None: ...

class FetchShardsResponse(_message.Message):
    __slots__ = ("data", "raw", "delta", "digest", "waiting")
    DATA_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    raw: bool
    delta: bytes
    digest: bytes
    waiting: int
    def __init__(self, data: _Optional[bytes] = ..., raw: bool = ..., delta: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., waiting: _Optional[int] = ...) -> None: ...

class ClusterRecord(_message.Message):
    __slots__ = ("host", "replica", "staged", "release", "follow")
    class Host(_message.Message):
        __slots__ = ("info", "open_parts")
        INFO_FIELD_NUMBER: _ClassVar[int]
        OPEN_PARTS_FIELD_NUMBER: _ClassVar[int]
        info: HostInfo
        open_parts: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, info: _Optional[_Union[HostInfo, _Mapping]] = ..., open_parts: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Replica(_message.Message):
        __slots__ = ("address", "id", "parts", "cut", "complete", "error", "host")
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        CUT_FIELD_NUMBER: _ClassVar[int]
        COMPLETE_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        HOST_FIELD_NUMBER: _ClassVar[int]
        address: str
        id: bytes
        parts: _containers.RepeatedScalarFieldContainer[bytes]
        cut: bytes
        complete: bool
        error: str
        host: str
        def __init__(self, address: _Optional[str] = ..., id: _Optional[bytes] = ..., parts: _Optional[_Iterable[bytes]] = ..., cut: _Optional[bytes] = ..., complete: bool = ..., error: _Optional[str] = ..., host: _Optional[str] = ...) -> None: ...
    class KeptPart(_message.Message):
        __slots__ = ("id", "nbytes", "keepers")
        ID_FIELD_NUMBER: _ClassVar[int]
        NBYTES_FIELD_NUMBER: _ClassVar[int]
        KEEPERS_FIELD_NUMBER: _ClassVar[int]
        id: bytes
        nbytes: int
        keepers: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, id: _Optional[bytes] = ..., nbytes: _Optional[int] = ..., keepers: _Optional[_Iterable[str]] = ...) -> None: ...
    class Staged(_message.Message):
        __slots__ = ("receipt", "prefix", "tag", "index", "count", "replicas", "part", "held", "error", "refused")
        RECEIPT_FIELD_NUMBER: _ClassVar[int]
        PREFIX_FIELD_NUMBER: _ClassVar[int]
        TAG_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        REPLICAS_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        HELD_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        REFUSED_FIELD_NUMBER: _ClassVar[int]
        receipt: bytes
        prefix: str
        tag: str
        index: int
        count: int
        replicas: int
        part: ClusterRecord.KeptPart
        held: bool
        error: str
        refused: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, receipt: _Optional[bytes] = ..., prefix: _Optional[str] = ..., tag: _Optional[str] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., replicas: _Optional[int] = ..., part: _Optional[_Union[ClusterRecord.KeptPart, _Mapping]] = ..., held: bool = ..., error: _Optional[str] = ..., refused: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Release(_message.Message):
        __slots__ = ("prefix", "number", "tag", "replicas", "parts", "started", "history", "stamp")
        class Receipts(_message.Message):
            __slots__ = ("number", "receipts", "stamp")
            NUMBER_FIELD_NUMBER: _ClassVar[int]
            RECEIPTS_FIELD_NUMBER: _ClassVar[int]
            STAMP_FIELD_NUMBER: _ClassVar[int]
            number: int
            receipts: _containers.RepeatedScalarFieldContainer[bytes]
            stamp: int
            def __init__(self, number: _Optional[int] = ..., receipts: _Optional[_Iterable[bytes]] = ..., stamp: _Optional[int] = ...) -> None: ...
        PREFIX_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        TAG_FIELD_NUMBER: _ClassVar[int]
        REPLICAS_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        STARTED_FIELD_NUMBER: _ClassVar[int]
        HISTORY_FIELD_NUMBER: _ClassVar[int]
        STAMP_FIELD_NUMBER: _ClassVar[int]
        prefix: str
        number: int
        tag: str
        replicas: int
        parts: _containers.RepeatedCompositeFieldContainer[ClusterRecord.KeptPart]
        started: int
        history: _containers.RepeatedCompositeFieldContainer[ClusterRecord.Release.Receipts]
        stamp: int
        def __init__(self, prefix: _Optional[str] = ..., number: _Optional[int] = ..., tag: _Optional[str] = ..., replicas: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[ClusterRecord.KeptPart, _Mapping]]] = ..., started: _Optional[int] = ..., history: _Optional[_Iterable[_Union[ClusterRecord.Release.Receipts, _Mapping]]] = ..., stamp: _Optional[int] = ...) -> None: ...
    HOST_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    host: ClusterRecord.Host
    replica: ClusterRecord.Replica
    staged: ClusterRecord.Staged
    release: ClusterRecord.Release
    follow: FollowRequest
    def __init__(self, host: _Optional[_Union[ClusterRecord.Host, _Mapping]] = ..., replica: _Optional[_Union[ClusterRecord.Replica, _Mapping]] = ..., staged: _Optional[_Union[ClusterRecord.Staged, _Mapping]] = ..., release: _Optional[_Union[ClusterRecord.Release, _Mapping]] = ..., follow: _Optional[_Union[FollowRequest, _Mapping]] = ...) -> None: ...
